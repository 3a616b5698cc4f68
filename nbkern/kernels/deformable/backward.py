"""The gradients of deformable attention.

Each corner's dot product with the result's gradient gives those of the location and the weight. The values' gradient
is added atomically, to zeros.
"""

from numba import cuda

from nbkern.compiler import Kernel, Scalar, convert, select
from nbkern.kernels.deformable.levels import Level, Pyramid
from nbkern.kernels.deformable.parameters import parameters
from nbkern.kernels.deformable.pixels import Footprint, Pixels
from nbkern.kernels.deformable.samples import CORNERS, Points, Sample, TeamPoints
from nbkern.kernels.deformable.teams import Team, Teams
from nbkern.plan.deformable import ROUND, Gather
from nbkern.plan.strided import StridedAccess
from nbkern.tile.block import Block
from nbkern.tile.elements import exchange, sum_over_lanes
from nbkern.tile.strided import StridedArray
from nbkern.tile.threads import thread_index

Dots = tuple[tuple[Scalar, ...], ...]  # for each point of a round and each corner, over this thread's channels


def build(plan: Gather) -> Kernel:
    block = Block(plan.block)

    def no_dots() -> Dots:
        return ((convert(0, plan.sum_dtype),) * len(CORNERS),) * ROUND

    def visit(dots: Dots, arrays: tuple[StridedArray, ...], team: Team, level: Level, sample: Sample) -> Dots:
        """One part of the channels, for a round."""
        grad_out, value, grad_value = arrays
        upstream, pixels, gradients = team.load(grad_out), Pixels.of(value, team), Pixels.of(grad_value, team)
        footprints = [Footprint.of(sample, level, point) for point in range(ROUND)]
        corners, mix = [pixels.read(footprint) for footprint in footprints], sample.mix()
        for point, footprint in enumerate(footprints):
            gradients.add(footprint, mix.of_point(point).weights, upstream)
        return tuple(
            tuple(
                sum((x * y for x, y in zip(values, upstream, strict=True)), dot)
                for dot, values in zip(*pair, strict=True)
            )
            for pair in zip(dots, corners, strict=True)
        )

    def store_round(target: TeamPoints, level: Level, first: Scalar, sample: Sample, dots: Dots) -> None:
        upper_left, upper_right, lower_left, lower_right = (
            sum_over_lanes(dot, plan.lanes // ROUND, apart=ROUND) for dot in _of_own_point(dots)
        )
        upper, lower = _between(upper_left, upper_right, sample.right), _between(lower_left, lower_right, sample.right)
        along_x = _between(upper_right - upper_left, lower_right - lower_left, sample.lower)
        gradients = (
            along_x * sample.weight * level.width,
            (lower - upper) * sample.weight * level.height,
            _between(upper, lower, sample.lower),
        )
        x, y, weight = (select(sample.corners != 0, gradient, 0.0) for gradient in gradients)
        lane = thread_index() % plan.lanes
        target.store(level.index, first + lane, (x, y), weight, lane < ROUND)

    def deformable_backward(
        grad_out: StridedArray,
        value: StridedArray,
        points: Points,
        grad_value: StridedArray,
        grad_points: Points,
        pyramid: Pyramid,
        teams: Teams,
    ) -> None:
        block.enter()
        levels = pyramid.read()
        team = teams.team(cuda.blockIdx.x, cuda.threadIdx.x // plan.lanes, levels)
        mine, target = points.of(team), grad_points.of(team)
        upcoming = mine.first_round()
        for level in levels:
            for first in range(0, points.count, ROUND):
                sample, upcoming, dots = upcoming.on(level), mine.round_after(level, first), no_dots()
                for channel in range(0, value.columns, plan.channels):
                    dots = visit(dots, (grad_out, value, grad_value), team.at_channel(channel), level, sample)
                store_round(target, level, first, sample, dots)

    gradients = {
        "grad_value": StridedArray.describe(StridedAccess(plan.sum_dtype)),
        "grad_points": Points.describe(plan),
    }
    return Kernel(deformable_backward, block.plan, parameters(plan, "grad_out", "value") | gradients)


def _of_own_point(dots: Dots) -> tuple[Scalar, ...]:
    """Sums over the quad. At each step a lane keeps half of the points, and hands over the others."""
    while (half := len(dots) // 2) > 0:
        keeps_upper = thread_index() & half != 0
        dots = tuple(
            tuple(
                select(keeps_upper, high, low) + exchange(select(keeps_upper, low, high), half)
                for low, high in zip(*pair, strict=True)
            )
            for pair in zip(dots[:half], dots[half:], strict=True)
        )
    return dots[0]


def _between(first: Scalar, second: Scalar, share: Scalar) -> Scalar:
    return first * (1 - share) + second * share
