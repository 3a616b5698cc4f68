"""The plans of the kernels around a mixture of experts' products."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.dtypes import DType


@dataclass(frozen=True)
class Sort:
    experts: DType

    WARPS = 16


@dataclass(frozen=True)
class Shrink:
    WARPS = 4


@dataclass(frozen=True)
class Combine:
    by_pick: DType
    experts: DType
    shares: DType
    result: DType
    vec: int

    THREADS = 128


@dataclass(frozen=True)
class ShareGradient:
    grad: DType
    by_pick: DType
    experts: DType
    result: DType
    vec: int

    WARPS = 4
