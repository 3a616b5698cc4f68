"""A user's function of each score and its place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.entries import Entries
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.function import ElementFunction, as_argument, call
from nbkern.plan.fusion import FunctionPlan, ScoreModPlan
from nbkern.tile import Fragment, convert, int64, maximum, minimum, select
from nbkern.tile.experimental import DType, FragmentLayout, Scalar, StridedArray, bounded, elements


@dataclass(frozen=True)
class ScoreMod:
    """A kernel parameter. An operand that is an array has a matrix of one row for each batch entry and head."""

    function: ElementFunction
    entries: Entries = Entries()

    @classmethod
    def describe(cls, plan: FunctionPlan, dtype: DType) -> ScoreMod:
        return cls(ElementFunction.describe(plan, dtype))

    def for_task(self, task: Task, layout: FragmentLayout) -> TaskMod:
        rows = map(task.scheduler.packed.divide, layout.thread_rows())
        return TaskMod(tuple((self.for_head(task, task.head + head), task.diagonal + query) for query, head in rows))

    def for_head(self, task: Task, head: Scalar) -> HeadMod:
        beyond = select((task.queries > 0) & (task.keys > 0), 0, 1)  # the rows after the last sequence have no operands

        def operand(plan: Any, source: Any) -> Any:
            if not isinstance(source, StridedArray):
                return source
            row = source[(head, *task.entry)]
            if not plan.by_column:
                return as_argument(row.load(beyond, 0), self.function.dtype)
            reach = row.columns // 2
            return Distances(row.access.dtype, row.address(0, reach), reach, beyond == 0)

        plan = cast(ScoreModPlan, self.function.plan)
        operands = tuple(map(operand, plan.operands, self.function.sources))
        return HeadMod(plan, self.entries.number_of(task), head, operands)


@dataclass(frozen=True)
class Distances:
    """A head's values of a `PerDistance` operand, which are adjacent. Those at its ends serve all further distances."""

    dtype: DType
    middle: Scalar  # the address of that for the distance 0
    reach: Scalar
    exists: Scalar

    def at(self, distance: Scalar) -> Scalar:
        place = minimum(maximum(distance, -self.reach), self.reach)
        return elements.load(self.middle + convert(place, int64) * self.dtype.itemsize, self.dtype, 1, self.exists)[0]


@dataclass(frozen=True)
class HeadMod:
    """The function with those of its arguments that hold for a whole head. What it does not use takes no register."""

    plan: ScoreModPlan
    batch: Scalar
    head: Scalar
    operands: tuple[Any, ...]

    def results(self, score: Scalar, i: Scalar, j: Scalar) -> tuple[Scalar, ...]:
        """The new score. In the backward pass, its slopes follow."""
        reach = self.plan.reach
        operands = [as_argument(it.at(j - i), score.dtype) if isinstance(it, Distances) else it for it in self.operands]
        batch, head, j = (bounded(it, 0, reach) for it in (self.batch, self.head, j))
        return call(self.plan.user, [score, batch, head, bounded(i, -reach, reach), j, *operands], score.dtype)


@dataclass(frozen=True)
class TaskMod:
    rows: tuple[tuple[HeadMod, Scalar], ...]  # with each one's place on the diagonal

    def applied(self, scores: Fragment, block: KeyBlock) -> Fragment:
        first_key = block.first_key + scores.layout.thread_column()

        def modified(score: Scalar, row: int, column: int) -> Scalar:
            mod, position = self.rows[row]
            return mod.results(score, position, first_key + column)[0]

        return scores.each(modified)
