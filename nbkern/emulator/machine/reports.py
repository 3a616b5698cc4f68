"""The words of a report: threads by role, instructions by source line, shared memory by pipeline and stage."""

from __future__ import annotations

import itertools
import linecache
import textwrap
from typing import TYPE_CHECKING

from nbkern import sources
from nbkern.emulator.faults import Fault
from nbkern.emulator.machine.clocks import origin
from nbkern.emulator.machine.lanes import WARP
from nbkern.plan.names import RegionName

if TYPE_CHECKING:
    from nbkern.emulator.machine.block import Block
    from nbkern.emulator.machine.cluster import Cluster
    from nbkern.emulator.machine.mbarrier import Mbarrier
    from nbkern.emulator.program import Program

BLOCKS_SHOWN = 4


def who(block: Block, threads: int) -> str:
    """Such as `consumer (block 1, threads 128-255)`."""
    by_role: dict[str | None, list[int]] = {}
    for thread in range(threads.bit_length()):
        if threads >> thread & 1:
            by_role.setdefault(block.cluster.grid.names.role_of(thread), []).append(thread)
    parts = []
    for role, members in by_role.items():
        place = f"block {block.index}, thread{'s' * (len(members) > 1)} {_ranges(members)}"
        parts.append(f"{role} ({place})" if role else place)
    return " and ".join(parts)


def who_in_cluster(cluster: Cluster, threads: list[int]) -> str:
    per_block = cluster.grid.warps_per_block * WARP
    bits = sum(1 << thread for thread in set(threads))
    shares = [(block, bits >> block.rank * per_block & 2**per_block - 1) for block in cluster.blocks]
    return "; ".join(who(block, share) for block, share in shares if share)


def party(block: Block, threads: int, pc: int) -> str:
    return f"{who(block, threads)}\n{_where(block.cluster.grid.program, pc)}"


def stamped(cluster: Cluster, stamp: int) -> str:
    pc, thread = origin(stamp)
    return f"{who_in_cluster(cluster, [thread])}\n{_where(cluster.grid.program, pc)}"


def dynamic_offset(cluster: Cluster, offset: int) -> int:
    """From an offset in the cluster's shared memory to one in its block's dynamic part, as in `Names`."""
    return offset % cluster.grid.shared_stride - cluster.grid.program.dynamic_shared_start


def region_at(cluster: Cluster, offset: int) -> RegionName | None:
    return cluster.grid.names.region_at(dynamic_offset(cluster, offset))


def shared_place(cluster: Cluster, offset: int) -> str:
    block, dynamic = cluster.blocks[offset // cluster.grid.shared_stride], dynamic_offset(cluster, offset)
    if region := region_at(cluster, offset):
        stage = f' in pipeline "{region.pipeline}", stage {region.stage},' if region.pipeline else ""
        return f'byte {dynamic - region.offset} of "{region.name}"{stage} in block {block.index}'
    if dynamic < 0:
        return f"address {offset % cluster.grid.shared_stride} of block {block.index}'s static shared memory"
    return f"byte {dynamic} of block {block.index}'s dynamic shared memory"


def mbarrier_name(cluster: Cluster, offset: int) -> str:
    if named := cluster.grid.names.mbarrier_at(dynamic_offset(cluster, offset)):
        block = cluster.blocks[offset // cluster.grid.shared_stride]
        return f'the {named.end} barrier of pipeline "{named.pipeline}", stage {named.stage}, in block {block.index}'
    return f"the mbarrier at {shared_place(cluster, offset)}"


def memory(cluster: Cluster, offset: int) -> list[str]:
    """A place in shared memory, and the state of its stage's barriers."""
    states = [f"  its {end} barrier: {barrier.state()}" for end, barrier in stage_barriers(cluster, offset).items()]
    return [f"memory: {shared_place(cluster, offset)}", *states]


def stage_barriers(cluster: Cluster, offset: int) -> dict[str, Mbarrier]:
    """The full and empty barriers of the stage that holds a place, if one does."""
    region, start = region_at(cluster, offset), offset - dynamic_offset(cluster, offset)
    return {
        named.end: cluster.mbarriers[start + named.offset]
        for named in cluster.grid.names.mbarriers
        if region and (named.pipeline, named.stage) == (region.pipeline, region.stage)
        if start + named.offset in cluster.mbarriers
    }


def other_end(cluster: Cluster, offset: int) -> int | None:
    """For one of a stage's two barriers, where the other lies within any block."""
    names = cluster.grid.names
    this = names.mbarrier_at(dynamic_offset(cluster, offset))
    for other in names.mbarriers:
        if this and other.end != this.end and (other.pipeline, other.stage) == (this.pipeline, this.stage):
            return cluster.grid.program.dynamic_shared_start + other.offset
    return None


def deadlock(resident: list[Cluster], not_started: int) -> Fault:
    clusters = sorted(resident, key=lambda cluster: cluster.index)
    blocks = [block for cluster in clusters for block in cluster.blocks]
    details = [line for block in blocks[:BLOCKS_SHOWN] for line in _stuck(block)]
    if others := sum(bool(block.live) for block in blocks[BLOCKS_SHOWN:]):
        details.append(f"Other blocks that are waiting too: {others}.")
    if not_started:
        details.append(f"Blocks that have not started, as the card holds only {len(blocks)} at a time: {not_started}.")
    return Fault("deadlock", "Deadlock: every thread is waiting, and nothing that they wait for can happen.", *details)


def _stuck(block: Block) -> list[str]:
    groups: dict[tuple[int, str], int] = {}
    for crew in block.crews:
        for parked in crew.parked:
            key = (parked.pc, parked.wait.describe())
            groups[key] = groups.get(key, 0) | parked.bits << crew.first_thread
    lines = []
    for (pc, reason), threads in sorted(groups.items(), key=lambda item: item[1] & -item[1]):
        first, *rest = reason.splitlines()
        lines += [f"{who(block, threads)}: waiting {first}", *(f"  {line}" for line in rest)]
        lines.append(_where(block.cluster.grid.program, pc))
    if exited := 2**block.cluster.grid.threads - 1 & ~block.live:
        lines.append(f"{who(block, exited)}: exited")
    return lines


def _where(program: Program, pc: int) -> str:
    statement, lines = program.statements[pc], []
    for word, (number, line) in zip(
        ("at", "in"), dict.fromkeys(statement.positions[:1] + statement.positions[-1:]), strict=False
    ):
        file = program.files.get(number, "?")
        source = linecache.getline(str(sources.PACKAGE.parent / file), line).strip()
        lines.append(f"  {word} {file}:{line}" + (f": {source}" if source else ""))
    if statement.line:
        lines.append(f"  PTX line {statement.line}: {textwrap.shorten(statement.text, 110, placeholder=' ...')}")
    return "\n".join(lines)


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda it: it[1] - it[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:6]) + ", ..." * (len(texts) > 6)
