"""A user's arrays, as the kernel sees them. `plan.toolkit` declares them, and says what they do."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from nbkern.compiler import Scalar, Value, bind, convert, when
from nbkern.plan import dtypes
from nbkern.plan.dtypes import DType, int32, int64
from nbkern.plan.tiles import BATCH_AXES, Tile
from nbkern.tile import elements
from nbkern.tile.atomics import Atomics
from nbkern.tile.fragment import QUAD, Fragment, RowValues
from nbkern.tile.schedule import Place
from nbkern.tile.strided import StridedArray
from nbkern.tile.threads import lane_index
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.vectors import Vector

if TYPE_CHECKING:
    from nbkern.tile.tma_writer import TmaWriter

_memory = bind("memory")
# Nothing writes an input while the kernel runs, so loads of the same element may be merged.
_load_word, _load_two_words = (replace(load, pure=True) for load in (_memory.load_global, _memory.load_global_2))
_load_four_words = replace(_memory.load_global_4, pure=True)


class _Shaped:
    """Python would otherwise loop over an array for ever, since no index is out of its range."""

    def __len__(self) -> int:
        raise TypeError("an array's length is known only at run time: write array.shape[0]")

    def __iter__(self) -> NoReturn:
        raise TypeError("an array cannot be looped over: loop over range(array.shape[0])")

    cursor = __iter__  # what a kernel's own `for` calls


@dataclass(frozen=True)
class InputArray(_Shaped):
    dtype: DType
    shape: tuple[Scalar, ...]
    _strides: tuple[Scalar, ...]
    _pointer: Scalar
    _vec: int

    @property
    def vectors(self) -> Vectors:
        *outer, length = self.shape
        step = self._vec * self.dtype.itemsize if self._vec > 1 else self._strides[-1]
        return Vectors(replace(self, shape=(*outer, length // self._vec), _strides=(*self._strides[:-1], step)))

    def __getitem__(self, index: Any) -> Value:
        return self._load(index, 1)[0]

    def __setitem__(self, index: Any, value: Scalar) -> None:
        self._store(index, (value,))

    def _load(self, index: Any, count: int) -> tuple[Value, ...]:
        (address, is_inside), size = self._locate(index), count * self.dtype.itemsize
        if size <= 4:
            return elements.unpack((_load_word(address, is_inside, type=f"u{8 * size}"),), self.dtype, count)
        load = _load_two_words if size == 8 else _load_four_words
        words = sum((load(address + at, is_inside) for at in range(0, size, elements.MAX_ACCESS)), ())
        return elements.unpack(words, self.dtype, count)

    def _store(self, index: Any, values: tuple[Scalar, ...]) -> None:
        raise TypeError("this array is an Input: to write it, declare it as a tile.Output")

    def address(self, *index: Any) -> Scalar:
        """Of an element, for a routine of your own. It is not checked."""
        return self._locate(index)[0]

    def prefetch(self, *index: Any) -> None:
        """Starts bringing an element's line into L2."""
        _memory.prefetch(*self._locate(index), level="L2")

    def _locate(self, index: Any) -> tuple[Scalar, Scalar]:
        address, is_inside = self._pointer, True
        for at, length, stride in zip(_indices(index, self.shape), self.shape, self._strides, strict=True):
            address, is_inside = address + convert(at, int64) * stride, is_inside & _is_below(at, length)
        return address, is_inside


@dataclass(frozen=True)
class OutputArray(InputArray, Atomics):
    _has_pairs: Scalar  # one access can store two neighbours in a row, from an even column
    _warps: int  # the most that can share a fragment

    def _load(self, index: Any, count: int) -> tuple[Value, ...]:
        address, is_inside = self._locate(index)
        return elements.load(address, self.dtype, count, is_inside)

    def _store(self, index: Any, values: tuple[Scalar, ...]) -> None:
        if isinstance(values[0], Vector):
            raise TypeError("an element takes a number: store a vector with array.vectors[...] = vector")
        if not isinstance(values[0], Value | int | float):
            raise TypeError("an element takes a number: store a fragment with array.store(fragment, row, column)")
        address, is_inside = self._locate(index)
        elements.store(address, self.dtype, values, is_inside)

    def _element_type(self) -> DType:
        return self.dtype

    def _update(self, index: Any, value: Value, **fields: Any) -> Value:
        address, is_inside = self._locate(index)
        return _memory.update_global(address, value, is_inside, bits=self.dtype.bits, **fields)

    def store(self, values: Fragment | RowValues, *position: Any) -> None:
        """A fragment along the last two axes, or row values along the last. `position` is the first element's."""
        if not isinstance(values, Fragment | RowValues):
            raise TypeError(f"store takes a fragment or row values, not {_kind_of(values)}")
        values.layout.check_fits(self._warps)
        indices = _indices(position, self.shape)
        if isinstance(values, RowValues):
            with when(lane_index() % QUAD == 0):
                for row, value in zip(values.layout.thread_rows(), values.registers, strict=True):
                    self[(*indices[:-1], indices[-1] + row)] = value
        elif len(indices) < 2:
            raise TypeError("a fragment needs an array of two axes or more")
        else:
            self._store_fragment(values.widened(), indices)

    def _store_fragment(self, values: Fragment, first: tuple[Scalar, ...]) -> None:
        row, column = (start + own for start, own in zip(first[-2:], values.origin(), strict=True))
        in_pairs = self._has_pairs & (first[-1] % 2 == 0)
        with when(in_pairs):
            for (down, across), pair in values.vectors():
                start, has_row = self._locate_row((*first[:-2], row + down))
                address = start + convert(column, int64) * self.dtype.itemsize + across * self.dtype.itemsize
                elements.store(address, self.dtype, pair, has_row & _is_below(column + across, self.shape[-1]))
        with when(~in_pairs):
            for (down, across), pair in values.vectors():
                for step, value in enumerate(pair):
                    self[(*first[:-2], row + down, column + across + step)] = value

    def _locate_row(self, index: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
        return InputArray(self.dtype, self.shape[:-1], self._strides[:-1], self._pointer, 1)._locate(index)


@dataclass(frozen=True)
class Vectors(_Shaped):
    """An array whose last axis counts vectors, so that no index can be misaligned."""

    _array: InputArray

    @property
    def shape(self) -> tuple[Scalar, ...]:
        return self._array.shape

    def __getitem__(self, index: Any) -> Vector:
        return Vector(self._array._load(index, self._array._vec))

    def __setitem__(self, index: Any, vector: Vector) -> None:
        if not isinstance(vector, Vector) or len(vector.values) != self._array._vec:
            raise TypeError(f"the array is declared with vec={self._array._vec}, so it takes a Vector of so many")
        self._array._store(index, vector.values)


@dataclass(frozen=True)
class TiledInput(_Shaped):
    shape: tuple[Scalar, ...]
    _tile: Tile
    _by_tma: GlobalTiles | None  # None where no pipeline of that kind holds the tile
    _by_threads: StridedArray | None

    def __getitem__(self, index: Any) -> None:
        raise TypeError("this array is loaded in tiles: to read single elements, pass it again as a tile.Input")


@dataclass(frozen=True)
class TiledOutput(_Shaped):
    shape: tuple[Scalar, ...]
    _writer: TmaWriter
    _target: GlobalTiles

    def store(self, sums: Fragment, *position: Any) -> None:
        """Every warp that holds the fragment calls it. `position` is the first element's."""
        if not isinstance(sums, Fragment):
            raise TypeError(f"store takes a fragment, not {_kind_of(sums)}")
        if sums.layout != self._writer.layout:
            raise TypeError("this fragment does not come from the MMA that the array's Writer was made for")
        sums.layout.check_fits(self._writer.warps)
        batch, row, column = _tile_position(position, self.shape)
        sums = sums if sums.dtype == self._target.access.tile.dtype else sums.widened()
        self._writer.write(sums, self._target, Place(batch, row, column + sums.layout.warp_column()))


def located(source: Any, position: tuple[Any, ...], tile: Tile, by_tma: bool) -> tuple[Any, ...]:
    """What a pipeline loads `tile` from: the source, the batch's indices (innermost first), the row and the column."""
    if isinstance(source, InputArray | TiledOutput):
        raise TypeError(f"a pipeline loads from an array that is declared as tile.InputTiles({tile})")
    if not isinstance(source, TiledInput):
        return source, *position
    if source._tile != tile:
        raise TypeError(f"the array is declared for {source._tile}, but the stage holds {tile}")
    return source._by_tma if by_tma else source._by_threads, *_tile_position(position, source.shape)


def _tile_position(position: Any, shape: tuple[Scalar, ...]) -> tuple[Any, Scalar, Scalar]:
    *batch, row, column = (convert(index, int32) for index in _indices(position, shape))
    return (*batch[::-1], *[0] * BATCH_AXES)[:BATCH_AXES], row, column


def _indices(index: Any, shape: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    """A tuple among them, such as a task's batch, counts as its items."""
    parts = index if isinstance(index, tuple) else (index,)
    indices = sum((part if isinstance(part, tuple) else (part,) for part in parts), ())
    if not all(it.dtype.is_integer if isinstance(it, Value) else type(it) is int for it in indices):
        raise TypeError(f"indices must be integers, not {indices}")
    if len(indices) != len(shape):
        raise TypeError(f"the array is declared with ndim={len(shape)}, but got {len(indices)} indices")
    return indices


def _is_below(index: Scalar, length: Scalar) -> Scalar:
    """And not negative, in one comparison."""
    if not isinstance(index, Value):
        return (index >= 0) & (index < length)
    unsigned = dtypes.BY_NAME[f"uint{max(index.dtype.bits, 32)}"]
    return convert(index, unsigned) < convert(length, unsigned)


def _kind_of(value: Any) -> str:
    return "a pending product: call its wait() first" if hasattr(value, "wait") else repr(value)
