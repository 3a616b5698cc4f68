"""What a user's kernel declares about its parameters. `nbkern.tile` exports the first six classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nbkern.plan import dtypes
from nbkern.plan.block import WARP, BlockPlan, ScratchPlan
from nbkern.plan.dtypes import DType
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import BATCH_AXES, Sharing, Tile, TmaAccess

MOST_AXES = BATCH_AXES + 2
_MOST_STEP = 2**14  # of a convolution's taps, stride, dilation and padding, so that its places fit 32 bits
_ELEMENTS = [it for it in dtypes.BY_NAME.values() if it.kind != "complex"]


def check_count(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} is {value!r}; it must be an int.")
    if value < least or (most is not None and value > most):
        raise ValueError(f"{name} is {value}; it must be {f'from {least} to {most}' if most else f'{least} or more'}.")


@dataclass(frozen=True)
class Input:
    """Annotates an array that the kernel reads element by element.

    In the kernel, it has:

    - `x.shape`, and `x[i, j]`. An index outside the array, even a negative one, reads as zero. Floats narrower than 32
      bits arrive as float32.
    - `x.vectors[i, j]`, the j-th `Vector` of row i, and `x.vectors.shape`.
    - `x.prefetch(i, j)`, which brings an element into L2.
    - `x.address(i, j)`, an element's global address for your own PTX. It is not checked.

    Args:
        dtype: The elements' type, such as `tile.float32`.
        ndim: The number of axes, from 1 to 5.
        vec: The elements in each of `x.vectors`, which is 1, 2, 4, 8 or 16. The last axis must be a multiple of it
            long. An array whose vectors are not contiguous and aligned is copied first.
    """

    dtype: DType
    ndim: int = 2
    _: KW_ONLY
    vec: int = 1

    def __post_init__(self) -> None:
        _check_elements(self.dtype, self.ndim, self.vec)


@dataclass(frozen=True)
class Output:
    """Annotates an array that the kernel writes, and may read.

    A store outside the array is dropped, and an element that is not stored keeps its value. In the kernel, it has all
    that an `Input` has, and:

    - `x[i, j] = value` and `x.vectors[i, j] = vector`, which convert as `convert` does.
    - `x.store(fragment, row, column)`, which stores a `Fragment` along the last two axes, and `x.store(values, start)`,
      which stores `RowValues` along the last. Batch indices come before the position.
    - `x.atomic_add((i, j), value)` and `x.atomic_exchange((i, j), value)`, for integers and floats of 32 or 64 bits,
      and `atomic_min` and `atomic_max` for such integers. Each returns what the element held, or 0 outside the array,
      and orders no other access. A thread does not wait for a result that it leaves unused.

    Args:
        dtype, ndim, vec: As for `Input`.
    """

    dtype: DType
    ndim: int = 2
    _: KW_ONLY
    vec: int = 1

    def __post_init__(self) -> None:
        _check_elements(self.dtype, self.ndim, self.vec)


@dataclass(frozen=True)
class InputTiles:
    """Annotates matrices that a pipeline loads one tile at a time, with `empty.a.load(x, row, column)`.

    The position is that of the tile's first element, after any batch indices. It must name a matrix that exists, must
    not be negative, and must be a multiple of 16 bytes along the contiguous axis. The part of a tile that lies beyond
    an edge reads as zero. In the kernel, the array has `x.shape`. It cannot be empty.

    Args:
        tile: The `Tile` that is loaded. An array in another layout, or a misaligned one, is copied first.
        ndim: The number of axes, from 2 to 5. Those before the last two are a batch.
        multicast: Whether all the blocks of a cluster ask for the same position. Each then loads a part of the tile for
            all of them.
    """

    tile: Tile
    ndim: int = 2
    _: KW_ONLY
    multicast: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tile, Tile):
            raise TypeError(f"InputTiles takes a tile.Tile, not {self.tile!r}; tile.Input reads single elements.")
        check_count("ndim", self.ndim, 2, MOST_AXES)


@dataclass(frozen=True)
class InputImages:
    """Annotates images, `(images, *axes, channels)`, that a pipeline loads as their im2col matrix.

    That matrix has a row for each pixel of a convolution's result, and a column for each channel of each tap. In the
    kernel it is used like `InputTiles`, and `x.shape` is the matrix's.

    With cp.async, the channels must be a multiple of 16 bytes. With TMA, they must be a multiple of the tile's columns
    or of 128 bytes, the stride is 8 at most, and a tap may reach 32,768, 128 or 16 pixels outside an image of one, two
    or three axes.

    Args:
        tile: A row-major `Tile`.
        taps: The filter's size along each of one to three axes.
        stride, padding, dilation: Those of the convolution, the same for all axes.
        multicast: As for `InputTiles`.
    """

    tile: Tile
    taps: tuple[int, ...]
    _: KW_ONLY
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    multicast: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tile, Tile) or self.tile.major != "row":
            raise TypeError(f"InputImages takes a row-major tile.Tile, not {self.tile!r}.")
        if not isinstance(self.taps, tuple) or not 1 <= len(self.taps) <= MOST_AXES - 2:
            raise TypeError(f"taps is {self.taps!r}; it must be a tuple with a count for each of one to three axes.")
        for name, value in (*(("taps", it) for it in self.taps), ("stride", self.stride), ("dilation", self.dilation)):
            check_count(name, value, 1, _MOST_STEP)
        check_count("padding", self.padding, 0, _MOST_STEP)

    @property
    def ndim(self) -> int:
        return len(self.taps) + 2


@dataclass(frozen=True)
class OutputTiles:
    """Annotates matrices that the kernel stores by TMA, with `x.store(fragment, row, column)`.

    Positions follow the rules of `InputTiles`, and what lies beyond an edge is not written. In the kernel, the array
    has `x.shape`. A layout that TMA cannot store goes through a copy.

    Args:
        writer: A `Writer` of the kernel's block, as in `block.writer`.
        ndim: The number of axes, from 2 to 5. Those before the last two are a batch.
    """

    writer: WriterPlan
    ndim: int = 2

    def __post_init__(self) -> None:
        if not isinstance(self.writer, WriterPlan):
            raise TypeError(
                f"OutputTiles takes a block's writer, not {self.writer!r}: give the block "
                "writer=tile.Writer(mma, dtype), and pass block.writer. tile.Output needs no writer."
            )
        check_count("ndim", self.ndim, 2, MOST_AXES)


@dataclass(frozen=True)
class Schedule:
    """Annotates a shape whose tiles are dealt out to persistent blocks, in an order that suits L2.

    `for task in schedule` gives each of the block's tiles, with its `task.row` and `task.column`. `task.batch` is a
    tuple that stands for all the batch indices, as in `empty.a.load(a, task.batch, task.row, k)`. A cluster's blocks
    get tiles one below another, so the last may lie wholly outside the shape.

    Args:
        rows, columns: The size of a tile.
        ndim: The shape's number of axes, from 2 to 5. Those before the last two are a batch.
    """

    rows: int
    columns: int
    ndim: int = 2

    def __post_init__(self) -> None:
        check_count("rows", self.rows)
        check_count("columns", self.columns)
        check_count("ndim", self.ndim, 2, MOST_AXES)


@dataclass(frozen=True)
class WriterPlan:
    staging: ScratchPlan
    layout: Any  # of the fragments that it takes
    warps: int  # the block's first, which share the staging


Loaded = InputTiles | InputImages
Array = Input | Output | Loaded | OutputTiles
Declared = Array | Schedule | DType


@dataclass(frozen=True, eq=False)  # hashed by identity, so that its fingerprint is taken once
class UserKernel:
    body: Callable[..., None]
    block: BlockPlan
    parameters: tuple[tuple[str, Declared], ...]

    def copies_of(self, declared: Loaded) -> set[str]:
        """The kinds of the pipelines that hold its tile."""
        return {ring.copies for ring in self.block.pipelines if declared.tile in dict(ring.tiles).values()}

    def access(self, declared: Loaded | OutputTiles) -> TmaAccess:
        if isinstance(declared, OutputTiles):
            return TmaAccess(declared.writer.staging.tile)
        return TmaAccess(declared.tile, Sharing(self.block.cluster if declared.multicast else 1))

    def tiling(self, declared: Schedule) -> Tiling:
        return Tiling(declared.rows, declared.columns, 1, cluster_rows=self.block.cluster)

    def dtype_of(self, declared: Array) -> DType:
        if isinstance(declared, Input | Output):
            return declared.dtype
        return dtypes.stored_dtype(self.access(declared).tile.dtype)


def fragment_warps(block: BlockPlan) -> int:
    """The most that can share a fragment."""
    return max((ring.consumer_warps for ring in block.pipelines), default=block.threads // WARP)


def _check_elements(dtype: Any, ndim: Any, vec: Any) -> None:
    if isinstance(dtype, Tile):
        raise TypeError("Input and Output take a dtype; an array that is loaded in tiles is a tile.InputTiles.")
    if not isinstance(dtype, DType) or dtype not in _ELEMENTS:
        raise TypeError(f"dtype is {dtype!r}; it must be one of nbkern.tile's, such as tile.float32 or tile.int32.")
    check_count("ndim", ndim, 1, MOST_AXES)
    if type(vec) is not int or vec not in (1, 2, 4, 8, 16):
        raise ValueError(f"vec is {vec!r}; it must be 1, 2, 4, 8 or 16.")
