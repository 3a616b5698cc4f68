"""What parked threads wait for."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Wait:
    is_over: Callable[[], object]
    describe: Callable[[], str]  # completes "producer: waiting ..."
    # The threads are only polling. When nothing else can run they are let go, to see whether they come back.
    times_out: bool = False
    then: Callable[[], None] | None = None  # the rest of the instruction, run with these threads active


@dataclass(slots=True)
class Parked:
    bits: int
    wait: Wait
    pc: int  # of the instruction that parked them
    resume: int
