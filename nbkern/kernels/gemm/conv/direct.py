"""A convolution without tiles. A thread sums a few channels of a segment of pixels, and L1 serves its neighbours."""

from dataclasses import replace

from numba import cuda

from nbkern.kernels.gemm.conv.images import Images, Step
from nbkern.kernels.gemm.conv.plan import THREADS, Direct
from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.subtile import Subtile
from nbkern.tile import convert, int32
from nbkern.tile.experimental import (
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    elements,
    sum_dtype,
    unravel,
)


def build(plan: Direct) -> Kernel:
    stencil, block = plan.stencil, PlannedBlock(plan.stencil.block)
    dtype, pixels, written = sum_dtype(stencil.dtype), stencil.pixels, stencil.written

    def segment_of(index: Scalar, order: tuple[Divisor, ...]) -> Place:
        near, across, along, far, depth, image = unravel(index, order)
        return Place((across, depth, image), along * pixels, (far * order[0].value + near) * written)

    def zeros() -> Subtile:
        return Subtile(0, 0, tuple((pixel, 0) for pixel in range(pixels)), (convert(0, dtype),) * (pixels * written))

    def added(sums: Subtile, images: Images, filters: StridedArray, segment: Place, step: Step) -> Subtile:
        first = filters.near_address(filters.pointer, step.taps, step.channel, segment.column)
        weights = [
            [
                elements.load(filters.near_address(first, (tap,), row, 0), dtype, written)
                for row in range(stencil.inputs)
            ]
            for tap in range(stencil.width)
        ]
        totals = list(sums.values)
        for it in images.products(segment, step):
            totals[it.pixel * written + it.output] += it.value * weights[it.tap][it.input][it.output]
        return replace(sums, values=tuple(totals))

    def convolve(
        images: Images, filters: StridedArray, results: Results, order: tuple[Divisor, ...], count: int
    ) -> None:
        block.enter()
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index < count:
            segment, sums = segment_of(index, order), zeros()
            for step in range(images.steps):
                sums = added(sums, images, filters, segment, images.step(step))
            results.write(sums, segment)

    stored = plan.epilogue.stored_dtypes if plan.epilogue else (plan.result_dtype,)
    arrays = {
        "images": Images.describe(stencil),
        "filters": StridedArray.describe(StridedAccess(dtype)),
        "results": direct_results(stored, plan.vectorized, plan.epilogue, stencil.tiling, dtype),
    }
    return Kernel(convolve, block.plan, arrays | {"order": (Divisor(),) * 5, "count": Parameter(int32)})
