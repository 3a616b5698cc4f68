"""The mbarrier instructions."""

from collections.abc import Callable, Iterator

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions.decoding import SCOPES, Instruction, Step, instruction
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.clocks import Clock
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP, Lanes
from nbkern.emulator.machine.mbarrier import CONTENT, Mbarrier
from nbkern.emulator.machine.spaces import misaligned, shared_offset

_INIT_ADVICE = "A barrier of the block, or of the cluster for a neighbour's mbarrier, must follow mbarrier.init."


def offset_of(crew: Crew, address: int, in_cluster: bool, lane: int) -> int:
    if address % 8:
        raise misaligned("this mbarrier", address, 8, lane)
    return shared_offset(crew, address, 8, in_cluster, lane)


def barrier_at(crew: Crew, offset: int, lanes: Lanes) -> Mbarrier:
    """The mbarrier, which these threads must know to be initialised."""
    cluster = crew.cluster
    cluster.blocks[offset // crew.grid.shared_stride].require_alive()
    barrier = cluster.mbarriers.get(offset)
    if barrier is None:
        place = reports.mbarrier_name(cluster, offset)
        raise Fault("barrier", f"This uses {place}, which has not been initialised.", _INIT_ADVICE, lane=lanes.first)
    if cluster.shared[offset : offset + 8].tobytes() != CONTENT:
        raise Fault("barrier", f"This uses {barrier.name}, which a store or a copy has overwritten.", lane=lanes.first)
    for warp in lanes.warps:
        user = crew.first_warp + warp
        if user != barrier.initialiser and barrier.initialised >= crew.clocks.table[user, barrier.initialiser]:
            earlier = f"initialised by {reports.stamped(cluster, barrier.initialised)}"
            message = f"This uses {barrier.name}, which may not have been initialised yet."
            raise Fault("barrier", message, earlier, _INIT_ADVICE, lane=max(lanes.first, WARP * warp))
    return barrier


def barriers_named(it: Instruction, index: int) -> Callable[[Crew], Iterator[tuple[Mbarrier, Lanes]]]:
    """Decodes an address operand. Gives each mbarrier that the active threads name, with those threads."""
    it.ignore("b64", *SCOPES)
    space = it.space()
    address = it.shared_address(index, space)

    def each(crew: Crew) -> Iterator[tuple[Mbarrier, Lanes]]:
        for value, bits in crew.active.by_value(address(crew)):
            lanes = crew.lanes(bits)
            yield barrier_at(crew, offset_of(crew, value, space != "shared", lanes.first), lanes), lanes

    return each


@instruction("mbarrier.init")
def initialise(it: Instruction) -> Step:
    it.ignore("b64")
    address, count = it.shared_address(0, it.space()), it.source(1, "u32")

    def step(crew: Crew) -> None:
        active, cluster = crew.active, crew.cluster
        for lane, place, arrivals in zip(
            active.index.tolist(), active.take(address(crew)).tolist(), active.take(count(crew)).tolist(), strict=True
        ):
            offset, warp = offset_of(crew, place, False, lane), crew.first_warp + lane // WARP
            stamp = int(crew.clocks.table[warp, warp]) + crew.origin(lane)
            cluster.mbarriers[offset] = crew.grid.parts.mbarrier(crew.block, offset, arrivals, warp, stamp)
            cluster.shared[offset : offset + 8] = np.frombuffer(CONTENT, np.uint8)

    return step


@instruction("mbarrier.inval")
def invalidate(it: Instruction) -> Step:
    barriers = barriers_named(it, 0)

    def step(crew: Crew) -> None:
        for barrier, _ in barriers(crew):
            del crew.cluster.mbarriers[barrier.offset]

    return step


def _release(crew: Crew, lane: int, barrier: Mbarrier, relaxed: bool) -> Clock:
    """What an arrival means for the lane's warp, and the clock that it brings."""
    clocks, warp, source = crew.clocks, crew.first_warp + lane // WARP, crew.origin(lane)
    if barrier.block is not crew.block:
        barrier.block.visit({warp: int(clocks.table[warp, warp]) + source, barrier.agent: barrier.time + source})
    if barrier.other_end is not None:
        other = crew.cluster.mbarriers.get(crew.block.rank * crew.grid.shared_stride + barrier.other_end)
        if other:
            other.note_hand_over(warp, source)
    if relaxed:
        clocks.tick([warp])
    return clocks.release([warp], relaxed)


@instruction("mbarrier.arrive")
def arrive(it: Instruction) -> Step:
    expects_bytes, relaxed = it.flag("expect_tx"), it.option("release", "relaxed") == "relaxed"
    write_phase = it.target(0, "b64") if it.operands[0] else None
    barriers = barriers_named(it, 1)
    amount = it.source(2, "u32") if expects_bytes or len(it.operands) > 2 else lambda crew: np.ones(1, np.uint32)

    def step(crew: Crew) -> None:
        phases = np.zeros(crew.width, np.uint64)
        for barrier, lanes in barriers(crew):
            warp = clock = None
            for lane, value in zip(lanes.index.tolist(), lanes.take(amount(crew)).tolist(), strict=True):
                if warp != lane // WARP:
                    warp, clock = lane // WARP, _release(crew, lane, barrier, relaxed)
                phases[lane] = barrier.phase
                if expects_bytes:
                    barrier.expect(value)
                barrier.arrive(1 if expects_bytes else value, clock, crew.origin(lane))
        if write_phase:
            write_phase(crew, phases)

    return step


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(it: Instruction) -> Step:
    it.ignore("relaxed")
    barriers, amount = barriers_named(it, 0), it.source(1, "u32")
    count = Mbarrier.expect if it.name == "mbarrier.expect_tx" else Mbarrier.deliver

    def step(crew: Crew) -> None:
        for barrier, lanes in barriers(crew):
            count(barrier, int(lanes.take(amount(crew)).sum()))

    return step


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(it: Instruction) -> Step:
    """try_wait suspends threads until the phase ends or nothing else can run, and then answers false, as it may."""
    phase = it.source(2, "u32" if it.flag("parity") else "b64")
    relaxed, suspends = it.option("acquire", "relaxed") == "relaxed", it.name == "mbarrier.try_wait"
    write, barriers = it.target(0, "pred"), barriers_named(it, 1)

    def step(crew: Crew) -> None:
        ended, seen = 0, []
        for barrier, lanes in barriers(crew):
            for parity, bits in lanes.by_value(phase(crew) & 1):
                seen.append((barrier.offset, barrier.phase))
                if parity != barrier.phase % 2:
                    ended |= bits
                    crew.clocks.acquire(crew.warps(bits), barrier.completed, relaxed)
                    barrier.let_through(crew.warps(bits))
                elif suspends:
                    crew.park(bits, barrier.end_of_phase(crew.warps(bits)))
        write(crew, np.array([bool(ended)]) if ended in (0, crew.active.bits) else crew.lanes(ended).mask)
        if not suspends and not ended:
            crew.polled(repr(seen).encode(), barrier.end_of_phase(crew.warps(bits)).describe)

    return step
