"""bar and barrier: among a warp, a block or a cluster."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from nbkern.emulator.instructions.decoding import Instruction, Step, instruction
from nbkern.emulator.instructions.warp import require_membership
from nbkern.emulator.machine.barriers import Meeting
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP, WARP_BITS, per_lane
from nbkern.emulator.text.operands import Operand


def _arrivals(it: Instruction, operands: list[Operand], waits: bool) -> Callable[[Crew, int], dict[Meeting, int]]:
    """Decodes a barrier's number and count. Given the threads that vote yes, gives those that join each meeting."""
    it.ignore("aligned")
    number, *count = (it.reader(operand, "u32") for operand in operands)
    if not waits and not count:
        raise ValueError("it needs a thread count")

    def arrive(crew: Crew, votes: int) -> dict[Meeting, int]:
        numbers, counts = number(crew), count[0](crew) if count else None
        joined: dict[Meeting, int] = {}
        for warp in crew.active.warps:
            bits = crew.active.bits & WARP_BITS << WARP * warp
            lane = bits.bit_length() - 1
            barrier = crew.block.barrier(int(numbers[lane % len(numbers)]))
            expected = None if counts is None else int(counts[lane % len(counts)])
            meeting = barrier.arrive(bits << crew.first_thread, expected, waits, (votes & bits).bit_count())
            joined[meeting] = joined.get(meeting, 0) | bits
        return joined

    return arrive


def _spellings(action: str) -> list[str]:
    return [f"{stem}.{action}" for stem in ("bar", "bar.cta", "barrier", "barrier.cta")]


@instruction(*_spellings("sync"))
def synchronise(it: Instruction) -> Step:
    arrive = _arrivals(it, it.operands, waits=True)

    def step(crew: Crew) -> None:
        for meeting, bits in arrive(crew, 0).items():
            if not meeting.is_over:
                crew.park(bits, meeting.wait())

    return step


@instruction(*_spellings("arrive"))
def arrive_and_go_on(it: Instruction) -> Step:
    arrive = _arrivals(it, it.operands, waits=False)

    def step(crew: Crew) -> None:
        if crew.gather():
            arrive(crew, 0)

    return step


@instruction(*_spellings("red"))
def synchronise_and_count(it: Instruction) -> Step:
    outcomes: dict[str, Callable[[Meeting], object]] = {
        "popc": lambda meeting: np.uint32(meeting.votes),
        "and": lambda meeting: meeting.votes == meeting.threads.bit_count(),
        "or": lambda meeting: meeting.votes > 0,
    }
    outcome, write, vote = outcomes[it.required(*outcomes)], it.target(0, it.type()), it.source(-1, "pred")
    arrive = _arrivals(it, it.operands[1:-1], waits=True)

    def deliver(crew: Crew, meeting: Meeting) -> None:
        write(crew, np.array([outcome(meeting)]))

    def step(crew: Crew) -> None:
        for meeting, bits in arrive(crew, crew.where(vote(crew))).items():
            crew.park(bits, dataclasses.replace(meeting.wait(), then=functools.partial(deliver, crew, meeting)))

    return step


@instruction("bar.warp.sync")
def warp_barrier(it: Instruction) -> Step:
    read = it.source(0, "b32")

    def step(crew: Crew) -> None:
        members, active, block = read(crew), crew.active, crew.block
        require_membership(crew, members)
        crew.clocks.tick(crew.warps(active.bits))
        if crew.all_active or active.are_whole_warps:
            return
        # A key is a warp and a member mask.
        for key, bits in active.by_value(crew.lane_numbers // WARP << WARP | per_lane(members, crew.width)):
            threads = (key & WARP_BITS) << WARP * (key >> WARP) + crew.first_thread
            crew.park(bits, block.warp_barrier(threads).arrive(bits << crew.first_thread))

    return step


@instruction("barrier.cluster.arrive")
def arrive_at_cluster_barrier(it: Instruction) -> Step:
    it.ignore("aligned")
    relaxed = it.option("release", "relaxed") == "relaxed"

    def step(crew: Crew) -> None:
        bits = crew.active.bits
        crew.cluster.barrier.arrive(crew.block, bits << crew.first_thread, crew.warps(bits), relaxed)

    return step


@instruction("barrier.cluster.wait")
def wait_at_cluster_barrier(it: Instruction) -> Step:
    it.ignore("aligned", "acquire")

    def step(crew: Crew) -> None:
        bits = crew.active.bits
        if wait := crew.cluster.barrier.leave(crew.block, bits << crew.first_thread, crew.warps(bits)):
            crew.park(bits, wait, retry=True)

    return step
