"""A product's arrays, brought to the form that kernels take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from nbkern.kernels.gemm.plan import NARROW_TILE, Promotion
from nbkern.ops.gemm.batches import Batch
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.fused import Fused, Reduced, found_by
from nbkern.ops.gemm.operands import Change, Operand
from nbkern.plan.dtypes import DType
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE
from nbkern.plan.view import View, merge_axes

FEW_LINES = 64  # rows of `a` or columns of `b`, as in decoding


@dataclass(frozen=True)
class Problem:
    """c = epilogue(a @ b), all with the same batch axes.

    With an epilogue, `c` is the first result that it stores; if it only reduces, `c` is nothing but a shape.
    """

    a: Operand
    b: Operand
    c: View
    epilogue: Fused | None = None
    promotion: Promotion | None = None
    batching: Batch = field(default_factory=Batch)

    @classmethod
    def dense(cls, a: View, b: View, c: View) -> Problem:
        return cls(Operand(a), Operand(b), c)

    @classmethod
    def spread(cls, shapes: BroadcastShapes, a: Operand, b: Operand) -> Problem:
        """From matrices as `numpy.matmul` takes them. It has no result until `giving`."""
        terms = a.shape[-1:]
        a, b = a.map_matrices(replace(shapes, columns=terms).spread), b.map_matrices(replace(shapes, rows=terms).spread)
        return cls(a, b, _nowhere((*a.shape[:-1], b.shape[-1]), a.dtype))

    def giving(self, outputs: Sequence[View | Reduced], epilogue: Fused | None) -> Problem:
        c = next((output for output in outputs if isinstance(output, View)), self.c)
        return replace(self, c=c, epilogue=epilogue and replace(epilogue, outputs=tuple(outputs)))

    def part(self, spans: Sequence[range]) -> Problem:
        """That makes these spans of the result's axes. It must have no groups, reduction or scales along K."""
        *batch, rows, columns = spans
        terms = range(self.sizes[2])
        a = self.a.map_views(lambda view: view.part((*batch, rows, terms)))
        b = self.b.map_views(lambda view: view.part((*batch, terms, columns)))
        epilogue = self.epilogue and self.epilogue.map_views(lambda view: view.part(spans))
        return replace(self, a=a, b=b, c=self.c.part(spans), epilogue=epilogue)

    def nowhere(self, dtype: DType) -> View:
        return _nowhere(self.c.shape, dtype)

    def merged(self) -> Problem:
        """With as few batch axes as the strides allow."""
        if not self.batch and 1 not in self.c.shape:  # an axis of length 1 gets a stride of 0
            return self
        if self.epilogue and self.epilogue.reduced:  # whose rows and columns must stay those of one matrix
            return self.with_merged_batch()
        tall = self.with_batch_as_rows()
        if not self.can_swap:
            return tall
        return tall.T.with_batch_as_rows().T  # likewise, matrices that share `a` are one wide matrix

    def with_merged_batch(self) -> Problem:
        return self.with_views(merge_axes(self.views, len(self.batch)))

    def with_batch_as_rows(self) -> Problem:
        """Matrices that share `b` and follow each other evenly are one tall matrix."""
        if self.promotion and self.promotion.row_span > 1:  # each matrix has its own blocks
            return self.with_merged_batch()
        outer = self.a.shape[:-1]
        by_row = self._map(of_b=lambda b: b.restrided((*outer, *b.shape[-2:]), (*b.strides[:-2], 0, *b.strides[-2:])))
        merged = by_row.with_views(merge_axes(by_row.views, len(outer)))
        if all(len(b.shape) > 2 and b.strides[-3] == 0 for b in found_by(merged.b.map_views)):
            return merged._map(of_b=lambda b: b.restrided(b.shape[:-3] + b.shape[-2:], b.strides[:-3] + b.strides[-2:]))
        return merged._map(of_others=lambda view: view.with_axis(-2))

    @property
    def views(self) -> list[View]:
        return found_by(lambda note: self._map(note, note))

    def with_views(self, views: Iterable[View]) -> Problem:
        """In the order of `views`."""
        given = iter(views)
        return self._map(lambda _: next(given), lambda _: next(given))

    def _map(self, of_b: Change = lambda view: view, of_others: Change = lambda view: view) -> Problem:
        a, b, c = self.a.map_views(of_others), self.b.map_views(of_b), of_others(self.c)
        return Problem(a, b, c, self.epilogue and self.epilogue.map_views(of_others), self.promotion, self.batching)

    @property
    def can_swap(self) -> bool:
        normalizes = self.epilogue and self.epilogue.normalizes
        return self.a.can_swap and self.b.can_swap and self.batching.plan.is_static and not normalizes

    def allows(self, swap: bool) -> bool:
        """The kernel's `b` is transformed in shared memory, which pays only if it has few columns."""
        b, columns = (self.a, self.sizes[0]) if swap else (self.b, self.sizes[1])
        return (swap if self.b.must_swap else self.can_swap or not swap) and not (b.transform and columns > FEW_LINES)

    @property
    def is_flat(self) -> bool:
        """Its rows would fit a narrow tile's columns, after a swap."""
        return self.sizes[0] <= NARROW_TILE

    @property
    def T(self) -> Problem:
        epilogue, promotion = self.epilogue and self.epilogue.T, self.promotion and self.promotion.T
        return Problem(self.b.T, self.a.T, self.c.mT, epilogue, promotion, self.batching.T)

    @property
    def stored(self) -> tuple[View, ...]:
        return self.epilogue.stored if self.epilogue else (self.c,)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.c.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of the sums. Each of `b`'s matrices adds to N."""
        return self.c.shape[-2], self.c.shape[-1] * len(self.b.matrices), self.a.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the sums."""
        return (*self.batch, *self.sizes[:2])


def _nowhere(shape: tuple[int, ...], dtype: DType) -> View:
    """A view that no kernel touches."""
    return View(NOWHERE, Layout(shape, (0,) * len(shape), dtype))
