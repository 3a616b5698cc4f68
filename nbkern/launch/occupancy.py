"""How many of a kernel's blocks fit on one SM. Worked out on the host, so that it serves the emulator's cards too."""

import re
from dataclasses import dataclass

from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import WARP
from nbkern.plan.card import Card
from nbkern.plan.image import KernelImage

_PARTITIONS = 4  # of an SM; each has its own registers
_REGISTERS_PER_PARTITION = 16384
_REGISTER_UNIT = 256  # per warp
_BLOCK_SLOTS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (12, 0): 24}  # elsewhere 32


@dataclass(frozen=True)
class Occupancy:
    blocks_per_sm: int
    fraction: float  # of the SM's warps
    limited_by: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.fraction:.0%} ({self.blocks_per_sm} per SM, limited by {' and '.join(self.limited_by)})"


def occupancy_of(image: KernelImage, card: Card) -> Occupancy:
    warps = round_up(image.threads, WARP) // WARP
    warp_registers = round_up(max(image.registers, 1) * WARP, _REGISTER_UNIT)
    static = re.search(r"(\d+) bytes smem", image.ptxas_log)
    reserved = card.shared_per_sm - card.shared_per_block  # what the driver takes from each block
    shared = image.shared_bytes + (int(static[1]) if static else 0) + reserved
    limits = {
        "threads": card.threads_per_sm // WARP // warps,
        "registers": _REGISTERS_PER_PARTITION // warp_registers * _PARTITIONS // warps,
        "shared memory": card.shared_per_sm // round_up(max(shared, 1), 128 if card.capability >= (8, 0) else 256),
        "block slots": _BLOCK_SLOTS.get(card.capability, 32),
    }
    blocks = min(limits.values())
    limited_by = tuple(name for name, limit in limits.items() if limit == blocks)
    return Occupancy(blocks, blocks * warps * WARP / card.threads_per_sm, limited_by)
