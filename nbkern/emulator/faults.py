"""The emulator's errors."""

from typing import Any, Literal

from nbkern.errors import Error, KernelFault

Kind = Literal[
    "deadlock",
    "phase",
    "race",
    "proxy",
    "accumulator",
    "swizzle",
    "bounds",
    "alignment",
    "exit",
    "barrier",
    "operand",
    "trap",
]


class Fault(KernelFault):
    """A mistake in a running kernel: a headline, then who did what and where."""

    def __init__(self, kind: Kind, headline: str, *details: str, lane: int | None = None) -> None:
        super().__init__(headline)
        self.kind = kind
        self.headline = headline
        self.details = list(details)
        self.lane = lane  # the culprit among the threads that ran the instruction, if there is just one

    def __str__(self) -> str:
        return "\n  ".join([self.headline, *(line for detail in self.details for line in detail.splitlines())])

    def __reduce__(self) -> tuple[Any, ...]:
        return Fault, (self.kind, self.headline, *self.details)


class UnsupportedPtx(Error):
    """The PTX is malformed, or uses something that the emulator does not model."""


class TooMuchWork(Error):
    """The call would take the emulator longer than its time limit."""
