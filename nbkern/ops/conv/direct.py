"""Plans the kernels for groups of very few channels, such as a depthwise convolution's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from nbkern.kernels.gemm.conv.plan import RANK, THREADS, Direct, Stencil
from nbkern.ops.arrays import convert, launch_reduction
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.conv.shapes import lies_channels_last
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.epilogues import epilogue_argument
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import DType, sum_dtype
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.im2col import Slide, slide_argument
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import StridedAccess, has_vectors, is_plain, strided
from nbkern.plan.traced import atomic, gcd, least, most
from nbkern.plan.view import View

Plan = TypeVar("Plan", bound=FunctionPlan)

reduces_channels = False

_FEWEST_SEGMENTS = 4  # that a thread sums before it stores a part of the weight's gradient


def prepared(program: ProgramBuilder, source: Source, filters: View, method: Method) -> tuple[Source, View]:
    """The filters are few, so a copy lays them out as a warp reads them, in the type of the sums."""
    (groups, count), sums = filters.shape[:2], sum_dtype(method.dtype)
    are_side_by_side = groups == 1 or filters.strides[0] == sums.bytes_of(count)
    by_tap = _by_tap(filters)
    is_packed = are_side_by_side and filters.dtype == sums and has_vectors(by_tap, gcd(groups * count, Stencil.VEC))
    if sums.bytes_of(filters.layout.size) > MAX_COUNT // Stencil.VEC:
        raise ValueError(
            f"With so few channels in a group, the weight can have {MAX_COUNT // Stencil.VEC:,} bytes of {sums}."
        )
    if not (is_packed and _is_near(by_tap, 0)):
        made = program.matrices(by_tap.shape, sums).split(-1, groups).with_moved_axis(-1, 0).with_moved_axis(-1, 0)
        convert(program, filters, made, f"repack weight by taps, as {sums}")
        filters = made
    return _readable(program, source, method.dtype), filters


def correlate(
    program: ProgramBuilder, source: Source, filters: View, slides: tuple[Slide, ...], outputs: Outputs, method: Method
) -> Outcome:
    source, filters = prepared(program, source, filters, method)
    for axis, it in enumerate(slides):
        if it.dilation < 0:  # the filters can be walked either way, and the images only forwards
            filters = filters.along(2 + axis, it.taps - 1, it.taps, -1)
    forwards = tuple(it._replace(dilation=abs(it.dilation), first=it.lowest) for it in slides)
    sweep = _Sweep.of(source, filters, forwards, True)
    stencil, outputs = sweep.stencil, outputs.map_views(sweep.arranged)
    epilogue = _in_vectors(outputs.epilogue.as_epilogue(), stencil.written) if outputs.epilogue else None
    plan = Direct(stencil, outputs.c.dtype, all(has_vectors(c, stencil.written) for c in outputs.stored), epilogue)
    images, depth, across, along = sweep.segments
    order = (images, depth, sweep.far, along, across, sweep.near)
    arguments = {"images": sweep.argument(), "filters": strided(sweep.arranged_taps(_by_tap(filters)))}
    program.reasons.append(sweep.reason)
    with epilogue_argument(
        program, outputs.epilogue, outputs.c.shape, stencil.tiling, (1, 1), filters.dtype
    ) as argument:
        arguments["results"] = {"targets": numbered(map(strided, outputs.stored)), "epilogue": argument}
        _launch(program, "gemm.conv.direct", plan, order, arguments, "convolve", sweep.work(outputs.c))
    return "portable", None


def weight_gradient(
    program: ProgramBuilder, source: Source, grad: View, slides: tuple[Slide, ...], result: View, method: Method
) -> Outcome:
    """Each thread sums some segments for the taps of one step, and a reduction adds those parts in order."""
    source, grad = _readable(program, source, method.dtype), _readable(program, Source(grad), method.dtype).x
    sweep, sums = _Sweep.of(source, result, slides, has_vectors(grad, Stencil.VEC)), sum_dtype(method.dtype)
    _, depth, across, along = sweep.segments
    lanes, segments = WARP if sweep.is_planar else 1, math.prod(sweep.segments)
    room = program.card.sms * Stencil.RESIDENT_BLOCKS * THREADS // (sweep.near * sweep.far * sweep.steps * lanes)
    each = most(ceil_div(segments, most(room, 1) * lanes), _FEWEST_SEGMENTS)
    teams = ceil_div(segments, each * lanes)
    by_tap = _by_tap(result)
    parts = program.matrices((teams * lanes, *by_tap.shape), sums)
    target = sweep.arranged_taps(parts, 1)
    arguments = {
        "images": sweep.argument(),
        "grad": strided(sweep.arranged(grad)),
        "parts": StridedAccess(sums, batch_axes=RANK + 1).argument(target),
        "share": {"lengths": divisors((depth, along, across), RANK), "count": segments, "each": each, "lanes": lanes},
    }
    order = (teams, sweep.far, sweep.steps, lanes, sweep.near)
    program.reasons.append(sweep.reason)
    _launch(
        program,
        "gemm.conv.direct_gradient",
        sweep.stencil,
        order,
        arguments,
        "sum the weight's gradient in parts",
        sweep.work(grad),
    )
    by_filter = parts.split(-1, result.shape[0]).with_moved_axis(-1, 1).with_moved_axis(-1, 1)
    launch_reduction(program, "sum", by_filter, (0,), result, sums, sums)
    return "portable", None


@dataclass(frozen=True)
class _Sweep:
    """How threads cover the result. Its views are (images, depth, across, along, channels), and segments run along."""

    source: Source
    filters: View
    slides: tuple[Slide, ...]  # depth, across and along
    stencil: Stencil
    is_planar: bool  # the images' last axis is the closest, so neighbouring threads go along that and segments do not

    @classmethod
    def of(cls, source: Source, filters: View, slides: tuple[Slide, ...], may_use_vectors: bool) -> _Sweep:
        x, (_, count, *_, channels) = source.x, filters.shape
        image = x.permuted((len(x.shape) - 1, *range(1, len(x.shape) - 1)))
        is_planar = not lies_channels_last(image.shape, image.strides)
        whole = (*[Slide(1, 1, 1, 1, 0)] * (RANK - len(slides)), *slides)
        whole = (whole[0], whole[2], whole[1]) if is_planar and len(slides) > 1 else whole
        vec, reads_vectors = Stencil.VEC if may_use_vectors else 1, may_use_vectors and has_vectors(x, Stencil.VEC)
        if reads_vectors and channels == count and channels in (1, 2):
            shape = vec // int(channels), int(channels), int(channels)
        else:
            outputs = 1 if count % vec else vec
            shape = 1, outputs if reads_vectors and channels % vec == 0 else 1, outputs
        stencil = Stencil(x.dtype, *shape).along(int(whole[2].taps), whole[2].stride, whole[2].dilation)
        prologue = _in_vectors(source.prologue.as_prologue(x.dtype), stencil.read) if source.prologue else None
        return cls(source, filters, whole, replace(stencil, prologue=prologue), is_planar)

    def arranged(self, view: View) -> View:
        return self._arranged(view, 1, 1)

    def arranged_taps(self, view: View, first: int = 0) -> View:
        """From (..., *taps, channels, filters)."""
        return self._arranged(view, first, 2)

    def _arranged(self, view: View, before: int, after: int) -> View:
        rank = len(view.shape) - before - after
        for _ in range(RANK - rank):
            view = view.with_axis(before)
        return view.with_moved_axis(before + 1, before + 2) if self.is_planar and rank > 1 else view

    @property
    def segments(self) -> tuple[int, ...]:
        depth, across, along = (it.pixels for it in self.slides)
        return self.source.x.shape[0], depth, across, ceil_div(along, self.stencil.pixels)

    @property
    def near(self) -> int:
        """Threads side by side on the channels of one segment."""
        return 1 if self.is_planar else _lanes_for(self._vectors)

    @property
    def far(self) -> int:
        return self._vectors // self.near

    @property
    def _vectors(self) -> int:
        return math.prod(self.filters.shape[:2]) // self.stencil.written

    @property
    def steps(self) -> int:
        return math.prod(self.filters.shape[2:]) // (self.stencil.width * self.stencil.inputs)

    @property
    def reason(self) -> str:
        stencil = self.stencil
        return (
            f"A group has too few channels for a tile, so each thread takes {stencil.written} channels of "
            f"{stencil.pixels} pixels, {stencil.width} taps at a time."
        )

    def work(self, result: View) -> Work:
        moved = result.layout.size * (result.dtype.itemsize + self.steps * self.stencil.dtype.itemsize)
        return Work(scalar_multiply_adds=result.layout.size * math.prod(self.filters.shape[2:]), bytes_moved=moved)

    def argument(self) -> dict[str, Any]:
        """For `Images`."""
        x, prologue, (*others, along) = self.arranged(self.source.x), self.source.prologue, self.slides
        in_steps = along._replace(taps=along.taps // self.stencil.width)
        axes = list(map(slide_argument, (*others, in_steps), x.shape[1:]))
        return {
            "array": strided(x),
            "axes": numbered(axes[::-1]),
            "prologue": prologue and prologue.map_views(self.arranged).argument(),
            "chunks": divisor(self.filters.shape[-1] // self.stencil.inputs),
            "filters": divisor(self.filters.shape[1]),
            "steps": self.steps,
        }


def _launch(
    program: ProgramBuilder,
    kernel: str,
    plan: Any,
    order: tuple[int, ...],
    arguments: dict[str, Any],
    purpose: str,
    work: Work,
) -> None:
    """With a thread for each index of `order`, whose last axis is the fastest."""
    if (count := math.prod(order)) > MAX_COUNT:
        raise ValueError(
            f"It would take {count:,} threads to {purpose}, and {MAX_COUNT:,} is the most; split the call."
        )
    arguments |= {"order": divisors(order, len(order) - 1), "count": count}
    program.launch(kernel, plan, ceil_div(count, THREADS), arguments, purpose, work)


def _readable(program: ProgramBuilder, source: Source, dtype: DType) -> Source:
    if not source.is_by_channel:
        source = source.transformed(program, dtype)
    if source.x.dtype == dtype and is_plain(source.x) and _is_near(source.x, 1):
        return source
    made = program.matrices(source.x.shape, dtype)
    if not _is_near(made, 1):
        raise ValueError(
            f"A row or a plane of these images takes over {MAX_COUNT:,} bytes; split them, or give a config."
        )
    convert(program, source.x, made, f"repack images as channels-last {dtype}")
    return replace(source, x=made)


def _is_near(view: View, first: int) -> bool:
    """The kernels take 32 bits of the strides from that axis on."""
    return all(
        n == 1 or abs(stride) <= MAX_COUNT for n, stride in zip(view.shape[first:], view.strides[first:], strict=True)
    )


def _by_tap(filters: View) -> View:
    """As (*taps, channels, filters of all groups), if the groups follow each other evenly."""
    (groups, count, *rest), (of_groups, of_filters, *strides) = filters.shape, filters.strides
    return filters.restrided((*rest, groups * count), (*strides, of_groups if count == 1 < groups else of_filters))


def _in_vectors(plan: Plan, count: int) -> Plan:
    """A function's plan, for threads that take so many adjacent channels."""
    return replace(plan, operands=tuple(it and replace(it, vec=least(it.vec, count)) for it in plan.operands))


@atomic
def _lanes_for(vectors: int) -> int:
    """Enough for whole sectors, and few enough that a block has several rows, which share their taps in L1."""
    return next((lanes for lanes in range(16, 7, -1) if vectors % lanes == 0), vectors)
