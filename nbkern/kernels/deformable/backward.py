"""The gradients of deformable attention.

Each corner's dot product with the result's gradient gives those of the location and the weight. The values' gradient
is added atomically, to zeros.
"""

from numba import cuda

from nbkern.kernels.deformable.levels import Level, Pyramid
from nbkern.kernels.deformable.parameters import parameters
from nbkern.kernels.deformable.pixels import Pixels, footprints
from nbkern.kernels.deformable.plan import ROUND, Backward
from nbkern.kernels.deformable.samples import CORNERS, Channels, Points, Sample, TeamPoints, in_map
from nbkern.kernels.deformable.spans import Span
from nbkern.kernels.deformable.teams import Team, Teams
from nbkern.kernels.deformable.value_gradient import ValueGradient
from nbkern.tile import convert, int32, select, thread_index
from nbkern.tile.experimental import (
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    bind,
    exchange,
    sum_over_lanes,
)

_math = bind("math")

Dots = tuple[tuple[Scalar, ...], ...]  # for each point of a round and each corner, over this thread's channels


def build(plan: Backward) -> Kernel:
    block = PlannedBlock(plan.block)
    held = block.scratch("held")

    def no_dots() -> Dots:
        return ((convert(0, plan.sum_dtype),) * len(CORNERS),) * ROUND

    def visit(
        dots: Dots, arrays: tuple[StridedArray, ...], gradient: ValueGradient, team: Team, level: Level, sample: Sample
    ) -> Dots:
        """One part of the channels, for a round."""
        upstream, pixels, mix = team.load(arrays[0]), Pixels.of(arrays[1], team), sample.mix()
        places, has_channels = list(footprints(sample, level)), team.channel < arrays[1].columns
        dots = tuple(
            tuple(
                _plus_products(dot, values, upstream, has_channels)
                for dot, values in zip(so_far, pixels.read(place), strict=True)
            )
            for so_far, place in zip(dots, places, strict=True)
        )
        gradient.add(
            team, level, [(place, mix.of_point(point).weights) for point, place in enumerate(places)], upstream
        )
        return dots

    def store_round(target: TeamPoints, span: Span, first: Scalar, sample: Sample, dots: Dots) -> None:
        upper_left, upper_right, lower_left, lower_right = (
            select(counts, sum_over_lanes(dot, plan.lanes // ROUND, apart=ROUND), 0.0)
            for dot, counts in zip(_of_own_point(dots), in_map(sample.corners), strict=True)
        )
        upper, lower = _between(upper_left, upper_right, sample.right), _between(lower_left, lower_right, sample.right)
        along_x = _between(upper_right - upper_left, lower_right - lower_left, sample.lower)
        gradients = (
            along_x * sample.weight * span.level.width,
            (lower - upper) * sample.weight * span.level.height,
            _between(upper, lower, sample.lower),
        )
        x, y, weight = (select(sample.corners != 0, gradient, 0.0) for gradient in gradients)
        lane = thread_index() % plan.lanes
        target.store(span, first + lane, (x, y), weight, lane < ROUND)

    def deformable_backward(
        grad_out: StridedArray,
        value: StridedArray,
        points: Points,
        grad_value: StridedArray,
        grad_points: Points,
        first_held: int,
        pyramid: Pyramid,
        teams: Teams,
    ) -> None:
        block.enter()
        levels = pyramid.read()
        gradient = ValueGradient(plan, teams.team(cuda.blockIdx.x, 0).matrix_of(grad_value), held[0], first_held)
        gradient.start()
        for number in range(0, teams.per_tile, plan.teams):
            team = teams.team(cuda.blockIdx.x, number + cuda.threadIdx.x // plan.lanes)
            mine, target = points.of(team), grad_points.of(team)
            upcoming = mine.first_round()
            for level in levels:
                span = points.span(level)
                for first in range(span.start, span.stop, ROUND):
                    sample, upcoming, dots = upcoming.in_round(span, first), mine.round_after(span, first), no_dots()
                    for channel in range(0, value.columns, plan.channels):
                        dots = visit(dots, (grad_out, value), gradient, team.at_channel(channel), level, sample)
                    store_round(target, span, first, sample, dots)
        gradient.finish()

    gradients = {
        "grad_value": StridedArray.describe(StridedAccess(plan.sum_dtype)),
        "grad_points": Points.describe(plan),
        "first_held": Parameter(int32),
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


def _plus_products(total: Scalar, first: Channels, second: Channels, counted: Scalar) -> Scalar:
    """What is not counted may hold anything."""
    for x, y in zip(first, second, strict=True):
        total = _math.add_product(total, x, y, counted, type=total.dtype)
    return total


def _between(first: Scalar, second: Scalar, share: Scalar) -> Scalar:
    return first * (1 - share) + second * share
