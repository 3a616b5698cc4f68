"""A function of the elements of some arrays and numbers, stored in other arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.arrays.plan import MAP_THREADS, Formula, Map, Operand
from nbkern.kernels.arrays.walk import Array, Walk, cast
from nbkern.kernels.function import as_argument, results_of
from nbkern.tile import block_index, bool_, convert, int64, select, thread_index, uint64, when
from nbkern.tile.experimental import Kernel, Parameter, PlannedBlock, Scalar, Value, plain_function

_RANKS = {"bool": 0, "int": 1, "uint": 1, "float": 2}


@dataclass(frozen=True)
class Rows:
    """A kernel parameter: the axis that indices pick from."""

    count: Scalar = Parameter(int64)
    stride: Scalar = Parameter(int64)

    def pick(self, array: Array, index: Value) -> tuple[Array, Scalar]:
        """The row, and whether there is one. A negative index counts from the end."""
        row = convert(index, int64)
        row = select(row < 0, row + self.count, row) if index.dtype.kind == "int" else row
        return replace(array, pointer=array.pointer + row * self.stride), (row >= 0) & (row < self.count)


@dataclass(frozen=True)
class Operands:
    """A kernel parameter."""

    plan: Map
    sources: tuple[Any, ...]  # each an array, a number or None
    targets: tuple[Array, ...]
    rows: Rows | None

    @classmethod
    def describe(cls, plan: Map) -> Operands:
        def describe(it: Operand | None) -> Any:
            return it and (Array.describe(it, plan.vec, plan.axes) if it.access else Parameter(it.dtype))

        sources, targets = (tuple(map(describe, operands)) for operands in (plan.sources, plan.targets))
        return cls(plan, sources, targets, Rows() if plan.gathers else None)

    def moved(self, place: tuple[Scalar, ...]) -> Operands:
        return self._each(lambda array: array.moved(place))

    def element(self, index: Scalar) -> Operands:
        return self._each(lambda array: array.element(index))

    def _each(self, change: Callable[[Array], Array]) -> Operands:
        sources = tuple(change(it) if isinstance(it, Array) else it for it in self.sources)
        return replace(self, sources=sources, targets=tuple(map(change, self.targets)))

    def load(self, active: Scalar) -> list[Any]:
        arrays = self.sources[:1] if self.rows else self.sources
        return [it.load(active) if isinstance(it, Array) else None for it in arrays]

    def load_row(self, loaded: list[Any], active: Scalar) -> list[Any]:
        """Once the index is there."""
        if self.rows is None:
            return loaded
        row, exists = self.rows.pick(self.sources[1], self.sources[0].unpack(loaded[0])[0])
        return [*loaded, row.load(active & exists)]

    def compute(self, loaded: list[Any]) -> None:
        vec, formula = self.targets[0].vec, self.plan.formula
        columns = [
            source.unpack(words) if words else (plan and cast(source, plan.seen_as),) * vec
            for plan, source, words in zip(self.plan.sources, self.sources, loaded, strict=True)
        ]
        rows = [self._results(formula, row) for row in zip(*columns, strict=True)] if formula else zip(columns[-1])
        for target, values in zip(self.targets, zip(*rows, strict=True), strict=True):
            target.store(values)

    def _results(self, formula: Formula, given: tuple[Any, ...]) -> list[Value]:
        arguments = [it if it is None else as_argument(it, formula.float_type) for it in given]
        results = [_as_value(it, formula) for it in results_of(formula.user, arguments, formula.float_type)]
        for value, target, is_implied in zip(results, self.targets, formula.is_implied, strict=False):
            if is_implied and _RANKS[value.dtype.kind] > _RANKS[target.plan.dtype.kind]:
                wanted = "float32" if value.dtype.kind == "float" else "int64"
                raise plain_function(formula.user.function, formula.float_type).refusal(
                    f"{formula.user.function.__name__} gives {'a float' if wanted == 'float32' else 'an integer'}, "
                    f"which its operands' type, {target.plan.dtype}, cannot hold: pass a dtype, such as np.{wanted}"
                )
        return results


def _as_value(result: Scalar, formula: Formula) -> Value:
    if isinstance(result, Value):
        return result
    if isinstance(result, float):
        return convert(result, formula.float_type)
    return convert(result, bool_ if isinstance(result, bool) else int64 if result < 2**63 else uint64)


def _map(parts: list[tuple[Operands, Scalar]]) -> None:
    """Each part is a vector, and whether it lies inside. The function never sees what does not."""
    loads = [part.load(active) for part, active in parts]
    loads = [part.load_row(loaded, active) for (part, active), loaded in zip(parts, loads, strict=True)]
    for (part, active), loaded in zip(parts, loads, strict=True):
        with when(active):
            part.compute(loaded)


def _map_share(operands: Operands, walk: Walk) -> None:
    plan = operands.plan
    first = block_index() * (plan.vectors * MAP_THREADS) + thread_index()
    indices = [first + at * MAP_THREADS for at in range(plan.vectors)]
    _map([(operands.moved(walk.at(index)), index < walk.count) for index in indices])
    if plan.axes == 1 < plan.vec:
        with when(first < walk.tail):
            _map([(operands.moved((walk.count,)).element(first), True)])


def build(plan: Map) -> Kernel:
    block = PlannedBlock(plan.block)

    def elementwise(operands: Operands, walk: Walk) -> None:
        block.enter()
        _map_share(operands, walk)

    return Kernel(elementwise, block.plan, {"operands": Operands.describe(plan), "walk": Walk.describe(plan.axes)})
