"""The plans of the kernels that run beside a tiled product, or instead of one."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import EpiloguePlan, Reduction
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import BATCH_AXES


@dataclass(frozen=True)
class Dots:
    """Each element of the result as a dot product of its own. With no `b`, the sum of a row of `a`."""

    dtype: DType
    result_dtype: DType
    has_b: bool = True

    THREADS = 256
    IN_FLIGHT = 8  # terms that a thread asks for at a time
    AXES = 1 + BATCH_AXES + 2  # of the result: the parts of a split K, the batch, rows and columns

    def access(self, dtype: DType) -> StridedAccess:
        return StridedAccess(dtype, batch_axes=self.AXES - 2)


@dataclass(frozen=True)
class Combine:
    """Adds up the partial sums of the tiles whose steps were shared out."""

    dtype: DType
    result_dtype: DType
    vectorized: bool
    epilogue: EpiloguePlan | None = None

    THREADS = 128
    VEC = 4  # elements a thread
    IN_FLIGHT = 8  # partial sums that a thread asks for at a time
    STRIP = 8  # columns that a warp takes of results that lie by columns; its loads and stores then fill sectors


@dataclass(frozen=True)
class Apply:
    """Runs an epilogue on elements that lie in memory."""

    source_dtype: DType
    dtype: DType  # of the arithmetic
    vectorized: bool  # the source and the results
    epilogue: EpiloguePlan

    TILING = Tiling(64, 64, 1)
    VEC = 2
    warps = (4, 1)


@dataclass(frozen=True)
class Reduce:
    """Merges groups of the parts of reductions that go along the same axis."""

    reductions: tuple[Reduction, ...]
    dtype: DType
    is_last: bool  # there is one group, so it gives the results

    THREADS = 64
    GROUP = 64
    IN_FLIGHT = 16  # fields that a thread asks for at a time

    group: int = GROUP  # slots, a power of two
    result_dtype: DType | None = None  # of the targets, if not `dtype`


@dataclass(frozen=True)
class Balance:
    """Takes a power of two out of each line of huge block scales."""

    WARPS = 4
