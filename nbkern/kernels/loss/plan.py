"""The plans of the kernels around a cross-entropy's products."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.dtypes import DType

IGNORED, OUT_OF_RANGE = -1, -2  # labels that are no class
THREADS = 1024


@dataclass(frozen=True)
class Label:
    targets: DType


@dataclass(frozen=True)
class Finish:
    dtype: DType


@dataclass(frozen=True)
class Weigh:
    dtype: DType
