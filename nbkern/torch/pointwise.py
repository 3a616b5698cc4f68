"""`nbkern.torch.elementwise`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.arrays.arguments import Argument, promoted
from nbkern.ops.arrays.marked import ElementwiseFunction
from nbkern.ops.functions import derived
from nbkern.ops.functions.signature import REQUIRED
from nbkern.plan.dtypes import bool_
from nbkern.runtime.dtypes import element_type
from nbkern.torch.functions import FunctionOperator, Values, checked
from nbkern.torch.products import home_of
from nbkern.torch.sums import summed_to

_IMPLIED = "None"  # a result's dtype, where none is given


class TensorFunction:
    """Call it with tensors and numbers, and optionally `dtype`."""

    def __init__(self, marked: ElementwiseFunction) -> None:
        self._marked, operands = marked, marked.signature.operands
        self._names = marked.signature.names
        self._defaults = {it.name: it.default for it in operands if it.default is not REQUIRED}
        self._most_positional = marked.function.__code__.co_argcount
        functools.update_wrapper(self, marked.function)

    def __call__(self, /, *values: Any, dtype: Any = None, **named: Any) -> Any:
        signature, rest = self._marked.signature, self._names[len(values) :]
        given = {**self._defaults, **named}
        is_sound = all(name in rest for name in named) and all(name in given for name in rest)
        if len(values) > self._most_positional or not is_sound:
            got = ", ".join([f"{len(values)} by position", *named])
            raise TypeError(f"{signature.name} takes ({', '.join(self._names)}) and dtype, and got {got}.")
        operands = checked(zip(self._names, [*values, *(given[name] for name in rest)], strict=True))
        if not any(isinstance(it, Tensor) for it in operands):
            raise TypeError(f"No operand of {signature.name} is a tensor; nbkern.torch needs one.")
        dtypes = dtype if isinstance(dtype, tuple) else (dtype,) * len(signature.results)
        if len(dtypes) != len(signature.results) or not all(isinstance(it, torch.dtype | None) for it in dtypes):
            raise TypeError(f"dtype is {dtype}; it must be a torch.dtype, or a tuple with one or None for each result.")
        results = _ELEMENTWISE(operands, self._marked.key, " ".join([str(it) for it in dtypes]))
        return tuple(results) if signature.returns_tuple else results[0]

    def __repr__(self) -> str:
        return repr(self._marked)


def elementwise(function: Callable[..., Any]) -> TensorFunction:
    """`nbkern.elementwise`, with gradients for every float tensor.

    The backward pass is one kernel, and a sum for each operand that was broadcast. A result has NumPy's promoted dtype,
    under autocast too, so a float32 0-d tensor widens a 16-bit result unless you pass `dtype`.

    Args:
        function: A function of numbers, or one that `nbkern.elementwise` has marked. Its calls take `dtype=`.
    """
    return TensorFunction(function if isinstance(function, ElementwiseFunction) else nbkern.elementwise(function))


def _dtypes(names: str) -> tuple[torch.dtype | None, ...]:
    return tuple(None if name == _IMPLIED else getattr(torch, name.removeprefix("torch.")) for name in names.split())


def _compute(values: Values, marked: ElementwiseFunction, dtypes: str) -> list[Tensor]:
    count = marked.function.__code__.co_argcount
    named = {it.name: value for it, value in zip(marked.signature.operands[count:], values[count:], strict=True)}
    results = marked(*values[:count], **named, dtype=_dtypes(dtypes))
    return list(results) if marked.signature.returns_tuple else [results]


def _describe(values: Values, marked: ElementwiseFunction, dtypes: str) -> list[Tensor]:
    tensors = [it for it in values if isinstance(it, Tensor)]
    shape = torch.broadcast_shapes(*(it.shape for it in tensors))
    pairs = zip(marked.signature.operands, values, strict=True)
    given = [_argument(operand.name, value) for operand, value in pairs if value is not None]
    kinds = [it or getattr(torch, promoted(given).name) for it in _dtypes(dtypes)]
    return [home_of(*tensors).new_empty(shape, dtype=kind) for kind in kinds]


def _argument(name: str, value: Any) -> Argument:
    """All that promotion asks of it."""
    if isinstance(value, Tensor):
        return Argument(name, dtype=element_type(value.dtype, name))
    number = 0.0 if isinstance(value, float | torch.SymFloat) else 0
    return Argument(name, value=number, dtype=bool_ if isinstance(value, bool | torch.SymBool) else None)


def _differentiate(
    values: Values, grads: Values, wanted: Sequence[int], marked: ElementwiseFunction, dtypes: str
) -> list[Tensor]:
    """One kernel makes them all. The terms of a broadcast operand are stored no narrower than a result, and summed."""
    given = [it for it in grads if it is not None]
    operands, size = [values[at] for at in wanted], given[0].numel()
    kinds = [
        it.dtype if it.numel() == size else functools.reduce(torch.promote_types, (g.dtype for g in given), it.dtype)
        for it in operands
    ]
    terms = derived.backward(marked, nbkern.elementwise, tuple(wanted), ())(*values, *grads, dtype=tuple(kinds))
    return [summed_to(it, operand.shape, it.dtype) for it, operand in zip(terms, operands, strict=True)]


_ELEMENTWISE = FunctionOperator("elementwise", "str function, str dtypes", 1, _compute, _describe, _differentiate)
