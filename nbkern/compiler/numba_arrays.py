"""Lets any Numba kernel call compile-time Python on its own numbers and arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from nbkern.compiler.bridge import explain_failure, from_numba, to_numba, type_of
from nbkern.compiler.numba_setup import load_numba
from nbkern.compiler.promotion import LLVM
from nbkern.compiler.shapes import NumbaValue, flatten
from nbkern.compiler.tracing import trace, tracing
from nbkern.compiler.values import Value, convert, undefined
from nbkern.plan.dtypes import DType, int32, int64

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3


def for_any_kernel(function: Callable[..., Any]) -> Any:
    """The function takes its arguments by position. It has no cells, and knows nothing of the target."""
    load_numba()
    names = function.__code__.co_varnames[: function.__code__.co_argcount]

    def typed(typing_context: Any, *kinds: types.Type) -> Any:
        with tracing():
            try:
                result = type_of(flatten(function(*(from_numba(kind, None) for kind in kinds)), []))
            except (TypeError, ValueError, OverflowError) as error:
                raise explain_failure(error) from error

        def emit(context: Any, code: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            with tracing(SimpleNamespace(builder=code, context=context)):
                return to_numba(context, function(*map(from_numba, kinds, values)), result)

        return result(*kinds), emit

    functools.update_wrapper(typed, function)
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typed.__signature__ = inspect.Signature([parameter(name) for name in ("typing_context", *names)])  # type: ignore[attr-defined]
    return intrinsic(typed)


def shared_address(array: Any, index: Any, element_bits: int | None = None) -> Value:
    return _address(array, index, _SHARED_SPACE, int32, element_bits)


def global_address(array: Any, index: Any) -> Value:
    return _address(array, index, _GLOBAL_SPACE, int64, None)


def _address(array: Any, index: Any, space: int, dtype: DType, element_bits: int | None) -> Value:
    if not (isinstance(array, NumbaValue) and isinstance(array.kind, types.Array)):
        raise TypeError(f"this takes one of Numba's arrays, not {array!r}")
    kind, indices = array.kind, index if isinstance(index, tuple) else (index,)
    are_integers = all(it.dtype.is_integer if isinstance(it, Value) else isinstance(it, int) for it in indices)
    if len(indices) != kind.ndim or not are_integers:
        raise TypeError(f"an array of {kind.ndim} axes takes as many integers as its index, not {index!r}")
    if element_bits not in (None, getattr(kind.dtype, "bitwidth", None)):
        raise TypeError(f"this takes an array of uint{element_bits}, not of {kind.dtype}")
    state = trace()
    if array.llvm is None:
        return undefined(dtype)
    context, code = state.lowering.context, state.builder
    view = context.make_array(kind)(context, code, array.llvm)
    element = cgutils.get_item_pointer(context, code, kind, view, [convert(it, int64).llvm for it in indices])
    byte = ir.IntType(8)
    in_space = code.addrspacecast(code.bitcast(element, byte.as_pointer()), byte.as_pointer(space))
    return Value(dtype, code.ptrtoint(in_space, LLVM[dtype]))
