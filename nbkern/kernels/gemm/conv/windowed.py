"""A convolution with small groups, by mma.sync on a window of the images, which so leave L2 only about once.

Groups of under 16 channels share a product, with zero weights between them. Those would carry a NaN into the other
groups, so sums that are not finite are made again, a group at a time.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass

from numba import cuda

from nbkern.kernels.gemm.conv.plan import Windowed
from nbkern.kernels.gemm.conv.window import Band, Window
from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.reductions import probe
from nbkern.kernels.subtile import Subtile
from nbkern.tile import convert, float32, int32, lane_index, select, sync_block, uint32, warp_index
from nbkern.tile.experimental import (
    BATCH_AXES,
    CHUNK,
    QUAD,
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    any_lane,
    bind,
    elements,
    exchange,
)

_mma = bind("mma")

SIDE, VEC = Windowed.SIDE, Windowed.VEC
_HALF = SIDE // 2
Registers = tuple[Scalar, ...]


@dataclass(frozen=True)
class Filters:
    """A kernel parameter. Its matrices are (taps along, channels), for each tap across, filter and group."""

    array: StridedArray
    width: Divisor = Divisor()  # of a group
    count: Scalar = Parameter(int32)


def _transposed(words: Registers) -> Registers:
    """Among the four lanes of a quad."""
    own = list(words)
    for bit, lows in ((1, (0, 2)), (2, (0, 1))):
        is_upper = lane_index() & bit != 0
        for low in lows:
            other = exchange(select(is_upper, own[low], own[low + bit]), bit)
            own[low], own[low + bit] = select(is_upper, other, own[low]), select(is_upper, own[low + bit], other)
    return tuple(own)


def build(plan: Windowed) -> Kernel:
    block = PlannedBlock(plan.block)
    shared = block.scratch("window")
    rolled, taps = plan.rolled, math.prod(plan.taps) // plan.rolled
    steps = list(itertools.product(range(taps), range(0, plan.depth, SIDE)))

    def weights_of(filters: Filters, first: Scalar) -> Registers:
        """Four words for each step. The columns are so ordered that a thread's sums are of adjacent filters."""
        column, array = lane_index() // QUAD, filters.array
        loaded: dict[int, Registers] = {}  # for all terms of the present tap

        def word(atom: int, tap: int, term: int) -> Scalar:
            across, along = divmod(tap, plan.taps[1])
            own = first + column // 2 * VEC + atom * 2 + column % 2
            group, member = filters.width.divide(own)
            channel = first // plan.depth * plan.depth + term + lane_index() % QUAD * 2 - (own - member)

            def load(at: Scalar, size: int) -> Registers:
                is_own = (at >= 0) & (at < array.columns) & (own < filters.count)
                start = array.near_address(array.pointer, (0, member, group), 0, at)
                return elements.load_words(array.near_address(start, (across,), along, 0), size, is_own)

            if plan.weights == "pairs":
                return load(channel, 4)[0]
            if plan.weights == "elements":
                return load(channel, 2)[0] | load(channel + 1, 2)[0] << 16
            if plan.weights == "chunks":
                if not term:
                    loaded[atom] = _transposed(load(lane_index() % QUAD * _HALF, CHUNK))
                return loaded[atom][term // _HALF]
            if not term:
                loaded[atom] = load(convert(0, int32), 2)
            return loaded[atom][0] * convert(select(channel == 0, 1, select(channel == -1, 1 << 16, 0)), uint32)

        places = itertools.product(range(rolled), steps, (0, 1), (0, _HALF))
        return tuple(word(atom, row * taps + tap, at + half) for row, (tap, at), atom, half in places)

    def zeros() -> Registers:
        return (convert(0, float32),) * 2 * VEC

    def added(sums: Registers, squares: list[Registers], weights: Registers, row: int) -> Registers:
        """With the products of one row of taps."""
        atoms = [sums[:VEC], sums[VEC:]]
        for index, a in enumerate(squares, row * len(steps)):
            for atom in (0, 1):
                b = weights[4 * index + 2 * atom :][:2]
                atoms[atom] = _mma.multiply(atoms[atom], a, b, depth=SIDE, type=plan.dtype)
        return (*atoms[0], *atoms[1])

    def start(band: Band, weights: Registers) -> tuple[Registers, ...]:
        begun = (zeros(),) * rolled
        for line in range(rolled - 1):
            begun = rolled_on(begun, band, weights, line, line + 1)
        return begun

    def rolled_on(
        begun: tuple[Registers, ...], band: Band, weights: Registers, line: Scalar, count: int = rolled
    ) -> tuple[Registers, ...]:
        """A line of the window is loaded once, for all the lines of the result that read it. The last is then whole."""
        squares, before = [band.square(line, *step) for step in steps], (zeros(), *begun)
        return (*(added(before[row], squares, weights, row) for row in range(count)), *begun[count:])

    def may_have_leaked(sums: Registers, filters: Filters) -> Scalar:
        return any_lane(~(abs(probe(sums)) < math.inf) & (filters.width.value < SIDE))

    def with_group_alone(
        sums: Registers, band: Band, weights: Registers, line: Scalar, first: Scalar, count: Scalar
    ) -> Registers:
        def is_own(channel: Scalar) -> Scalar:
            return (channel >= first) & (channel < first + count)

        lane, alone = lane_index() % QUAD, zeros()
        pairs = (lane * 2 + at for at in (0, 0, _HALF, _HALF))
        masks = [select(is_own(it), 0xFFFF, 0) | select(is_own(it + 1), ~0xFFFF, 0) for it in pairs]
        for row in range(rolled):
            squares = [tuple(map(operator.and_, band.square(line + row, *step), masks)) for step in steps]
            alone = added(alone, squares, weights, row)
        return tuple(select(is_own(lane * VEC + at // VEC * 2 + at % 2), it, sums[at]) for at, it in enumerate(alone))

    def write(results: Results, sums: Registers, band: Band, line: Scalar, first: Scalar) -> None:
        for at, row in zip((0, 2), band.rows(line), strict=True):
            place = Place((0,) * BATCH_AXES, row, first + lane_index() % QUAD * VEC)
            results.write(Subtile.vector(0, 0, sums[at:][:2] + sums[VEC + at :][:2]), place)

    def convolve_windows(window: Window, filters: Filters, results: Results, slabs: Divisor, teams: int) -> None:
        block.enter()
        team, slab = slabs.divide(cuda.blockIdx.x)
        channel, own = slab * plan.slab, (warp_index() + team) * SIDE % plan.slab  # so a short slab idles any scheduler
        window.start_loading(shared[0], window.corner(team), channel)
        weights, width, stage = weights_of(filters, channel + own), filters.width.value, 0
        for tile in range(team, window.tiles.count, teams):
            window.wait()
            if plan.stages > 1 and tile + teams < window.tiles.count:
                window.start_loading(shared[1 - stage], window.corner(tile + teams), channel)
            corner = window.corner(tile)
            if channel + own < filters.count:
                for run in range(0, window.runs.value * window.tile[2], 2):
                    band = window.band(shared[stage], corner, run, own // plan.depth * plan.depth)
                    begun = start(band, weights)
                    for line in range(min(window.tile[1], window.axes[1].pixels.value - corner[1])):
                        begun = rolled_on(begun, band, weights, line + rolled - 1)
                        sums = begun[-1]
                        if plan.depth == SIDE and may_have_leaked(sums, filters):
                            for first in range(0, SIDE, width):
                                sums = with_group_alone(sums, band, weights, line, first, width)
                        write(results, sums, band, line, channel + own)
            stage = plan.stages - 1 - stage
            if plan.stages == 1 and tile + teams < window.tiles.count:
                sync_block()
                window.start_loading(shared[0], window.corner(tile + teams), channel)

    stored = plan.epilogue.stored_dtypes if plan.epilogue else (plan.result_dtype,)
    array = StridedArray.describe(StridedAccess(plan.dtype))
    results = direct_results(stored, True, plan.epilogue, plan.TILING, float32)
    parameters = {
        "window": Window(plan, array, (Parameter(int32),) * taps),
        "filters": Filters(array),
        "results": results,
    }
    return Kernel(convolve_windows, block.plan, parameters | {"slabs": Divisor(), "teams": Parameter(int32)})
