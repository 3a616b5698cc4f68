"""What planning needs to know about a GPU."""

from dataclasses import dataclass
from typing import Protocol


class Clusters(Protocol):
    def count(self, blocks: int, per_sm: int) -> int:
        """How many clusters of so many blocks the whole card holds at once. The answer never changes."""


@dataclass(frozen=True)
class Gpcs:
    """The groups of SMs on an emulated card. A cluster lies within one."""

    sms: tuple[int, ...]

    def count(self, blocks: int, per_sm: int) -> int:
        return sum(sms * per_sm // blocks for sms in self.sms if sms >= blocks)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_per_block: int  # bytes, with the opt-in above 48 KB
    shared_per_sm: int
    threads_per_sm: int
    l2_bytes: int
    clusters: Clusters | None = None  # with None, only the number of SMs limits them

    def resident_clusters(self, blocks: int, per_sm: int) -> int:
        """How many clusters of so many blocks run at once, if an SM holds `per_sm` blocks."""
        most = self.sms * per_sm // blocks
        if blocks <= 2 or self.clusters is None:  # SMs come in pairs
            return most
        return min(most, self.clusters.count(blocks, per_sm))

    def shared_for_each_of(self, blocks: int) -> int:
        """The shared memory that each of so many blocks on one SM can have. The system keeps a little of each."""
        return self.shared_per_sm // blocks - (self.shared_per_sm - self.shared_per_block)

    @property
    def gains_by_slices(self) -> bool:
        """Whether six products of bfloat16 are quicker than one of float32. On the consumer cards they are not."""
        return self.capability in ((8, 0), (9, 0)) or self.capability[0] == 10

    def highest_path(self, arch: str) -> str:
        """For 16-bit floats, under the user's ceiling."""
        if self.capability == (9, 0) and arch in ("auto", "sm90"):
            return "sm90"
        return "sm80" if self.capability >= (8, 0) and arch != "portable" else "portable"

    @property
    def target(self) -> str:
        """ptxas's name for it. Hopper's own instructions need the `a` suffix."""
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if self.capability == (9, 0) else "")


# These groups give the counts that one H200's driver gave for clusters of 2, 3, 4, 6 and 8. Other cards differ.
_HOPPER_GPCS = Gpcs((18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2))
H100 = Card("H100", (9, 0), 132, 227 * 1024, 228 * 1024, 2048, 50 * 2**20, _HOPPER_GPCS)
A100 = Card("A100", (8, 0), 108, 163 * 1024, 164 * 1024, 2048, 40 * 2**20)
RTX_4090 = Card("RTX 4090", (8, 9), 128, 99 * 1024, 100 * 1024, 1536, 72 * 2**20)
T4 = Card("T4", (7, 5), 40, 64 * 1024, 64 * 1024, 1024, 4 * 2**20)

CARDS = {card.name: card for card in (H100, A100, RTX_4090, T4)}  # those that the emulator can stand for by name
