"""The arrays and functions of one call of `mlp`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from nbkern.ops.gemm.fused import Fused
from nbkern.plan.view import View, merge_axes


@dataclass(frozen=True)
class Layers:
    """All views but the weights have the same batch axes and rows."""

    x: View
    weight0: View
    activation: Fused
    weight1: View
    epilogue: Fused
    result: View

    @property
    def widths(self) -> tuple[int, int, int]:
        """The inputs, the hidden values and the outputs."""
        return self.x.shape[-1], self.weight0.shape[0], self.result.shape[-1]

    @property
    def views(self) -> list[View]:
        """Those that have the rows."""
        operands = *self.activation.operands, *self.epilogue.operands
        return [self.x, *(it for it in operands if isinstance(it, View)), self.result]

    def with_views(self, views: Iterable[View]) -> Layers:
        x, *operands, result = views
        given = iter(operands)
        activation, epilogue = (it.map_views(lambda _: next(given)) for it in (self.activation, self.epilogue))
        return Layers(x, self.weight0, activation, self.weight1, epilogue, result)

    def merged(self) -> Layers:
        """Matrices that follow each other evenly are one tall matrix."""
        views = merge_axes(self.views, len(self.x.shape) - 1)
        return self.with_views(view if len(view.shape) > 1 else view.with_axis(0) for view in views)
