"""The weight's gradient without tiles. A thread keeps the weights of one step, and sums them over its segments."""

from __future__ import annotations

from dataclasses import dataclass

from numba import cuda

from nbkern.kernels.gemm.conv.images import Images, Step
from nbkern.kernels.gemm.conv.plan import RANK, THREADS, Stencil
from nbkern.tile import convert, int32, select
from nbkern.tile.experimental import (
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    sum_dtype,
    unravel,
)

Sums = tuple[Scalar, ...]


@dataclass(frozen=True)
class Share:
    """A kernel parameter. A team of `lanes` threads takes `each` segments a thread, and their turns are neighbours."""

    lengths: tuple[Divisor, ...] = (Divisor(),) * RANK
    count: Scalar = Parameter(int32)
    each: Scalar = Parameter(int32)
    lanes: Scalar = Parameter(int32)


def build(stencil: Stencil) -> Kernel:
    block, dtype = PlannedBlock(stencil.block), sum_dtype(stencil.dtype)
    pixels, inputs, written = stencil.pixels, stencil.inputs, stencil.written

    def zeros() -> Sums:
        return (convert(0, dtype),) * (stencil.width * inputs * written)

    def added(
        sums: Sums, images: Images, grad: StridedArray, share: Share, index: Scalar, channel: Scalar, step: Step
    ) -> Sums:
        across, along, depth, image = unravel(index, share.lengths)
        segment = Place((across, depth, image), along * pixels, channel)
        matrix, totals = grad[segment.batch].moved(segment.row, channel), list(sums)
        upstream = [matrix.load_run(pixel, 0, written) for pixel in range(pixels)]
        for it in images.products(segment, step):
            at = (it.tap * inputs + it.input) * written + it.output
            # Beyond the result's edge the image may still have pixels, and they may be NaN.
            totals[at] = select(
                it.pixel < matrix.rows, totals[at] + it.value * upstream[it.pixel][it.output], totals[at]
            )
        return tuple(totals)

    def store(sums: Sums, parts: StridedArray, part: Scalar, channel: Scalar, step: Step) -> None:
        for line in range(stencil.width * inputs):
            tap, row = divmod(line, inputs)
            parts[(*step.tap(tap), part)].store_run(step.channel + row, channel, sums[line * written :][:written])

    def sum_gradient(
        images: Images, grad: StridedArray, parts: StridedArray, share: Share, order: tuple[Divisor, ...], count: int
    ) -> None:
        block.enter()
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index < count:
            near, lane, turn, far, team = unravel(index, order)
            channel, step, sums = (far * order[0].value + near) * written, images.step(turn), zeros()
            first, taken = team * share.each * share.lanes, share.each * share.lanes
            for segment in range(first + lane, min(first + taken, share.count), share.lanes):
                sums = added(sums, images, grad, share, segment, channel, step)
            store(sums, parts, team * share.lanes + lane, channel, step)

    arrays = {
        "images": Images.describe(stencil),
        "grad": StridedArray.describe(StridedAccess(stencil.dtype)),
        "parts": StridedArray.describe(StridedAccess(dtype, batch_axes=RANK + 1)),
    }
    return Kernel(
        sum_gradient, block.plan, arrays | {"share": Share(), "order": (Divisor(),) * 4, "count": Parameter(int32)}
    )
