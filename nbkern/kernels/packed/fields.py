"""What the packing kernels share: a thread for each element of a matrix, and the fields of checkpoints' words."""

from typing import Any

from nbkern import tile
from nbkern.kernels.packed.plan import THREADS, Fields
from nbkern.tile import convert, int32, uint32
from nbkern.tile.experimental import WARP, Scalar, ceil_div

Table = tile.Input(int32, 1)


def new_block() -> tile.Block:
    return tile.Block(warps=THREADS // WARP)


def own_place(columns: Scalar) -> tuple[Scalar, Scalar]:
    """Each row has blocks of its own."""
    blocks = ceil_div(columns, THREADS)
    return tile.block_index() // blocks, tile.block_index() % blocks * THREADS + tile.thread_index()


def read_field(fields: Fields, array: Any, row: Scalar, column: Scalar) -> Scalar:
    """A whole element is not masked, so that one out of range shows."""
    if fields.bits is None:
        return convert(array[row, column], tile.int64) + fields.offset
    count, place = fields.dtype.bits // fields.bits, {"rows": row, "columns": column}
    slot, place[fields.along] = place[fields.along] % count, place[fields.along] // count
    slot = slot % 2 * (count // 2) + slot // 2 if fields.evens_first else slot
    word = convert(array[place["rows"], place["columns"]], uint32) + fields.offset
    return convert(word >> convert(slot * fields.bits, uint32) & (1 << fields.bits) - 1, tile.int64)
