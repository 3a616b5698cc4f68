"""From a call of a convolution, transposed or not, to its launches.

A prologue runs inside the GEMM in 16 bits, if its operands vary only by channel and a group's channels are a multiple
of 32. It runs there once for each tap, so the cost model may prefer a pass. A 1 x 1 layer in 16 bits and the direct
kernels fuse it with any channels. An epilogue with a reduction runs afterwards, on float32 scratch, unless one GEMM
sees each whole sum and also stores a result. A convolution whose edges are mended runs both on their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv import edges, overlaps, patches, subgrids
from nbkern.ops.conv.folding import folded
from nbkern.ops.conv.geometry import Geometry
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.conv.routes import Slides, as_filters, correlate, route_for
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm import epilogues
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.planner import method_and_dtype, outputs_of, reduces_first, start_program
from nbkern.ops.repack import copy
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.strided import is_plain
from nbkern.plan.view import View


class ConvKeywords(NamedTuple):
    rank: int
    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: Any
    layout: Any
    dtype: Any
    tf32: Any
    config: Any
    built_in: Binding | None
    epilogue: Binding | None
    prologue: Binding | None


def plan_conv(request: Request) -> Program:
    keywords, arrays = request.settings, {name: request.named[name] for name in ("x", "weight")}
    geometry = Geometry.of(arrays["x"], arrays["weight"], keywords.rank, keywords.transposed, keywords)
    check_types(arrays)
    shapes, is_reduced = geometry.result, reduces_first(keywords.epilogue)
    functions = keywords.built_in, keywords.epilogue, keywords.prologue
    method, stored = method_and_dtype(request, arrays, None if is_reduced else request.out, functions)
    if stored.kind != "float":
        raise TypeError(f"The result would be {stored}; it must be a real float.")
    program = start_program(request, shapes, keywords.epilogue, stored, sum_dtype(method.dtype))

    source = source_of(program, geometry, keywords.prologue)
    filters = as_filters(program.named["weight"], geometry.groups, keywords.transposed)
    fused = [shapes.attach(program, it) for it in (keywords.built_in, keywords.epilogue) if it]
    with first_result(program, request, is_reduced) as result:
        results = tuple(outputs_of(program, shapes, result, keywords.epilogue))
        epilogue = replace(fused[0].then(fused[1]) if len(fused) > 1 else fused[0], outputs=results) if fused else None
        c = next((it for it in results if isinstance(it, View)), shapes.spread(result.restrided((), ())))
        outcome = convolve(program, source, filters, geometry.slides, keywords.transposed, Outputs(c, epilogue), method)
    return program.finish(*outcome)


def check_types(arrays: Mapping[str, Layout]) -> None:
    """An image may hold integers, as long as the filters do not."""
    for name, layout in arrays.items():
        if layout.dtype.is_fp8 or layout.dtype.kind == "complex" or (name != "x" and layout.dtype.kind != "float"):
            raise TypeError(f"{name} is {layout.dtype}; a convolution takes float16, bfloat16, float32 and float64.")


def source_of(program: ProgramBuilder, geometry: Geometry, prologue: Binding | None) -> Source:
    return Source(geometry.x.spread(program.named["x"]), geometry.x.attach(program, prologue) if prologue else None)


@contextmanager
def first_result(program: ProgramBuilder, request: Request, must_be_dense: bool = False) -> Iterator[View]:
    """As `result_of`, but scratch keeps the order of `out`'s axes."""
    wanted = program.result
    if not (
        request.out and wanted.layout.size and (request.out_overlaps_input or must_be_dense or not is_plain(wanted))
    ):
        yield wanted
        return
    program.reasons.append("The kernels cannot write out in place, so the result is made in scratch.")
    order = sorted(range(len(wanted.shape)), key=lambda axis: 0 if must_be_dense else -abs(wanted.strides[axis]))
    made = program.contiguous(wanted.permuted(order).shape, wanted.dtype)
    yield made.permuted([order.index(axis) for axis in range(len(order))])
    copy(program, made, wanted.permuted(order), "copy the result to out")


def convolve(
    program: ProgramBuilder,
    source: Source,
    filters: View,
    slides: Slides,
    transposed: bool,
    outputs: Outputs,
    method: Method,
) -> Outcome:
    """Any of the views may be empty."""
    is_empty = not (outputs.c.layout.size and source.x.layout.size)
    in_patches = transposed and not is_empty and patches.serve(slides)
    if outputs.epilogue and (
        in_patches or (outputs.reduces and (is_empty or not _can_reduce(filters, slides, transposed, outputs, method)))
    ):
        program.reasons.append("The epilogue runs afterwards, on its own: this convolution's kernels cannot hold it.")
        sums = program.matrices(outputs.c.shape, sum_dtype(method.dtype))
        outcome = convolve(program, source, filters, slides, transposed, Outputs(sums), method)
        with folded(program, 1, [sums], outputs) as folding:
            epilogues.apply(program, folding(sums), outputs.epilogue.map_views(folding), sums.dtype, "run the epilogue")
        return outcome
    if is_empty:
        if outputs.c.layout.size:
            outputs.sum_no_terms(program, method.dtype)
        return "portable", None
    if not transposed:
        return correlate(program, source, filters, slides, outputs, method)
    if not in_patches and overlaps.serve(program, source.x, filters, slides, outputs.c, method):
        return overlaps.scatter(program, source, filters, slides, outputs, method)
    if has_edges := edges.exist(slides, outputs.c):
        source = source.transformed(program, method.dtype)
    if in_patches:
        outcome = patches.scatter(program, source, filters, slides, outputs.c, method)
    else:
        outcome = subgrids.scatter(program, source, filters, slides, outputs, method)
    if has_edges:
        edges.mend(program, source.x, filters, slides, outputs, method.dtype)
    return outcome


def _can_reduce(filters: View, slides: Slides, transposed: bool, outputs: Outputs, method: Method) -> bool:
    """Whether one GEMM sees all the elements of each reduction. One that stores nothing would be cut into panels."""
    assert outputs.epilogue is not None
    crosses_groups = filters.shape[0] > 1 and any(it.reduction.by_row for it in outputs.epilogue.reduced)
    has_parts = transposed and (any(it.stride > 1 for it in slides) or edges.exist(slides, outputs.c))
    return route_for(filters, method).reduces_channels and bool(outputs.stored) and not (crosses_groups or has_parts)
