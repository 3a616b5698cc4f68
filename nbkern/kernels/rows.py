"""Moves a fragment's rows between registers and memory, where each row has an address of its own."""

from __future__ import annotations

from collections.abc import Sequence

from nbkern.tile import Fragment, lane_index, select
from nbkern.tile.experimental import ATOM_COLUMNS, DType, FragmentLayout, Scalar, bind, elements

_memory = bind("memory")

WIDE_VEC = 8  # 16-bit elements; the four lanes that share a row trade pairs, so that each moves 16 adjacent bytes
Row = tuple[Scalar, Scalar]  # the address of its first element, and how many of its elements exist
Rows = tuple[tuple[Scalar, ...], ...]


def _traded(words: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """Transposes four words over the four lanes of a quad."""
    held = list(words)
    for mask, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        is_upper = lane_index() & mask != 0
        for low, high in pairs:
            received = elements.exchange(select(is_upper, held[low], held[high]), mask)
            held[low], held[high] = select(is_upper, received, held[low]), select(is_upper, held[high], received)
    return tuple(held)


def _starts(layout: FragmentLayout, vec: int) -> tuple[Scalar, list[int]]:
    """This thread's first column, and the distances from it at which its vectors start."""
    if vec == WIDE_VEC:
        return lane_index() % 4 * WIDE_VEC, list(range(0, layout.warp_columns, 4 * WIDE_VEC))
    atoms = range(0, layout.warp_columns, ATOM_COLUMNS)
    return layout.thread_column(), [atom + offset for atom in atoms for offset in range(0, 2, vec)]


def store_rows(sums: Fragment, rows: Sequence[Row], dtype: DType, vec: int) -> None:
    """The rows are made of whole, aligned vectors of `vec` adjacent elements: 1, 2 or WIDE_VEC."""
    first, starts = _starts(sums.layout, vec)
    for index, (address, length) in enumerate(rows):
        values, address = sums.row(index), address + first * dtype.itemsize
        for number, start in enumerate(starts):
            part, place = tuple(values[number * vec :][:vec]), address + start * dtype.itemsize
            if vec == WIDE_VEC:
                words = (elements.pack(part, dtype) * 4)[:4]  # the sums may end within a quad's vectors
                _memory.store_global_vector(place, _traded(words), start < length - first, count=4)
            else:
                elements.store(place, dtype, part, start < length - first)


def fetch_wide_rows(layout: FragmentLayout, rows: Sequence[Row]) -> Rows:
    """Start loading rows of 16-bit elements, as words for `unpack_wide_rows`. What does not exist is zero."""
    first, starts = _starts(layout, WIDE_VEC)
    return tuple(
        sum((_memory.load_global_4(address + 2 * first + 2 * start, start < length - first) for start in starts), ())
        for address, length in rows
    )


def prefetch_rows_before(layout: FragmentLayout, rows: Sequence[Row], dtype: DType, active: Scalar) -> None:
    """Bring into L2 as many columns again, from just before each row. A quad's lanes take a quarter each."""
    quarter = layout.warp_columns * dtype.itemsize // 4
    for address, length in rows:
        _memory.prefetch(address - (lane_index() % 4 + 1) * quarter, active & (length > 0), level="L2")


def unpack_wide_rows(fetched: Rows, dtype: DType) -> Rows:
    """The elements of each row, in the order of `Fragment.row`."""
    return tuple(
        sum((elements.unpack(_traded(words[at : at + 4]), dtype, WIDE_VEC) for at in range(0, len(words), 4)), ())
        for words in fetched
    )


def load_rows(layout: FragmentLayout, rows: Sequence[Row], dtype: DType, vec: int, step: Scalar) -> Rows:
    """The same in one go, by vectors of 1 or 2 elements that are `step` bytes apart."""
    first, starts = _starts(layout, vec)
    return tuple(
        sum((elements.load(address + first * step + at * step, dtype, vec, at < length - first) for at in starts), ())
        for address, length in rows
    )
