"""Plans the pass that mends a transposed convolution's edges, where a weight is infinite or NaN."""

from __future__ import annotations

import math

from nbkern.kernels.gemm.conv.plan import RANK, THREADS, Edges
from nbkern.ops.arrays import launch_reduction
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.maps import Outputs, as_volumes
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.epilogues import epilogue_argument
from nbkern.ops.layers import functions
from nbkern.plan.arithmetic import ceil_div, divisor, divisors
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import DType, sum_dtype
from nbkern.plan.im2col import Slide, slide_argument
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import StridedAccess, strided
from nbkern.plan.traced import least, most
from nbkern.plan.view import View


def exist(slides: tuple[Slide, ...], c: View) -> bool:
    """Whether a pixel just outside the input could reach the result, over which `slides` are."""
    pairs = zip(slides, c.shape[1:], strict=False)
    overlaps = (
        most(it.first + it.reach - it.stride + 1, size - it.first - it.pixels * it.stride) for it, size in pairs
    )
    return most(0, *overlaps) > 0


def mend(
    program: ProgramBuilder, x: View, filters: View, slides: tuple[Slide, ...], outputs: Outputs, dtype: DType
) -> None:
    """After the products. The outputs must not reduce."""
    sums, probes = sum_dtype(dtype), as_volumes(_probes(program, filters, slides, outputs, dtype))
    x, outputs, filters = as_volumes(x), outputs.map_views(as_volumes), as_volumes(filters, 2)
    slides = (*[Slide(1, 1, 1, 1, 0)] * (RANK - len(slides)), *slides)
    over_result = (it._replace(pixels=size) for it, size in zip(slides, outputs.c.shape[1:], strict=False))
    epilogue = outputs.epilogue.as_epilogue().one_by_one() if outputs.epilogue else None
    plan = Edges(StridedAccess.of(x), StridedAccess.of(filters), probes.dtype, sums, outputs.c.dtype, epilogue)
    operands = {
        "images": plan.images.argument(x),
        "filters": plan.filters.argument(filters),
        "axes": numbered(list(map(slide_argument, over_result, x.shape[1:]))[::-1]),
        "count": divisor(filters.shape[1]),
        "taps": math.prod(filters.shape[2:-1]),
    }
    *lengths, channels = probes.shape
    arguments = {
        "operands": operands,
        "probes": {"array": strided(probes), "lengths": divisors(lengths, RANK - 1), "count": math.prod(lengths)},
        "pixels": math.prod(outputs.c.shape[:-1]),
    }
    blocks, purpose = ceil_div(channels, THREADS // WARP), "mend the edges, if a weight is not finite"
    with epilogue_argument(program, outputs.epilogue, outputs.c.shape, plan.TILING, (1, 1), sums) as argument:
        arguments["results"] = {"targets": numbered(map(strided, outputs.stored)), "epilogue": argument}
        program.launch("gemm.conv.edges", plan, blocks, arguments, purpose, Work())


def _probes(program: ProgramBuilder, filters: View, slides: tuple[Slide, ...], outputs: Outputs, dtype: DType) -> View:
    """Such a weight spoils every pixel of its subgrid, so one of each tells. An activation could hide that."""
    if outputs.epilogue is None or outputs.epilogue.user == version_of(functions.conv(None)):
        c = outputs.c.along(0, 0, 1)
        for axis, it in enumerate(slides, 1):
            c = c.along(axis, 0, least(it.stride, c.shape[axis]))
        return c
    totals = program.contiguous(filters.shape[:2], sum_dtype(dtype))
    launch_reduction(program, "sum", filters, range(2, len(filters.shape)), totals, totals.dtype, totals.dtype)
    return totals.reshaped((1, totals.layout.size))
