"""Chooses the GEMM or a kernel for small groups. Filters are (groups, filters of a group, *taps, channels)."""

from __future__ import annotations

from typing import Protocol

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv import direct, implicit, windowed
from nbkern.ops.conv.maps import Outputs, Source
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.plan.im2col import Slide
from nbkern.plan.view import View

_MOST_DIRECT = 64  # a group's channels times its filters; with so few, even the narrowest tile is nearly empty

Slides = tuple[Slide, ...]


class Route(Protocol):
    """No view that it gets is empty, and all that it writes is plain."""

    reduces_channels: bool  # in its epilogue

    def prepared(
        self, program: ProgramBuilder, source: Source, filters: View, method: Method
    ) -> tuple[Source, View]: ...

    def correlate(
        self, program: ProgramBuilder, source: Source, filters: View, slides: Slides, outputs: Outputs, method: Method
    ) -> Outcome: ...

    def weight_gradient(
        self, program: ProgramBuilder, source: Source, grad: View, slides: Slides, result: View, method: Method
    ) -> Outcome: ...


def route_for(filters: View, method: Method) -> Route:
    """A config is for the GEMM."""
    is_small = filters.shape[1] * filters.shape[-1] <= _MOST_DIRECT
    return direct if is_small and method.config == GemmConfig() else implicit


def correlate(
    program: ProgramBuilder, source: Source, filters: View, slides: Slides, outputs: Outputs, method: Method
) -> Outcome:
    has_windows = windowed.serves(source, filters, slides, outputs, method, program.card)
    chosen = windowed.correlate if has_windows else route_for(filters, method).correlate
    return chosen(program, source, filters, slides, outputs, method)


def as_filters(weight: View, groups: int, transposed: bool) -> View:
    """Transposed, they lead from the weight's first axis to its second."""
    filters = weight.split(0, groups)
    return filters.with_moved_axis(1 if transposed else 2, -1)
