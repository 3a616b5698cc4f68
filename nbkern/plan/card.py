"""What planning needs to know about a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_per_block: int  # bytes, with the opt-in above 48 KB
    shared_per_sm: int
    threads_per_sm: int
    l2_bytes: int

    @property
    def target(self) -> str:
        """ptxas's name for it. Hopper's own instructions need the `a` suffix."""
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if self.capability == (9, 0) else "")


H100 = Card("H100", (9, 0), 132, 227 * 1024, 228 * 1024, 2048, 50 * 2**20)
