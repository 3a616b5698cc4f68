"""Runs a user's function on the elements of `a`, on their way from shared memory to the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.compiler import Parameter, Scalar, device_function, select
from nbkern.plan.dtypes import DType, float32, int32
from nbkern.plan.fusion import ProloguePlan
from nbkern.tile.fragment import Fragment, FragmentLayout
from nbkern.tile.function import ElementFunction, Evaluation
from nbkern.tile.patch import Patch
from nbkern.tile.schedule import Place, Task
from nbkern.tile.shared import SharedTile


@dataclass(frozen=True)
class NoPrologue:
    def of(self, a: SharedTile, task: Task, step: Scalar) -> SharedTile:
        return a


@dataclass(frozen=True)
class Prologue:
    """A kernel parameter."""

    function: ElementFunction
    layout: FragmentLayout  # of the sums
    dtype: DType  # that the tensor cores take
    terms: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, plan: ProloguePlan | None, layout: FragmentLayout, dtype: DType) -> Prologue | NoPrologue:
        return NoPrologue() if plan is None else cls(ElementFunction.describe(plan, float32), layout, dtype)

    def of(self, a: SharedTile, task: Task, step: Scalar) -> Fragment:
        """Each warp's rows of the tile. What lies beyond the last term stays zero."""
        layout, first = replace(self.layout, warp_columns=a.tile.columns, teams_across=1), task.k(step)
        patch = Patch.of(a.load(layout, 0, a.tile.columns))
        (result,) = Evaluation(self.function, Place(task.batch, task.row, first), patch.origin()).results([patch])
        return _clipped_if_needed(Fragment(layout, float32, result.values).to(self.dtype), self.terms - first)


@device_function
def _clipped_if_needed(rounded: Fragment, terms: int) -> Fragment:
    return _clipped(rounded, terms) if terms < rounded.layout.warp_columns else rounded


def _clipped(rounded: Fragment, terms: Scalar) -> Fragment:
    left = terms - rounded.layout.thread_column()
    words = (select(at + 1 < left, word, select(at < left, word & 0xFFFF, 0)) for (_, at), (word,) in rounded.runs())
    return replace(rounded, registers=tuple(words))
