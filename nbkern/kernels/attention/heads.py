"""Numbers that belong to a head: an FP8 cache's scales, and sinks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.kernels.reductions import exp, larger
from nbkern.tile import convert, float32, int32, int64, select
from nbkern.tile.experimental import POINTER, DType, Parameter, Scalar, elements


@dataclass(frozen=True)
class PerHead:
    """A kernel parameter, filled by `ops.attention.heads.per_head_argument`: an array, or else one number."""

    dtype: DType = float32
    pointer: Scalar = Parameter(POINTER)
    stride: Scalar = Parameter(int64)
    count: Scalar = Parameter(int32)
    number: Scalar = Parameter(float32)

    def of(self, head: Scalar, dtype: DType = float32) -> Scalar:
        (value,) = elements.load(self.pointer + head * self.stride, self.dtype, 1, head < self.count)
        return select(head < self.count, convert(value, dtype), convert(self.number, dtype))


def with_sink(reference: Scalar, total: Scalar, sink: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """A row's reference and total once that score has joined them, and the share that is left to its keys."""
    top = larger(select(total == 0, -math.inf, reference), sink)
    base = select(top == -math.inf, 0.0, top)
    of_keys = select(total == 0, 0.0, total * exp(reference - base))
    total = of_keys + exp(sink - base)
    return top, total, select(total == 0, 0.0, of_keys / total)
