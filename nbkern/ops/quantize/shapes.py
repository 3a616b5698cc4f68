"""What `quantize` accepts."""

from __future__ import annotations

from typing import Any

from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import LARGEST, DType, bfloat16, float16, float32, float64
from nbkern.plan.layout import Layout
from nbkern.runtime.dtypes import as_dtype


def target_dtype(x: Layout, dtype: Any) -> DType:
    """The values' type, once both arguments are checked."""
    if x.dtype not in (float16, bfloat16, float32, float64):
        raise TypeError(f"x has dtype {x.dtype}; it must be float16, bfloat16, float32 or float64.")
    target = as_dtype(dtype, "dtype")
    if target not in LARGEST:
        raise TypeError(f"dtype is {target}; it must be float8_e4m3fn, float8_e5m2 or int8.")
    if max(x.shape, default=0) > MAX_LENGTH:
        raise ValueError(f"x has shape {x.shape}; no axis may be longer than {MAX_LENGTH:,}, so reshape it.")
    return target
