"""A product's arrays, brought to the form that kernels take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from nbkern.kernels.gemm.plan import Promotion
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.plan.dtypes import DType
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE
from nbkern.plan.schedule import Tiling
from nbkern.plan.view import View, merge_axes

Change = Callable[[View], View]


@dataclass(frozen=True)
class Promoted:
    """The scales that change along K, with the problem's batch axes and a value for each of the plan's blocks."""

    plan: Promotion
    of_a: View | None
    of_b: View | None

    @property
    def T(self) -> Promoted:
        return Promoted(self.plan.T, self.of_b and self.of_b.mT, self.of_a and self.of_a.mT)


@dataclass(frozen=True)
class Groups:
    """Batch entry g of the problem has only the rows of group g. With `gather`, `a` has its own number of rows."""

    sizes: View
    gather: View | None
    scatter: View | None


@dataclass(frozen=True)
class Problem:
    """c = epilogue(prologue(a) @ b), all with the same batch axes.

    With an epilogue, `c` is the first result that it stores; if it only reduces, `c` is nothing but a shape.
    """

    a: View
    b: View
    c: View
    prologue: Fused | None = None
    epilogue: Fused | None = None
    second_b: View | None = None  # the epilogue also gets the sum of `a` with this
    promoted: Promoted | None = None
    groups: Groups | None = None

    @classmethod
    def spread(cls, shapes: BroadcastShapes, a: View, b: View, second_b: View | None = None) -> Problem:
        """From the operands of `numpy.matmul`. It has no result until `giving`."""
        terms = a.shape[-1:]
        a, of_b = replace(shapes, columns=terms).spread(a), replace(shapes, rows=terms)
        b, second_b = of_b.spread(b), second_b and of_b.spread(second_b)
        return cls(a, b, _nowhere((*a.shape[:-1], b.shape[-1]), a.dtype), second_b=second_b)

    def giving(self, outputs: Sequence[View | Reduced], epilogue: Fused | None) -> Problem:
        c = next((output for output in outputs if isinstance(output, View)), self.c)
        return replace(self, c=c, epilogue=epilogue and replace(epilogue, outputs=tuple(outputs)))

    def nowhere(self, dtype: DType) -> View:
        return _nowhere(self.c.shape, dtype)

    def merged(self) -> Problem:
        """With as few batch axes as the strides allow."""
        if self.epilogue and self.epilogue.reduced:  # whose rows and columns must stay those of one matrix
            return self.with_merged_batch()
        tall = self._with_batch_as_rows()
        if not self.can_swap:
            return tall
        return tall.T._with_batch_as_rows().T  # likewise, matrices that share `a` are one wide matrix

    def with_merged_batch(self) -> Problem:
        return self.with_views(merge_axes(self.views, len(self.batch)))

    def _with_batch_as_rows(self) -> Problem:
        """Matrices that share `b` and follow each other evenly are one tall matrix."""
        if self.promoted and self.promoted.plan.row_span > 1:  # each matrix has its own blocks
            return self.with_merged_batch()
        outer = self.a.shape[:-1]
        by_row = self._map(of_b=lambda b: b.restrided((*outer, *b.shape[-2:]), (*b.strides[:-2], 0, *b.strides[-2:])))
        merged = by_row.with_views(merge_axes(by_row.views, len(outer)))
        like_b = filter(None, (merged.b, merged.second_b, merged.promoted.of_b if merged.promoted else None))
        if all(len(b.shape) > 2 and b.strides[-3] == 0 for b in like_b):
            return merged._map(of_b=lambda b: b.restrided(b.shape[:-3] + b.shape[-2:], b.strides[:-3] + b.strides[-2:]))
        return merged._map(of_others=lambda view: view.with_axis(-2))

    @property
    def views(self) -> list[View]:
        found: list[View] = []

        def note(view: View) -> View:
            found.append(view)
            return view

        self._map(note, note)
        return found

    def with_views(self, views: Iterable[View]) -> Problem:
        """In the order of `views`."""
        given = iter(views)
        return self._map(lambda _: next(given), lambda _: next(given))

    def _map(self, of_b: Change = lambda view: view, of_others: Change = lambda view: view) -> Problem:
        arrays = of_others(self.a), of_b(self.b), of_others(self.c)
        prologue, epilogue = (fused and fused.map_views(of_others) for fused in (self.prologue, self.epilogue))
        old = self.promoted
        promoted = old and Promoted(old.plan, old.of_a and of_others(old.of_a), old.of_b and of_b(old.of_b))
        return Problem(*arrays, prologue, epilogue, self.second_b and of_b(self.second_b), promoted, self.groups)

    def without_numbers(self) -> Problem:
        prologue, epilogue = (fused and fused.without_numbers() for fused in (self.prologue, self.epilogue))
        return replace(self, prologue=prologue, epilogue=epilogue)

    @property
    def can_swap(self) -> bool:
        return not (self.prologue or self.second_b or self.groups or (self.epilogue and self.epilogue.normalizes))

    @property
    def T(self) -> Problem:
        epilogue, promoted = self.epilogue and self.epilogue.T, self.promoted and self.promoted.T
        return Problem(self.b.mT, self.a.mT, self.c.mT, epilogue=epilogue, promoted=promoted)

    @property
    def gather(self) -> View | None:
        return self.groups.gather if self.groups else None

    def patches(self, tiling: Tiling) -> int:
        """With groups it is a guess: each ends in the middle of a patch."""
        if not self.groups:
            return tiling.count(self.shape)
        (down, across), filled = tiling.patches(self.shape), min(self.shape[:2])
        return max(down + filled // 2, filled) * across

    @property
    def stored(self) -> tuple[View, ...]:
        return self.epilogue.stored if self.epilogue else (self.c,)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.c.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of the sums. A second `b` doubles N."""
        return self.c.shape[-2], self.c.shape[-1] * (2 if self.second_b else 1), self.a.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the sums."""
        return (*self.batch, *self.sizes[:2])


def _nowhere(shape: tuple[int, ...], dtype: DType) -> View:
    """A view that no kernel touches."""
    return View(NOWHERE, Layout(shape, (0,) * len(shape), dtype))
