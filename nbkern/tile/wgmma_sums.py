"""A sum of several products by wgmma, as one group of instructions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from nbkern.compiler import bind
from nbkern.plan.tiles import CHUNK
from nbkern.tile.fragment import Fragment
from nbkern.tile.pipeline import FullStage
from nbkern.tile.shared import SharedTile
from nbkern.tile.wgmma import DEPTH_BYTES, Pending, Wgmma, descriptor

_wgmma = bind("wgmma")


def sum_of_products(mma: Wgmma, pairs: Iterable[tuple[Fragment, SharedTile]], release: FullStage) -> Pending:
    """In their order. Each fragment is pinned and has one strip: to pin it for each use would make copies."""
    sums, adds = Fragment.undefined(mma.layout, mma.sum_dtype), False
    _wgmma.fence()
    for a, b in pairs:
        (low, high), terms = descriptor(b, "column"), DEPTH_BYTES // a.dtype.itemsize
        shape = {"n": mma.columns, "registers": len(sums.registers), "b_transposed": b.tile.major != "column"}
        for depth in range(0, b.tile.rows, terms):
            operands = a.columns(depth, terms).registers, low + b.tile.unswizzled_offset(depth, 0) // CHUNK, adds
            made = _wgmma.multiply_from_registers(sums.registers, *operands, type=a.dtype, b_high=high, **shape)
            sums, adds = replace(sums, registers=made), True
    _wgmma.commit()
    return Pending(sums, True, release)
