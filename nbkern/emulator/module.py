"""A decoded kernel, and launching it."""

from nbkern.emulator.faults import UnsupportedPtx
from nbkern.emulator.memory import Memory
from nbkern.plan.card import Card
from nbkern.plan.names import Names
from nbkern.plan.program import Work


class Module:
    def __init__(self, ptx: str, names: Names = Names()) -> None:
        self.ptx, self.names = ptx, names

    def launch(
        self,
        memory: Memory,
        parameters: bytes,
        *,
        blocks: int,
        threads: int,
        shared_bytes: int,
        card: Card,
        seed: int = 0,
        work: Work = Work(),
    ) -> None:
        """Run the kernel to its end. `work` only scales the progress bar: see `check_time_limit` for the limit."""
        raise UnsupportedPtx("the emulator has no instructions yet")
