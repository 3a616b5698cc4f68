"""Runs a user's function on the elements of `a`, on their way from shared memory to the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.function import ElementFunction, Evaluation
from nbkern.kernels.subtile import Subtile
from nbkern.plan.fusion import ProloguePlan
from nbkern.tile import Fragment, SharedTile, device_function, float32, int32, minimum, select, thread_index
from nbkern.tile.experimental import WARP, DType, FragmentLayout, MadeOperand, Parameter, Place, Scalar, Task

_SECTOR = 32  # bytes that L1 fetches at a time
_MOST_PREFETCHED = 2**16  # terms


class Passage:
    """What the tiles of `a` pass on their way to the tensor cores."""

    @property
    def starts_early(self) -> Scalar:
        """Whether Hopper's kernel runs beside the stream's previous one, and waits for it only at its own end."""
        return False

    @property
    def arrays(self) -> tuple[Any, ...]:
        """That it loads into the stages."""
        return ()

    def load(self, empty: Any, task: Task, step: Scalar) -> None:
        """Starts filling the stage's further tiles."""


@dataclass(frozen=True)
class NoPrologue(Passage):
    def start(self, task: Task) -> NoPrologue:
        return self

    def of(self, stage: Any, step: Scalar) -> SharedTile:
        return stage.a


@dataclass(frozen=True)
class Prologue(Passage):
    """A kernel parameter."""

    function: ElementFunction
    layout: FragmentLayout  # of the sums
    dtype: DType  # that the tensor cores take
    terms: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, plan: ProloguePlan | None, layout: FragmentLayout, dtype: DType) -> Prologue | NoPrologue:
        return NoPrologue() if plan is None else cls(ElementFunction.describe(plan, float32), layout, dtype)

    def start(self, task: Task) -> Transformed:
        """Reads the operands that are the same for all of the task's steps."""
        rows = self.function.read_rows(task.batch, [task.row + row for row in self.layout.thread_rows()])
        prefetch_terms(self.function, task, WARP * self.layout.warps)
        return Transformed(self, task, rows, None, 0)


@dataclass(frozen=True)
class Transformed(MadeOperand):
    """A tile of `a` that an MMA passes through the function as it needs it."""

    prologue: Prologue
    task: Task
    rows: tuple[tuple[Scalar, ...] | None, ...]  # for each operand that does not vary along a row: this thread's values
    a: Any  # a SharedTile
    step: Scalar

    def of(self, stage: Any, step: Scalar) -> Transformed:
        return replace(self, a=stage.a, step=step)

    def columns(self, terms: range) -> Fragment:
        """Of each warp's rows. What lies beyond the last term stays zero."""
        first = self.task.k(self.step) + terms.start
        return clipped(self.results(terms, first).to(self.prologue.dtype), self.prologue.terms - first)

    def results(self, terms: range, first: Scalar) -> Fragment:
        """Unrounded. `first` is the column of the function's operands that goes with the first of these terms."""
        prologue = self.prologue
        elements = self.a.fragment(replace(prologue.layout, bands_across=1), terms.start, len(terms))
        subtile, place = Subtile.of(elements), Place(self.task.batch, self.task.row, first)
        known = {
            index: [values[row] for _, row, _ in elements.elements()]
            for index, values in enumerate(self.rows)
            if values
        }
        (result,) = Evaluation(prologue.function, place, subtile.origin(), known.keys()).results([subtile], known)
        return replace(elements, registers=result.values)


def prefetch_terms(function: ElementFunction, task: Task, threads: int) -> None:
    """Of the operands that vary only along K. Left to its step, a load would queue behind a whole ring's loads."""
    for operand, source in zip(function.plan.operands, function.sources, strict=True):
        if operand and operand.by_column and not operand.by_row:
            apart = _SECTOR // source.access.dtype.itemsize
            terms = minimum(task.steps, _MOST_PREFETCHED // task.depth) * task.depth
            _prefetch(source[task.batch].moved(0, task.k(0)), thread_index() % threads * apart, terms, threads * apart)


@device_function
def _prefetch(vector: Any, first: int, end: int, apart: int) -> None:
    while first < end:
        vector.prefetch(0, first, "L1")
        first += apart


@device_function
def clipped(rounded: Fragment, terms: int) -> Fragment:
    """With zeros beyond so many columns."""
    return _clipped(rounded, terms) if terms < rounded.layout.warp_columns else rounded


def _clipped(rounded: Fragment, terms: Scalar) -> Fragment:
    left = terms - rounded.layout.thread_column()
    words = (select(at + 1 < left, word, select(at < left, word & 0xFFFF, 0)) for (_, at), (word,) in rounded.vectors())
    return replace(rounded, registers=tuple(words))
