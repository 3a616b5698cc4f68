"""A product's three arrays, brought to the form that kernels take."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.layout import Layout
from nbkern.plan.view import View, merge_axes


def result_shape(a: Layout, b: Layout, out: Layout | None) -> tuple[int, ...]:
    for name, operand in (("a", a), ("b", b)):
        if not operand.shape:
            raise ValueError(f"{name} is a scalar; matmul needs an axis or more. To scale an array, use `*`.")
    if a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(
            f"a has shape {a.shape} and b {b.shape}; a's last axis ({a.shape[-1]}) must be as long as b's "
            f"{'only' if len(b.shape) == 1 else 'last but one'} ({b.shape[-2:][0]})."
        )
    pairs = list(itertools.zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1))[::-1]
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(
            f"a has shape {a.shape} and b {b.shape}; their batch axes {a.shape[:-2]} and {b.shape[:-2]} must be "
            "equal or 1, counted from the last."
        )
    batch = tuple(y if x == 1 else x for x, y in pairs)
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if out is not None and out.shape != shape:
        raise ValueError(f"out has shape {out.shape}; the product of {a.shape} and {b.shape} has {shape}.")
    if 0 not in shape and max(math.prod(batch), *a.shape[-2:], b.shape[-1]) > MAX_LENGTH:
        raise ValueError(
            f"a has shape {a.shape} and b {b.shape}; rows, columns and the number of matrices can each be "
            f"{MAX_LENGTH:,} at most. Split the product."
        )
    return shape


@dataclass(frozen=True)
class Problem:
    """c = a @ b, all with the same batch axes."""

    a: View
    b: View
    c: View

    @classmethod
    def of(cls, a: View, b: View, c: View) -> Problem:
        """From the arrays of `numpy.matmul`, with as few batch axes as their strides allow."""
        if len(b.shape) == 1:
            b, c = b.with_axis(-1), c.with_axis(-1)
        if len(a.shape) == 1:
            a, c = a.with_axis(0), c.with_axis(-2)
        a, b = (x.broadcast_to((*c.shape[:-2], *x.shape[-2:])) for x in (a, b))
        tall = cls(a, b, c)._with_batch_as_rows()
        return tall.T._with_batch_as_rows().T  # likewise, matrices that share `a` are one wide matrix

    def _with_batch_as_rows(self) -> Problem:
        """Matrices that share `b` and follow each other evenly are one tall matrix."""
        a, b, c = self.a, self.b, self.c
        b_by_row = b.restrided((*a.shape[:-1], *b.shape[-2:]), (*b.strides[:-2], 0, *b.strides[-2:]))
        a, b, c = merge_axes([a, b_by_row, c], len(a.shape) - 1)
        if len(b.shape) > 2 and b.strides[-3] == 0:
            return Problem(a, b.restrided(b.shape[:-3] + b.shape[-2:], b.strides[:-3] + b.strides[-2:]), c)
        return Problem(a.with_axis(-2), b, c.with_axis(-2))

    @property
    def T(self) -> Problem:
        return Problem(self.b.mT, self.a.mT, self.c.mT)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.c.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.c.shape[-2], self.c.shape[-1], self.a.shape[-1]
