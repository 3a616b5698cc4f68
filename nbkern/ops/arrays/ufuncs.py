"""NumPy's ufuncs and `where`, with NumPy's own choice of types."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbkern.kernels.arrays.plan import Formula
from nbkern.launch.cache.snapshot import Snapshot
from nbkern.ops.arrays import formulas
from nbkern.ops.arrays.arguments import Argument, Broadcasting, out_type, plan_formula, promoted
from nbkern.ops.arrays.mapping import holds
from nbkern.ops.functions.versions import user_function
from nbkern.plan.dtypes import DType, bool_, float32, float64, int64, uint64
from nbkern.plan.fusion import UserFunction
from nbkern.plan.program import Program, Request
from nbkern.runtime.dtypes import as_dtype, element_type

_NAMES = {1: ("x",), 2: ("x1", "x2"), 3: ("condition", "x", "y")}


def apply(ufunc: Any, values: Sequence[Any], out: Any = None, dtype: Any = None, casting: str = "same_kind") -> Any:
    """`ufunc` is one that has a formula. `out` is for its first result."""
    return _UFUNC(_NAMES[len(values)], values, out, (ufunc, dtype, casting))


def power(base: Any, exponent: Any, out: Any = None) -> Any:
    """`**`, which as in NumPy has a quicker way for squares and square roots."""
    if type(exponent) is int and exponent == 2:
        return apply(np.square, (base,), out)
    if type(exponent) is float and exponent == 0.5 and base._layout.dtype.kind == "float":
        return apply(np.sqrt, (base,), out)
    return apply(np.power, (base, exponent), out)


def _plan(request: Request, arguments: list[Argument], ufunc: Any, dtype: Any, casting: str) -> Program:
    title = f"numpy.{ufunc.__name__}"
    if missing := [it.name for it in arguments if it.is_none]:
        raise TypeError(f"{title}'s operand {missing[0]} is None; it must be an array or a number.")
    types = _loop(request, arguments, ufunc, dtype, casting)
    seen, results = types[: len(arguments)], types[len(arguments) :]
    function = formulas.ON_INTEGERS.get(ufunc) if seen[0].is_integer else None
    if ufunc in formulas.COMPARISONS and seen[0].is_integer:
        if set(seen) == {int64, uint64}:
            function = _of_mixed_signs(ufunc)
        elif any(_is_beyond(it, seen[0]) for it in arguments):  # it compares as an infinity does
            arguments = [_as_infinity(it) if _is_beyond(it, seen[0]) else it for it in arguments]
            seen = [float32, float32]
    if ufunc is np.power and function and arguments[1].value is not None and arguments[1].value < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    float_type = float64 if float64 in types else float32
    formula = Formula(compiled_formula(function or formulas.FORMULAS[ufunc], len(results)), float_type)
    sources = list(zip(arguments, seen, strict=True))
    return plan_formula(request, title, formula, sources, results, request.out.dtype if request.out else None)


def _loop(request: Request, arguments: list[Argument], ufunc: Any, dtype: Any, casting: str) -> list[DType]:
    """The types of the inputs and the results."""
    if ufunc is np.where:
        return [bool_, *[promoted(arguments[1:])] * 3]
    given = (*(it.numpy_type for it in arguments), out_type(request), *[None] * (ufunc.nout - 1))
    fixed = {} if dtype is None else {"signature": (None,) * ufunc.nin + (as_dtype(dtype, "dtype").numpy,) * ufunc.nout}
    return [element_type(it, "the result") for it in ufunc.resolve_dtypes(given, casting=casting, **fixed)]


def _is_beyond(argument: Argument, dtype: DType) -> bool:
    return argument.dtype is None and not holds(dtype, argument.value)


def _as_infinity(argument: Argument) -> Argument:
    return replace(argument, value=math.inf if argument.value > 0 else -math.inf)


@functools.cache
def _of_mixed_signs(ufunc: Any) -> Any:
    return formulas.of_mixed_signs(formulas.COMPARISONS[ufunc])


@functools.cache
def compiled_formula(function: Any, results: int) -> UserFunction:
    return user_function(function, Snapshot(function, entry=function), results)


_UFUNC = Broadcasting("ufunc", _plan)
