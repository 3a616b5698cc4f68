"""Deformable attention on Hopper, from windows in shared memory.

For each tile of queries and each level, a producer warp finds where the samples lie and loads that window by TMA. The
consumers blend from it, and gather the samples that fall outside.
"""

from numba import cuda

from nbkern.kernels.deformable.levels import Levels, Pyramid
from nbkern.kernels.deformable.parameters import parameters
from nbkern.kernels.deformable.pixels import Pixels
from nbkern.kernels.deformable.plan import ROUND, Windowed
from nbkern.kernels.deformable.samples import Points
from nbkern.kernels.deformable.squares import team_in_square
from nbkern.kernels.deformable.teams import Team, Teams
from nbkern.kernels.deformable.windows import Window, Windows
from nbkern.tile import lane_index, minimum
from nbkern.tile.experimental import WARP, Kernel, PlannedBlock, Scalar, StridedArray, any_lane, elect_one


def build(plan: Windowed) -> Kernel:
    block = PlannedBlock(plan.block)
    producer, ring = block.role("producer"), block.pipeline("windows")

    def probing_team(teams: Teams, tile: Scalar, levels: Levels) -> Team:
        """The lanes spread over the queries that the tile has, and with an odd step over its rows too."""
        present = minimum(teams.queries - teams.team(tile, 0).query, plan.teams)
        return team_in_square(teams, tile, lane_index() * (plan.teams // WARP | 1) % present, levels)

    def deformable_tma(
        value: StridedArray, windows: Windows, points: Points, out: StridedArray, pyramid: Pyramid, teams: Teams
    ) -> None:
        block.enter()
        levels = pyramid.read()
        if producer.is_mine:
            for tile in range(cuda.blockIdx.x, teams.tiles, cuda.gridDim.x):
                team = probing_team(teams, tile, levels)
                for level in levels:
                    probe = points.of(team).probe(points.span(level), lane_index())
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
                team = team_in_square(teams, tile, cuda.threadIdx.x // plan.lanes, levels)
                pixels, mine = Pixels.of(value, team), points.of(team)
                sums, upcoming = team.zeros(), mine.first_round()
                for level in levels:
                    span = points.span(level)
                    stage = ring.wait()
                    window = Window.read(stage.window)
                    for first in range(span.start, span.stop, ROUND):
                        sample, upcoming = upcoming.in_round(span, first), mine.round_after(span, first)
                        missed = sample.unless(window.holds(sample))
                        if any_lane(window.holds(sample)):
                            sums = window.add_round(sums, plan, stage.pixels, sample)
                        if any_lane(missed.corners != 0):
                            sums = pixels.add_round(sums, level, missed)
                    stage.release()
                team.store(out, sums)

    return Kernel(deformable_tma, block.plan, parameters(plan, "value", "out") | {"windows": Windows()})
