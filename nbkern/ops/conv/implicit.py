"""A convolution and its weight's gradient as one GEMM each, whose loaders read the images."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv import few_filters
from nbkern.ops.conv.copies import rearrange
from nbkern.ops.conv.folding import Folding, folded
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.conv.unfolding import Terms, Unfolding
from nbkern.ops.gemm.batches import Batch, NestedResults
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply_reals
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.unfolded import Unfolded
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.im2col import Slide, lies_in_chunks
from nbkern.plan.tiles import suits_tma_stores
from nbkern.plan.view import View

reduces_channels = True


def prepared(program: ProgramBuilder, source: Source, filters: View, method: Method) -> tuple[Source, View]:
    """For several calls that read them."""
    return source.transformed(program, method.dtype).in_chunks(program, method.dtype), filters


def correlate(
    program: ProgramBuilder, source: Source, filters: View, slides: tuple[Slide, ...], outputs: Outputs, method: Method
) -> Outcome:
    if not lies_in_chunks(source.x, method.dtype) and _only_samples(source, slides):
        source, slides = _sampled(source, slides)  # the other pixels need no copy
        source = source.in_chunks(program, method.dtype)
    if (axis := few_filters.axis_for(program, filters, slides, outputs, method)) is not None:
        multiply = partial(_correlate, program, source, method=method)
        return few_filters.correlate(program, filters, slides, axis, outputs, multiply)
    return _correlate(program, source, filters, slides, outputs, method)


def _correlate(
    program: ProgramBuilder, source: Source, filters: View, slides: tuple[Slide, ...], outputs: Outputs, method: Method
) -> Outcome:
    groups = filters.shape[0]
    unfolding = None if _is_pointwise(source, slides) else Unfolding.of(program, source, slides, groups, method)
    if unfolding and unfolding.joins_taps and method.dtype.bits == 16 and method.config == GemmConfig():
        method = replace(method, config=GemmConfig(swap=False))  # so few steps would not hide stores by columns
    b = _terms(unfolding, filters).operand(program, filters, math.prod(outputs.c.shape[:-1]), method).T
    read = [] if unfolding else source.views
    nested = _nested_results(program, outputs, groups, method)
    with folded(program, groups, read, None if nested else outputs) as folding:
        a, made = _images(source, unfolding, folding), outputs.map_views(folding)
        b = b.map_matrices(lambda matrix: matrix.broadcast_to((*made.c.shape[:2], *matrix.shape[-2:])))
        program.reasons.append(_reason(made.c.shape, a.shape[-1]))
        return multiply_reals(program, Problem(a, b, made.c, made.epilogue, batching=nested or Batch()), method)


def weight_gradient(
    program: ProgramBuilder, source: Source, grad: View, slides: tuple[Slide, ...], result: View, method: Method
) -> Outcome:
    groups, is_pointwise = result.shape[0], _is_pointwise(source, slides)
    if method.on(program.card)[0] == "sm90" and method.dtype.bits > 16 and not is_pointwise:
        method = replace(method, arch="sm80")  # wgmma takes TF32 only with K contiguous, and here K is the pixels
    unfolding = None if is_pointwise else Unfolding.of(program, source, slides, groups, method)
    terms = _terms(unfolding, result)
    in_place = terms.in_place(result)
    made, spread = (in_place, None) if in_place else terms.scratch(program, result, result.dtype)
    with folded(program, groups, [grad, *([] if unfolding else source.views)], None) as folding:
        a, b = Operand(folding(grad).mT), _images(source, unfolding, folding)
        if isinstance(b, Unfolded) and (method.config.tile or method.config.swap):  # whose panels may be the widest
            b = replace(b, tma_pitches=b.tma_pitches[:1])
        program.reasons.append(_reason((1, *made.shape), a.shape[-1]))
        outcome = multiply_reals(program, Problem(a, b, made.with_axis(0)), method)
    if spread:
        rearrange(program, spread, result, "repack the weight's gradient")
    return outcome


def _only_samples(source: Source, slides: tuple[Slide, ...]) -> bool:
    """It has one tap and no padding, and strides over some pixels."""
    pairs = zip(slides, source.x.shape[1:], strict=False)
    has_one_tap = all((it.taps, it.first) == (1, 0) and it.corners(size)[1] <= 0 for it, size in pairs)
    return has_one_tap and not _is_pointwise(source, slides)


def _sampled(source: Source, slides: tuple[Slide, ...]) -> tuple[Source, tuple[Slide, ...]]:
    for axis, it in enumerate(slides, 1):
        source = source.map_views(partial(View.along, axis=axis, start=0, length=it.pixels, step=it.stride))
    return source, tuple(it._replace(stride=1) for it in slides)


def _is_pointwise(source: Source, slides: tuple[Slide, ...]) -> bool:
    """Then the images are a matrix as they lie."""
    pairs = zip(slides, source.x.shape[1:], strict=False)
    return all((it.taps, it.stride, it.first, it.pixels) == (1, 1, 0, size) for it, size in pairs)


def _terms(unfolding: Unfolding | None, filters: View) -> Terms:
    return unfolding.terms if unfolding else Terms.of(list(filters.shape[2:-1]), filters.shape[-1])


def _images(source: Source, unfolding: Unfolding | None, folding: Folding) -> Operand:
    if unfolding:
        return unfolding.operand(folding)
    return Operand(folding(source.x), source.prologue and source.prologue.map_views(folding))


def _nested_results(program: ProgramBuilder, outputs: Outputs, groups: int, method: Method) -> NestedResults | None:
    """If the result's pixels run over two axes, as every other one of a transposed convolution's do."""
    folding, c = Folding(groups), outputs.c
    runs, matrices = folding.runs(c), folding(c)
    if (
        len(runs.shape) != 2
        or len(outputs.stored) > 1
        or outputs.reduces
        or not all(map(folding.takes, outputs.operands))
    ):
        return None
    is_aligned = suits_tma_stores(c.split(-1, groups)) and suits_tma_stores(matrices) and c.dtype.bits <= 32
    if not (is_aligned and NestedResults.pays(c.layout.size, *method.on(program.card), method.config, program.card)):
        return None
    channels = matrices.shape[-1]
    return NestedResults((runs.shape[1], channels), (runs.strides[0], channels * c.strides[-1]))


def _reason(shape: tuple[int, ...], terms: int) -> str:
    return "As matrix products, it is {:,} of {:,} x {:,} x {:,}.".format(shape[0] * shape[1], *shape[2:], terms)
