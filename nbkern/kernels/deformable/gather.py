"""Deformable attention for any GPU: each thread loads its channels of each corner straight from global memory."""

from numba import cuda

from nbkern.kernels.deformable.levels import Pyramid
from nbkern.kernels.deformable.parameters import parameters
from nbkern.kernels.deformable.pixels import Pixels
from nbkern.kernels.deformable.plan import Gather
from nbkern.kernels.deformable.samples import Points
from nbkern.kernels.deformable.teams import Teams
from nbkern.tile.experimental import Kernel, PlannedBlock, StridedArray


def build(plan: Gather) -> Kernel:
    block, per_round = PlannedBlock(plan.block), plan.round

    def deformable_gather(
        value: StridedArray, points: Points, out: StridedArray, pyramid: Pyramid, teams: Teams
    ) -> None:
        block.enter()
        levels = pyramid.read()
        team = teams.team(cuda.blockIdx.x, cuda.threadIdx.x // plan.lanes)
        pixels, mine = Pixels.of(value, team), points.of(team)
        sums, upcoming = team.zeros(), mine.first_round()
        for level in levels:
            span = points.span(level)
            for first in range(span.start, span.stop, per_round):
                sample, upcoming = upcoming.in_round(span, first), mine.round_after(span, first)
                sums = pixels.add_round(sums, level, sample)
        team.store(out, sums)

    return Kernel(deformable_gather, block.plan, parameters(plan, "value", "out"))
