"""Checks the shapes of a product."""

from __future__ import annotations

import math

from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.layout import Layout, broadcast_shapes
from nbkern.plan.traced import most


def shapes_of(a: Layout, b: Layout, names: tuple[str, str] = ("a", "b")) -> BroadcastShapes:
    """That of the result, by the rules of `numpy.matmul`."""
    both = f"{names[0]} has shape {a.shape} and {names[1]} {b.shape}"
    for name, operand in zip(names, (a, b), strict=True):
        if not operand.shape:
            raise ValueError(f"{name} is a scalar; matmul needs an axis or more. To scale an array, use `*`.")
    if a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(
            f"{both}; {names[0]}'s last axis ({a.shape[-1]}) must be as long as {names[1]}'s "
            f"{'only' if len(b.shape) == 1 else 'last but one'} ({b.shape[-2:][0]})."
        )
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"{both}; their batch axes {a.shape[:-2]} and {b.shape[:-2]} must be equal or 1, counted from the last."
        ) from None
    shapes = BroadcastShapes(batch, a.shape[-2:-1], b.shape[1:][-1:])
    if 0 not in shapes.shape() and most(math.prod(shapes.batch), *a.shape[-2:], b.shape[-1]) > MAX_LENGTH:
        raise ValueError(
            f"{both}; rows, columns and the number of matrices can each be {MAX_LENGTH:,} at most. Split the product."
        )
    return shapes
