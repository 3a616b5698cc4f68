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
    """An array that the kernel reads by element: `x[i, j]`, and `x.shape`. It may have any strides.

    An index outside the array, a negative one too, reads as zero. Narrower floats arrive as float32.
    `x.vectors[i, j]` is a row's j-th `Vector` of `vec` adjacent elements, of which its length must be a multiple.
    """

    dtype: DType
    ndim: int = 2
    _: KW_ONLY
    vec: int = 1

    def __post_init__(self) -> None:
        _check_elements(self.dtype, self.ndim, self.vec)


@dataclass(frozen=True)
class Output:
    """An array that the kernel writes, and may read: `x[i, j] = value`, or `x.store(fragment, row, column)`.

    It may have any strides. A store outside it is dropped, and what is not stored keeps its value.
    `x.vectors[i, j] = vector` stores `vec` adjacent elements.
    """

    dtype: DType
    ndim: int = 2
    _: KW_ONLY
    vec: int = 1

    def __post_init__(self) -> None:
        _check_elements(self.dtype, self.ndim, self.vec)


@dataclass(frozen=True)
class InputTiles:
    """Matrices that a pipeline loads a `tile` at a time: `empty.a.load(x, row, column)`, and `x.shape`.

    Axes before the last two are a batch. A layout that the copies cannot take is repacked first. With `multicast`, all
    the blocks of a cluster ask for the same tile, and each loads a part of it for all.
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
    """Images, (images, *axes, channels), that a pipeline loads as the matrix which im2col would make of them.

    It has a row for each pixel of a convolution's result, and a column for each channel of each of its `taps`, which
    have a count for each axis. `x.shape` is that matrix's, and `empty.a.load(x, row, column)` loads a tile of it.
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
    """Matrices that one of the block's writers stores by TMA: `x.store(fragment, row, column)`, and `x.shape`.

    Axes before the last two are a batch. A layout that TMA cannot take goes through a copy.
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
    """Deals tiles of `rows` x `columns` out to persistent blocks, in an order that suits L2. Its argument is a shape.

    `for task in schedule` gives each of the block's tiles as `task.batch`, `task.row` and `task.column`. A cluster's
    blocks get tiles one below another, so the last may lie wholly outside the shape.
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
