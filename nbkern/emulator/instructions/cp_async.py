"""cp.async: each thread's own asynchronous copy from global to shared memory."""

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions.decoding import Instruction, Reader, Step, instruction
from nbkern.emulator.instructions.loads import CACHE_HINTS
from nbkern.emulator.instructions.mbarrier import barriers_named
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.in_flight import Operation
from nbkern.emulator.machine.lanes import Lanes
from nbkern.emulator.machine.mbarrier import Mbarrier
from nbkern.emulator.machine.spaces import locate, misaligned
from nbkern.emulator.text.operands import Register


def _source_size(it: Instruction, nbytes: int) -> Reader:
    """The optional operand that says how many bytes to read, or whether to read none. The rest are zeros."""
    has_policy = "L2::cache_hint" in it.modifiers and len(it.operands) > 3
    if len(it.operands) - has_policy == 3:
        return lambda crew: np.array([nbytes])
    if isinstance(operand := it.operands[3], Register) and operand.bits == 1:
        skips = it.source(3, "pred")
        return lambda crew: np.where(skips(crew), 0, nbytes)
    return it.source(3, "u32")


@instruction("cp.async.ca", "cp.async.cg")
def copy(it: Instruction) -> Step:
    nbytes = it.constant(2)
    if (it.space(), it.space()) != ("shared", "global") or nbytes not in (
        (16,) if it.name.endswith("cg") else (4, 8, 16)
    ):
        raise ValueError("it copies 16 bytes, or with .ca 4 or 8, from global to shared memory")
    destination, source, source_size = it.address(0, "shared"), it.address(1, "global"), _source_size(it, nbytes)
    it.ignore(*CACHE_HINTS)
    it.may_store_to_shared(nbytes)

    def step(crew: Crew) -> None:
        active, shadow = crew.active, crew.cluster.shadow
        addresses, sizes = active.take(source(crew)), active.take(source_size(crew))
        for at in np.flatnonzero(sizes > nbytes)[:1]:
            raise Fault(
                "operand", f"A cp.async of {nbytes} bytes has a source size of {sizes[at]}.", lane=int(active.index[at])
            )
        for at in np.flatnonzero((addresses % nbytes != 0) & (sizes > 0))[:1]:
            raise misaligned(f"this {nbytes}-byte copy's source", int(addresses[at]), nbytes, int(active.index[at]))
        # Only the bytes that are read need be in bounds, so it is the last of them that is located.
        reading = np.flatnonzero(sizes)
        last_bytes = addresses[reading] + sizes[reading] - 1
        sources = locate(crew, "global", last_bytes, active.index[reading], 1, writes=False) if reading.size else []
        (target,) = locate(crew, "shared", active.take(destination(crew)), active.index, nbytes, writes=True)
        access, time = shadow.access(crew, target.offsets, nbytes, active.index), crew.copies.next_time()
        shadow.write(access, stamps=time + access.origins)
        crew.grid.bytes_moved += (nbytes - 1) * reading.size

        def land() -> None:
            rows = np.zeros((active.count, nbytes), np.uint8)
            for part in sources:
                rows[reading[part.chosen]] = part.data.reshape(-1, nbytes).take(part.offsets // nbytes, axis=0)
            target.data.reshape(-1, nbytes)[target.offsets // nbytes] = rows * (np.arange(nbytes) < sizes[:, None])

        crew.copies.add(Operation(land), active.index, time)

    return step


@instruction("cp.async.commit_group")
def commit(it: Instruction) -> Step:
    return lambda crew: crew.copies.commit()


@instruction("cp.async.wait_group")
def wait(it: Instruction) -> Step:
    allowed = it.constant(0)
    return lambda crew: crew.copies.wait(allowed)


@instruction("cp.async.wait_all")
def wait_for_all(it: Instruction) -> Step:
    def step(crew: Crew) -> None:
        crew.copies.commit()
        crew.copies.wait(0)

    return step


@instruction("cp.async.mbarrier.arrive")
def arrive_when_copied(it: Instruction) -> Step:
    counts, barriers = it.flag("noinc"), barriers_named(it, 0)

    def start(crew: Crew, barrier: Mbarrier, lanes: Lanes) -> None:
        operations, clock = crew.copies.so_far(crew.warps(lanes.bits))
        if not counts:
            barrier.missing += lanes.count
        origins = [crew.origin(lane) for lane in lanes.index.tolist()]

        def arrive() -> None:
            for operation in operations:
                operation.finish()
            for origin in origins:
                barrier.arrive(1, clock, origin)

        crew.cluster.start(Operation(arrive))

    def step(crew: Crew) -> None:
        for barrier, lanes in barriers(crew):
            start(crew, barrier, lanes)

    return step
