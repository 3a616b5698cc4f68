"""The plans of the copies between layouts and dtypes."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.dtypes import DType
from nbkern.plan.strided import StridedAccess

THREADS = 256
ELEMENTS_PER_THREAD = 8  # loaded before the first is stored, to keep enough bytes in flight


@dataclass(frozen=True)
class Repack:
    source: StridedAccess
    target: StridedAccess
    negates: bool = False


@dataclass(frozen=True)
class ListedRepack:
    """Of unrelated matrices."""

    source: StridedAccess
    target: StridedAccess

    COLUMNS = 64  # of a tile, with a thread for each
    ROWS = THREADS * ELEMENTS_PER_THREAD // COLUMNS


@dataclass(frozen=True)
class Transpose:
    """Of bytes, in whole squares."""

    access: StridedAccess

    SIDE = 16
    ACROSS, DOWN = 8, 16  # threads of a block, so a warp reads 128 bytes of a row and writes 64 of a column


@dataclass(frozen=True)
class Planes:
    """Between planes and channels that lie last."""

    dtype: DType
    reads_planes: bool

    CHUNKS = 2  # of a thread, which so moves a whole sector


@dataclass(frozen=True)
class PaddedRows:
    source: StridedAccess
    dtype: DType
    pitch: int  # from pixel to pixel
