"""Quantizes in one pass where a team of threads can hold a block, and else in two.

A block of threads holds up to 128 x 128, a row of 32,768 or a column of 512. From Hopper on, a cluster holds 32 columns
of up to 8,192 in 16 bits. A tile of 8 x 8 is transposed by storing its columns.
"""

from numba import cuda

from nbkern.kernels.quantize.cells import Cells
from nbkern.kernels.quantize.plan import Quantize
from nbkern.kernels.quantize.scales import load_claims
from nbkern.kernels.quantize.strips import announce, over_strip
from nbkern.kernels.quantize.thread_tile import load_thread_tile
from nbkern.tile import float32, int32
from nbkern.tile.experimental import Kernel, PlannedBlock, StridedAccess, StridedArray


def build(plan: Quantize) -> Kernel:
    block, cluster = PlannedBlock(plan.block), plan.cluster

    def quantize(cells: Cells, x: StridedArray, values: StridedArray, scales: StridedArray) -> None:
        block.enter()
        place = cells.place(cuda.blockIdx.x)
        thread_tile = load_thread_tile(place, x)
        chosen = thread_tile.claims().over_team(block).scales()
        thread_tile.store_rounded(values, chosen)
        place.store_scales(scales, chosen)

    def quantize_strips(cells: Cells, x: StridedArray, values: StridedArray, scales: StridedArray) -> None:
        announce(block)
        block.enter()
        place = cells.place(cuda.blockIdx.x // cluster)
        thread_tile = load_thread_tile(place, x)
        chosen = over_strip(thread_tile.claims(), block).scales()
        place.store_scales(scales, chosen)
        thread_tile.store_rounded(values, chosen)

    def measure(cells: Cells, x: StridedArray, claims: StridedArray) -> None:
        block.enter()
        place = cells.place(cuda.blockIdx.x)
        load_thread_tile(place, x).claims().over_team(block).submit(place, claims)

    def round_measured(
        cells: Cells, x: StridedArray, values: StridedArray, scales: StridedArray, claims: StridedArray
    ) -> None:
        block.enter()
        place = cells.place(cuda.gridDim.x - 1 - cuda.blockIdx.x)  # what was measured last is still in L2
        thread_tile = load_thread_tile(place, x)
        chosen = load_claims(place, claims).scales()
        thread_tile.store_rounded(values, chosen)
        place.store_scales(scales, chosen)

    values, scales, claims = (
        StridedArray.describe(StridedAccess(dtype, batch_axes=plan.source.batch_axes))
        for dtype in (plan.target, float32, int32)
    )
    given = {"cells": Cells.describe(plan), "x": StridedArray.describe(plan.source)}
    if plan.stage == "measure":
        return Kernel(measure, block.plan, given | {"claims": claims})
    given |= {"values": values, "scales": scales}
    if plan.stage == "round":
        return Kernel(round_measured, block.plan, given | {"claims": claims})
    return Kernel(quantize_strips if plan.stage == "strip" else quantize, block.plan, given)
