"""Operations whose arguments are arrays and numbers, which broadcast together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkern.kernels.arrays.plan import Formula
from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays.mapping import Term, launch_map, writable_results
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.dtypes import DType, bool_
from nbkern.plan.layout import Layout, broadcast_shapes
from nbkern.plan.program import Program, Request
from nbkern.runtime.dtypes import element_type, numpy_dtype

_OUT = "out"  # stands for an argument that is `out` itself, and so can be read in place


@dataclass(frozen=True)
class Argument:
    """An array has a layout, and a number a value. None has neither."""

    name: str
    layout: Layout | None = None
    value: Any = None
    dtype: DType | None = None  # a Python int or float has none: it takes the type of what it meets
    is_out: bool = False

    @property
    def is_none(self) -> bool:
        return self.layout is None and self.value is None

    @property
    def numpy_type(self) -> Any:
        """As a ufunc resolves it."""
        return self.dtype.numpy if self.dtype else int if isinstance(self.value, int) else float


class Broadcasting:
    """Its planner gets the request, the arguments and the settings."""

    def __init__(self, name: str, planner: Callable[..., Program]) -> None:
        def plan(request: Request) -> Program:
            names, kinds, *settings = request.settings
            return planner(request, [_argument(request, *pair) for pair in zip(names, kinds, strict=True)], *settings)

        self._plain, self._in_place = (Operation(name, (), plan, updates_out=flag) for flag in (False, True))

    def __call__(
        self, names: tuple[str, ...], values: Sequence[Any], out: Any, settings: tuple[Any, ...], stream: Any = None
    ) -> Any:
        if out is None:
            kinds = _kinds(*map(type, values))
        else:
            types: list[Any] = [_OUT if it is out else type(it) for it in values]
            kinds = _kinds(*types)
            values = [None if it is out else it for it in values]
        operation = self._in_place if _OUT in kinds else self._plain
        return run(operation, (), out, (names, kinds, *settings), stream, None, dict(zip(names, values, strict=True)))


@functools.lru_cache(256)  # the same tuple again, which a repeated call recognises at once
def _kinds(*types: Any) -> tuple[Any, ...]:
    """What a request does not tell: that an argument is `out`, or the type of a NumPy scalar."""
    return tuple(it if it is _OUT or issubclass(it, np.generic) else None for it in types)


def _argument(request: Request, name: str, kind: Any) -> Argument:
    if layout := request.out if kind is _OUT else request.named.get(name):
        return Argument(name, layout, None, layout.dtype, kind is _OUT)
    value = dict(request.scalars).get(name)
    dtype = element_type(np.dtype(kind), name) if kind else bool_ if isinstance(value, bool) else None
    return Argument(name, None, value, dtype)


def promoted(arguments: Sequence[Argument]) -> DType:
    """NumPy's `result_type`."""
    if any(it.dtype and it.dtype.kind == "float" for it in arguments):
        arguments = [it for it in arguments if it.dtype]  # before 0.7, ml_dtypes lets a Python float widen bfloat16
    types = (it.dtype.numpy if it.dtype else it.numpy_type() for it in arguments)
    try:
        return element_type(np.result_type(*types), "the result")
    except np.exceptions.DTypePromotionError:
        listed = ", ".join(f"{it.name} is {it.dtype or 'a number'}" for it in arguments)
        raise TypeError(f"{listed}, which have no common type; convert them with astype.") from None


def out_type(request: Request) -> Any:
    return request.out and numpy_dtype(request.out).newbyteorder("=")


def plan_formula(
    request: Request,
    title: str,
    formula: Formula,
    sources: Sequence[tuple[Argument, DType]],
    results: Sequence[DType],
    stored: DType | None = None,
) -> Program:
    """Each argument comes with the type that the formula sees it as. The first result may be stored as another."""
    arrays = {it.name: it.layout for it, _ in sources if it.layout} | ({"out": request.out} if request.out else {})
    for name, dtype in (*((name, it.dtype) for name, it in arrays.items()), *(("a result", it) for it in results)):
        if dtype.kind == "complex":
            raise TypeError(f"{name} is {dtype}, and {title} takes only real numbers here.")
    try:
        shape = broadcast_shapes(*(it.shape for it in arrays.values()))
    except ValueError:
        listed = ", ".join(f"{name} has shape {it.shape}" for name, it in arrays.items())
        raise ValueError(f"{title}'s operands do not broadcast together: {listed}.") from None
    first, *further = (Layout.contiguous(shape, dtype) for dtype in (stored or results[0], *results[1:]))
    program = ProgramBuilder(request, first, further)
    terms = [
        None if it.is_none else Term(program.result if it.is_out else program.named.get(it.name, it.value), seen_as)
        for it, seen_as in sources
    ]
    with writable_results(program, request, in_place=request.names) as targets:
        launch_map(program, formula, terms, list(map(Term, targets, results)), f"apply {title}")
    return program.finish("portable")
