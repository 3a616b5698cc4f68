"""Deformable attention on Hopper, from windows in shared memory.

For each tile of queries and each level, a producer warp finds where the samples lie and loads that window by TMA. The
consumers blend from it, and gather the samples that fall outside.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from numba import cuda

from nbkern.compiler import Kernel, Scalar, device_function, select
from nbkern.kernels.deformable.levels import Level, Levels, Pyramid
from nbkern.kernels.deformable.parameters import parameters
from nbkern.kernels.deformable.pixels import Pixels
from nbkern.kernels.deformable.samples import Point, Points, Sample, TeamPoints
from nbkern.kernels.deformable.teams import Team, Teams
from nbkern.kernels.deformable.windows import Window, Windows
from nbkern.plan.block import WARP
from nbkern.plan.deformable import ROUND, Windowed
from nbkern.tile.block import Block
from nbkern.tile.pipeline import FullStage
from nbkern.tile.strided import StridedArray
from nbkern.tile.threads import any_lane, elect_one, lane_index, thread_index


@dataclass(frozen=True)
class _Query:
    """What a thread keeps for each team that it is part of."""

    team: Team
    points: TeamPoints
    upcoming: Point
    sums: tuple[Scalar, ...]


def build(plan: Windowed) -> Kernel:
    block = Block(plan.block)
    producer, ring = block.role("producer"), block.pipeline("windows")

    def start(teams: Teams, tile: Scalar, levels: Levels, points: Points) -> tuple[_Query, ...]:
        numbers = [thread_index() // plan.lanes + turn * plan.teams // plan.turns for turn in range(plan.turns)]
        mine = [teams.team(tile, number, levels) for number in numbers]
        return tuple(_Query(team, points.of(team), points.of(team).first_round(), team.zeros()) for team in mine)

    def add_round(
        queries: tuple[_Query, ...], value: StridedArray, stage: FullStage, level: Level, first: Scalar
    ) -> tuple[_Query, ...]:
        window, pixels, done = Window.read(stage.window), Pixels.of(value, queries[0].team), []
        for query in queries:
            sample, upcoming = query.upcoming.on(level), query.points.round_after(level, first)
            sums = window.add_round(query.sums, plan, stage.pixels, sample)
            missed = replace(
                sample,
                corners=select(window.holds(sample), 0, sample.corners),
                weight=select(window.holds(sample), 0.0, sample.weight),
            )
            done.append(replace(query, upcoming=upcoming, sums=_with_missed(sums, pixels, level, missed)))
        return tuple(done)

    def finish(queries: tuple[_Query, ...], out: StridedArray) -> None:
        for query in queries:
            query.team.store(out, query.sums)

    def deformable_tma(
        value: StridedArray, windows: Windows, points: Points, out: StridedArray, pyramid: Pyramid, teams: Teams
    ) -> None:
        block.enter()
        levels = pyramid.read()
        if producer.is_mine:
            for tile in range(cuda.blockIdx.x, teams.tiles, cuda.gridDim.x):
                team = teams.team(
                    tile, lane_index() * (plan.teams // WARP) + lane_index() * 3 % (plan.teams // WARP), levels
                )
                for level in levels:
                    probe = points.of(team).fetch(level.index, lane_index() % points.count).on(level)
                    window = windows.around(probe, level)
                    empty = ring.acquire()
                    if elect_one():
                        empty.window.store(window.values)
                        if window.is_wanted:
                            corner = team.first_channel, team.head, window.left, window.top, team.batch
                            empty.pixels.load(windows.source(level), corner)
                        empty.commit()
        else:
            for tile in range(cuda.blockIdx.x, teams.tiles, cuda.gridDim.x):
                queries = start(teams, tile, levels, points)
                for level in levels:
                    stage = ring.wait()
                    for first in range(0, points.count, ROUND):
                        queries = add_round(queries, value, stage, level, first)
                    stage.release()
                finish(queries, out)

    return Kernel(deformable_tma, block.plan, parameters(plan, "value", "out") | {"windows": Windows()})


@device_function
def _with_missed(sums: tuple[float, ...], pixels: Pixels, level: Level, sample: Sample) -> tuple[float, ...]:
    return pixels.add_round(sums, level, sample) if any_lane(sample.corners != 0) else sums
