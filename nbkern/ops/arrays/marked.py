"""`@nbkern.elementwise`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from nbkern import fast
from nbkern.kernels.arrays.plan import Formula
from nbkern.ops.arrays.arguments import Argument, Broadcasting, plan_formula, promoted
from nbkern.ops.functions.marked import Binding, MarkedFunction, as_returned
from nbkern.ops.functions.roles import ELEMENTWISE
from nbkern.plan.dtypes import DType, float32, float64, int64
from nbkern.plan.program import Program, Request
from nbkern.runtime.dtypes import as_dtype
from nbkern.runtime.opaque import opaque

_OWN_KEYWORDS = "out", "dtype", "stream"


class ElementwiseFunction(MarkedFunction):
    """Call it with arrays and numbers, and optionally `out`, `dtype` and `stream`."""

    def __init__(self, function: Any) -> None:
        super().__init__(function, ELEMENTWISE)
        plain, name = getattr(function, "py_func", function), self.signature.name
        self._names = tuple(operand.name for operand in self.signature.operands)
        self._parameters = inspect.signature(plain, follow_wrapped=False)
        self._count = None if plain.__code__.co_kwonlyargcount else len(self._names)  # of a call that needs no binding
        if not self._names or set(self._names) & set(_OWN_KEYWORDS):
            raise TypeError(f"{name} must have a parameter or more, and none called {', '.join(_OWN_KEYWORDS)}.")
        if any(self.signature.results):
            raise TypeError(f"{name} returns a reduction; an elementwise function has its results for each element.")

    @opaque
    def __call__(self, /, *values: Any, out: Any = None, dtype: Any = None, stream: Any = None, **named: Any) -> Any:
        if named or len(values) != self._count:
            try:
                bound = self._parameters.bind(*values, **named)
            except TypeError as error:
                raise TypeError(f"{self.signature.name}({', '.join(self._names)}): {error}.") from None
            bound.apply_defaults()
            values = tuple(bound.arguments.values())
        if type(out) is tuple:
            raise TypeError("out is a tuple; it must be one array, for the first result. The others are always new.")
        version = self._versions.current()
        try:
            return as_returned(_ELEMENTWISE(self._names, values, out, (version, dtype), stream), version)
        except TypeError:
            if any(map(fast.emitter_for, values)):  # a function is being compiled
                advice = "keep the plain function under a name of its own, and call that"
                raise TypeError(f"{self.signature.name} is marked, so it takes whole arrays: {advice}") from None
            raise


def elementwise(function: Callable[..., Any]) -> ElementwiseFunction:
    """Marks a function of numbers. Calling it on arrays and numbers, which broadcast, is then one kernel.

    Integers and bools arrive as they are. Floats are float32, or float64 if an array, a NumPy scalar or a result is
    float64, or if none of them is a float. Each result is rounded once, to `np.result_type` of the operands, in which
    Python's numbers yield to arrays. Integers wrap to fit that type. A float that it would cut to an integer is
    refused, and so is a number that it would make a bool.

    New sizes and numbers compile nothing. An integer in place of a float does, and so may another way of broadcasting.

    Args:
        function: It can do what an `nbkern.epilogue` can, needs no annotations, and never runs on padding. A tuple
            gives several results. A parameter whose default is None may be None.

    Returns:
        A function of arrays, with three further keywords. `dtype` is the results' type, or a tuple with a type or None
        for each, and converts as `astype` does. `out` takes the first result, and the operands broadcast to its shape.
        `stream` is as for `nbkern.matmul`.
    """
    return ElementwiseFunction(function)


def _plan(request: Request, arguments: list[Argument], version: Binding, dtype: Any) -> Program:
    name, count = version.signature.name, len(version.signature.results)
    for argument, operand in zip(arguments, version.signature.operands, strict=True):
        if argument.is_none and operand.default is not None:
            raise TypeError(f"{name}'s operand {operand.name} is None; it must be an array or a number.")
    wanted = dtype if type(dtype) is tuple else (dtype,) * count
    if len(wanted) != count:
        raise TypeError(f"dtype names {len(wanted)} types, and {name} has {count} results.")
    given = [it for it in arguments if not it.is_none]
    results = [promoted(given) if it is None else as_dtype(it, "dtype") for it in wanted]
    floats = {it for it in (*results, *(it.dtype for it in given)) if it and it.kind == "float"}
    float_type = float32 if floats and float64 not in floats else float64

    def seen_as(argument: Argument) -> DType:
        return argument.dtype or (int64 if isinstance(argument.value, int) else float_type)

    formula = Formula(version.user, float_type, tuple(it is None for it in wanted))
    return plan_formula(request, name, formula, [(it, seen_as(it)) for it in arguments], results)


_ELEMENTWISE = Broadcasting("elementwise", _plan)
