"""A user's function of each score and its place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.entries import Entries
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.function import ElementFunction, as_argument, call
from nbkern.plan.fusion import FunctionPlan, ScoreModPlan
from nbkern.tile import Fragment, select
from nbkern.tile.experimental import DType, FragmentLayout, Scalar, StridedArray, bounded


@dataclass(frozen=True)
class ScoreMod:
    """A kernel parameter. An operand that is an array has a 1 x 1 matrix for each batch entry and head."""

    function: ElementFunction
    entries: Entries = Entries()

    @classmethod
    def describe(cls, plan: FunctionPlan, dtype: DType) -> ScoreMod:
        return cls(ElementFunction.describe(plan, dtype))

    def for_task(self, task: Task, layout: FragmentLayout) -> TaskMod:
        entry, number = task.entry, self.entries.number_of(task)
        beyond = select((task.queries > 0) & (task.keys > 0), 0, 1)  # the rows after the last sequence have no operands

        def operand(source: Any, head: Scalar) -> Any:
            if not isinstance(source, StridedArray):
                return source
            return as_argument(source[(head, *entry)].load(beyond, 0), self.function.dtype)

        rows = []
        for query, packed_head in map(task.scheduler.packed.divide, layout.thread_rows()):
            head = task.head + packed_head
            rows.append(_Row(head, task.diagonal + query, tuple(operand(it, head) for it in self.function.sources)))
        return TaskMod(cast(ScoreModPlan, self.function.plan), number, tuple(rows))


@dataclass(frozen=True)
class _Row:
    head: Scalar
    position: Scalar
    operands: tuple[Any, ...]


@dataclass(frozen=True)
class TaskMod:
    """The function with those of its arguments that hold for a whole task. What it does not use takes no register."""

    plan: ScoreModPlan
    batch: Scalar
    rows: tuple[_Row, ...]

    def applied(self, scores: Fragment, block: KeyBlock) -> Fragment:
        first_key = block.first_key + scores.layout.thread_column()

        def modified(score: Scalar, index: int, column: int) -> Scalar:
            row, reach = self.rows[index], self.plan.reach
            batch, head, key = (bounded(it, 0, reach) for it in (self.batch, row.head, first_key + column))
            arguments = [score, batch, head, bounded(row.position, -reach, reach), key, *row.operands]
            return call(self.plan.user, arguments, scores.dtype)[0]

        return scores.each(modified)
