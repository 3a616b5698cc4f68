"""Products by warps, and functions of float32 or float64 scores."""

import math
from typing import Any

from nbkern.kernels.reductions import exp
from nbkern.tile import WarpMma, device_function, float32, select
from nbkern.tile.experimental import (
    GroupPipeline,
    PlannedBlock,
    Scalar,
    SlicedGroupMma,
    SlicedMma,
    SlicedPipeline,
    bind,
)

_math = bind("math")

LOG2_E = math.log2(math.e)


def warp_mma(plan: Any, rows: int, columns: int, is_transposed: bool = False) -> Any:
    """Each warp has whole rows. The scores have the same bits whether or not they are transposed."""
    if plan.dtype != float32:
        return WarpMma(rows, columns, plan.dtype, plan.warps, 1)
    return (SlicedGroupMma if plan.by_warpgroups else SlicedMma)(rows, columns, is_transposed)


def ring_of_b(block: PlannedBlock, name: str) -> GroupPipeline:
    """The pipeline whose tiles such products take as their `b`."""
    ring = block.pipeline(name)
    if ring.plan.tiles[0][1].dtype != float32:
        return ring
    scratch = tuple(block.scratch(f"slices of {tile}") for tile, _ in ring.plan.tiles)
    return SlicedPipeline(ring.plan, ring.data_offset, ring.threads, scratch)


@device_function
def _tanh(x: float) -> float:
    return math.tanh(x)


@device_function
def log(x: float) -> float:
    return math.log(x)


def exp2(x: Scalar) -> Scalar:
    return _math.exp2(x) if x.dtype == float32 else exp(x * math.log(2))


def reciprocal(x: Scalar, is_exact: bool) -> Scalar:
    return 1 / x if is_exact else _math.reciprocal(x)


def tanh(x: Scalar, is_exact: bool) -> Scalar:
    """Unless it must be exact, to a few parts in a million. The GPU's own instruction is a hundred times coarser."""
    if is_exact:
        return _tanh(x)
    square = x * x
    return select(square < 0.004, x - x * square * (1 / 3), 1 - 2 * _math.reciprocal(exp2(x * (2 * LOG2_E)) + 1))
