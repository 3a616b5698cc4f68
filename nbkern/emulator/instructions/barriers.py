"""bar and barrier: among a warp, a block or a cluster."""

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions.decoding import Instruction, Step, instruction
from nbkern.emulator.instructions.warp import require_membership
from nbkern.emulator.machine.barriers import BARRIERS_PER_BLOCK, Meeting, NamedBarrier, WarpBarrier
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP, WARP_BITS, per_lane
from nbkern.emulator.machine.waits import Wait


@instruction("bar", "barrier")
def named_barrier(it: Instruction) -> Step:
    it.ignore("cta", "aligned")
    action = it.required("sync", "arrive", "red")
    reduction = it.required("popc", "and", "or") if action == "red" else ""
    write = it.target(0, it.type()) if reduction else None
    vote = it.source(-1, "pred") if reduction else None
    number, *count = (it.reader(operand, "u32") for operand in (it.operands[1:-1] if reduction else it.operands))
    if action == "arrive" and not count:
        raise ValueError("it needs a thread count")

    def step(crew: Crew) -> None:
        if action == "arrive" and not crew.gather():
            return
        block, active = crew.block, crew.active
        numbers, counts = number(crew), count[0](crew) if count else None
        votes = crew.where(vote(crew)) if vote else 0
        joined: dict[int, tuple[NamedBarrier, Meeting, int]] = {}
        for warp in active.warps:
            bits = active.bits & WARP_BITS << WARP * warp
            lane = bits.bit_length() - 1
            chosen = int(numbers[lane % len(numbers)])
            if chosen >= BARRIERS_PER_BLOCK:
                raise Fault("barrier", f"There is no barrier {chosen}: a block has {BARRIERS_PER_BLOCK}.", lane=lane)
            barrier = block.barriers.get(chosen) or block.barriers.setdefault(chosen, NamedBarrier(block, chosen))
            expected = None if counts is None else int(counts[lane % len(counts)])
            in_block = crew.first_thread // WARP + warp
            meeting = barrier.arrive(
                in_block, bits << crew.first_thread, expected, action != "arrive", (votes & bits).bit_count()
            )
            joined[id(meeting)] = (barrier, meeting, bits | joined.get(id(meeting), (None, None, 0))[2])
        for barrier, meeting, bits in joined.values():
            if write:
                crew.park(bits, _then_write(crew, bits, barrier.wait(meeting), meeting))
            elif action == "sync" and not meeting.is_over:
                crew.park(bits, barrier.wait(meeting))

    def _then_write(crew: Crew, bits: int, wait: Wait, meeting: Meeting) -> Wait:
        def is_over() -> bool:
            if meeting.is_over and write:
                outcome = {"or": meeting.votes > 0, "and": meeting.votes == meeting.threads.bit_count()}
                crew.activate(bits)
                write(crew, np.array([outcome.get(reduction, np.uint32(meeting.votes))]))
            return meeting.is_over

        return Wait(is_over, wait.describe)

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
            barrier = block.warp_barriers.setdefault(threads, WarpBarrier(block, threads))
            crew.park(bits, barrier.arrive(bits << crew.first_thread))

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
