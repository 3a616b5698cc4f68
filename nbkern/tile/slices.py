"""float32 as three bfloat16 slices that add up to it, and the pipeline that cuts each stage once for all its warps.

Slices are cut toward zero. Only a number below 1e-33 loses bits, and its error is up to 5e-41.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Scalar, bind
from nbkern.plan.dtypes import bfloat16, float32, uint32
from nbkern.plan.tiles import CHUNK, Tile
from nbkern.tile import elements
from nbkern.tile.group_pipeline import EmptyGroup, FullGroup, GroupPipeline
from nbkern.tile.scratch_tile import fence_for_async
from nbkern.tile.shared import Scratch, SharedTile
from nbkern.tile.threads import sync_block, thread_index

_convert, _memory = bind("convert"), bind("memory")

_VEC = CHUNK // float32.itemsize
Words = tuple[Scalar, ...]


def cut(values: tuple[Scalar, ...]) -> tuple[Words, ...]:
    """Each slice's pairs, the largest slice first.

    All have their number's sign, and only the last can be infinite. That one meets only the other operand's first, so a
    product is infinite or NaN just where float32's own would be, and nothing needs a guard.
    """
    slices = []
    for _ in range(2):
        slices.append(tuple(_convert.truncate_pair(*values[at : at + 2]) for at in range(0, len(values), 2)))
        taken = elements.unpack(slices[-1], bfloat16, len(values))
        values = tuple(value - part for value, part in zip(values, taken, strict=True))
    return *slices, elements.pack(values, bfloat16)


@dataclass(frozen=True)
class SlicedTile:
    slices: tuple[SharedTile, ...]

    @property
    def tile(self) -> Tile:
        return replace(self.slices[0].tile, dtype=float32)

    @property
    def T(self) -> SlicedTile:
        return SlicedTile(tuple(it.T for it in self.slices))

    def column_part(self, index: Scalar, width: int) -> SlicedTile:
        return SlicedTile(tuple(it.column_part(index, width) for it in self.slices))


@dataclass(frozen=True)
class SlicedPipeline(GroupPipeline):
    """Of one stage, which is free again as soon as it is cut. So it is refilled while its slices are multiplied."""

    scratch: tuple[Scratch, ...]  # for each of the stage's tiles

    def acquire(self, needed: Scalar = True) -> EmptyGroup:
        return EmptyGroup(self, 0, needed)

    def wait(self) -> FullGroup:
        whole = super().wait()  # its barrier also shows that the last slices have been read
        for name, _ in self.plan.tiles:
            self._fill(self.sliced(name), getattr(whole, name))
        fence_for_async()
        sync_block()
        return _SlicedGroup(self, 0)

    def sliced(self, name: str) -> SlicedTile:
        scratch = self.scratch[list(dict(self.plan.tiles)).index(name)]
        return SlicedTile(tuple(scratch[at] for at in range(scratch.plan.count)))

    def _fill(self, target: SlicedTile, source: SharedTile) -> None:
        sharers = source.tile.columns // _VEC
        first = thread_index() // sharers, thread_index() % sharers * _VEC
        rows = range(0, source.tile.rows, self.threads // sharers)
        for start in range(0, len(rows), 4):
            some = rows[start : start + 4]
            loaded = [_memory.load_shared_vector(source.address_of(*first, row), count=_VEC) for row in some]
            for row, words in zip(some, loaded, strict=True):
                for tile, pairs in zip(target.slices, cut(elements.unpack(words, float32, _VEC)), strict=True):
                    _memory.store_shared_vector(tile.address_of(*first, row), pairs, type=uint32, count=len(pairs))


@dataclass(frozen=True)
class _SlicedGroup(FullGroup):
    _ring: SlicedPipeline

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._ring.sliced(name)
