"""A batch whose entries share their rows out, by sizes that only the device knows.

The host never learns the number of tiles, so K is split only within clusters. Each block reads all the sizes in turn,
which shows only with thousands of groups. In tiles of up to 32 columns, ptxas may serialize Hopper's products.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.plan import Batching, Gemm
from nbkern.kernels.grouped.plan import Clear
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.batches import Batch
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.program import Work
from nbkern.plan.schedule import Division, Tiling, grouped_argument
from nbkern.plan.strided import counts_argument, indexed_argument
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import least, most
from nbkern.plan.view import View

_CHECKING_BLOCKS = 32  # each reads the whole scatter, so more would wait for L2


@dataclass(frozen=True)
class Groups(Batch):
    """Batch entry g of the problem has only the rows of group g."""

    sizes: View
    scatter: View | None

    plan = Batching("grouped", is_static=False, staging_buffers=1)  # a warp has stored a piece before it makes the next
    latency = 1.6  # few tiles share a group's weights, so most come from memory
    further_tiles = ((128, 256),)
    split_tiles = (64, 16), (64, 64)  # no second kernel could find the tiles to add their parts

    @property
    def T(self) -> SwappedGroups:
        return SwappedGroups(self)

    @staticmethod
    def spills(rows: int, columns: int, ping_pong: bool) -> bool:
        return ping_pong and rows * columns >= 128 * 192

    @staticmethod
    def patches(tiling: Tiling, shape: tuple[int, ...]) -> int:
        """A guess: each group ends in the middle of a patch."""
        (down, across), filled = tiling.patches(shape), least(*shape[:2])
        return most(down + filled // 2, filled) * across

    @classmethod
    def most_patches(cls, tiling: Tiling, shape: tuple[int, ...]) -> int:
        """Each group ends one row into a patch."""
        filled = least(*shape[:2])
        return (filled + (shape[1] - filled) // (tiling.rows * tiling.cluster_rows)) * tiling.patches(shape)[1]

    def schedule_argument(self, tiling: Tiling, division: Division, shape: tuple[int, ...]) -> dict[str, Any]:
        return grouped_argument(tiling, division, self.sizes, shape)

    def target_argument(self, kernel: Gemm, c: View) -> dict[str, Any]:
        return indexed_argument(c, self.scatter)

    def stand_in(self, program: ProgramBuilder, c: View) -> View:
        made = super().stand_in(program, c)
        copy(program, c.without_broadcast_batch(), made.without_broadcast_batch(), "keep the rows that no group has")
        return made

    def clear_rest(self, program: ProgramBuilder, result: View) -> None:
        """Only the device knows whether the groups, or a bad scatter, leave any rows of a new result."""
        rows, size = result.shape[0], result.layout.span[1]
        if size:
            arguments = {
                "sizes": counts_argument(self.sizes),
                "scatter": counts_argument(self.scatter),
                "groups": self.sizes.shape[0],
                "rows": rows,
                "span": least(round_up(ceil_div(rows, _CHECKING_BLOCKS), Clear.WORD), Clear.LONGEST_SPAN),
                "result": result.pointer,
                "row_bytes": size // rows,
            }
            blocks = least(ceil_div(size, Clear.THREADS * CHUNK), program.card.sms)
            program.launch("grouped.clear", Clear(), blocks, arguments, "zero the rows that no group has", Work())


@dataclass(frozen=True)
class SwappedGroups(Batch):
    """The groups share out the kernel's columns."""

    groups: Groups

    plan = Batching("swapped groups", is_static=False, staging_buffers=0, has_even_columns=False)
    latency = Groups.latency

    @staticmethod
    def patches(tiling: Tiling, shape: tuple[int, ...]) -> int:
        return Groups.patches(tiling.T, _swapped(shape))

    def schedule_argument(self, tiling: Tiling, division: Division, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"unswapped": self.groups.schedule_argument(tiling.T, division, _swapped(shape))}

    def target_argument(self, kernel: Gemm, c: View) -> dict[str, Any]:
        return {"T": self.groups.target_argument(kernel, c.mT)}

    def stand_in(self, program: ProgramBuilder, c: View) -> View:
        return self.groups.stand_in(program, c)


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]
