"""From a call of deformable attention, or of its backward pass, to its launches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nbkern.kernels.deformable.plan import Backward, Sampling, Windowed
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.deformable.choice import check_settings, choose_backward, choose_forward, config_of
from nbkern.ops.deformable.problem import Problem, as_matrices, by_head, points_argument, with_heads
from nbkern.ops.deformable.shapes import Extents, PointCounts, Sizes, sampled
from nbkern.ops.deformable.windows import windows_argument
from nbkern.ops.repack import contiguous_copy, copy
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.card import Card
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.strided import has_vectors

_LINE_BYTES = 128
_MOST_TURNS = 4


class DeformableKeywords(NamedTuple):
    sizes: Sizes | None  # of the levels, if the host has them
    counts: PointCounts | None
    algorithm: Any = None  # this and the next are the forward pass's
    stages: Any = None


def plan_forward(request: Request) -> Program:
    keywords: DeformableKeywords = request.settings
    value, locations, weights = sampled(request.named)
    check_settings(keywords.algorithm, keywords.stages)
    extents = Extents.of(value, locations, weights, keywords.counts)
    extents.check_levels(keywords.sizes, request.named.get("spatial_shapes"))
    program = ProgramBuilder(request, Layout.contiguous(extents.result, value.dtype))
    kernel, reason = choose_forward(request, extents)
    if 0 in (*value.shape, *weights.shape):
        return _zeros(program)

    program.reasons.append(reason)
    problem = Problem.of(program, extents, keywords.sizes, kernel)
    out = wanted = with_heads(program.result, extents)
    if request.out_overlaps_input or not has_vectors(out, kernel.vec):
        out = program.contiguous(out.shape, out.dtype)
    parts, config = ceil_div(extents.channels, kernel.channels), config_of(kernel)
    if isinstance(kernel, Windowed):
        arguments = problem.arguments(kernel.teams, 1, parts) | {"windows": windows_argument(problem, kernel)}
        blocks = min(arguments["teams"]["tiles"], program.card.sms)
    else:
        arguments = problem.arguments(kernel.teams, _heads_side_by_side(extents, kernel), parts)
        blocks = arguments["teams"]["tiles"]
    arguments["out"] = by_head(out)
    program.launch(
        f"deformable.{config.algorithm}", kernel, blocks, arguments, "sample and blend", problem.work(kernel)
    )
    if out != wanted:
        copy(program, out, wanted, "copy the result to its place")
    return program.finish("sm90" if config.stages else "portable", config)


def plan_backward(request: Request) -> Program:
    keywords: DeformableKeywords = request.settings
    value, locations, weights = sampled(request.named)
    extents = Extents.of(value, locations, weights, keywords.counts)
    extents.check_levels(keywords.sizes, request.named.get("spatial_shapes"))
    extents.check_grad_out(request.named["grad_out"], value.dtype)
    program = ProgramBuilder(request, value, (locations, weights))
    if 0 in (*value.shape, *weights.shape):
        return _zeros(program)

    kernel, reason = choose_backward(request, extents)
    program.reasons.append(reason)
    problem = Problem.of(program, extents, keywords.sizes, kernel)
    upstream = with_heads(program.named["grad_out"], extents)
    if not has_vectors(upstream, kernel.vec):
        upstream = contiguous_copy(program, upstream, "repack grad_out")
    sums = program.result if value.dtype == kernel.sum_dtype else program.contiguous(value.shape, kernel.sum_dtype)
    copy(program, None, sums, "clear the values' gradient")
    turns, held_pixels = _holding(extents, kernel, program.card)
    arguments = problem.arguments(kernel.teams * turns)
    grad_locations, grad_weights = program.further
    arguments |= {
        "grad_out": by_head(upstream),
        "grad_value": by_head(sums),
        "grad_points": points_argument(*as_matrices(grad_locations, grad_weights, extents)),
        "first_held": extents.pixels - held_pixels,
    }
    blocks = arguments["teams"]["tiles"]
    program.launch("deformable.backward", kernel, blocks, arguments, "sum the gradients", problem.work(kernel))
    if sums != program.result:
        copy(program, sums, program.result, "round the values' gradient")
    return program.finish("sm90" if kernel.vec > 1 else "portable", config_of(kernel))


def _heads_side_by_side(extents: Extents, kernel: Sampling) -> int:
    """Heads that share a cache line lie in different banks of L1, which can then serve them at once."""
    heads = math.gcd(max(_LINE_BYTES // (kernel.channels * kernel.dtype.itemsize), 1), extents.heads)
    while heads * extents.queries > MAX_COUNT:  # the kernel numbers these teams in 32 bits
        heads //= 2
    return heads


def _holding(extents: Extents, kernel: Backward, card: Card) -> tuple[int, int]:
    """How many queries each team of a block takes in turn, and for how many pixels it sums in shared memory.

    That pays only where there are about as many queries as pixels, so that a block adds to each pixel often.
    """
    if 4 * extents.queries < extents.pixels:
        return 1, 0
    at_a_time = kernel.teams * kernel.block.resident_blocks * card.sms
    waves = ceil_div(extents.batch * extents.heads * extents.queries, at_a_time)
    turns = min(waves, ceil_div(extents.queries, kernel.teams), _MOST_TURNS)
    return turns, min(kernel.held.length // extents.channels, extents.pixels)


def _zeros(program: ProgramBuilder) -> Program:
    program.reasons.append("There is nothing to sample.")
    for result in (program.result, *program.further):
        if result.layout.size:
            copy(program, None, result, "write zeros")
    return program.finish("portable")
