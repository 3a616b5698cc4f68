"""What `quantize` accepts, and the shape of its scales."""

from __future__ import annotations

import numbers
from typing import Any

from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import LARGEST, DType, bfloat16, float16, float32, float64
from nbkern.plan.layout import Layout
from nbkern.runtime.dtypes import as_dtype

BlockShape = tuple[int | None, int | None]


def check_arrays(x: Layout, dtype: Any, out: Layout | None) -> DType:
    """Gives the values' type."""
    if x.dtype not in (float16, bfloat16, float32, float64):
        raise TypeError(f"x has dtype {x.dtype}; it must be float16, bfloat16, float32 or float64.")
    target = as_dtype(dtype, "dtype")
    if target not in LARGEST:
        raise TypeError(f"dtype is {target}; it must be float8_e4m3fn, float8_e5m2 or int8.")
    if max(x.shape, default=0) > MAX_LENGTH:
        raise ValueError(f"x has shape {x.shape}; no axis may be longer than {MAX_LENGTH:,}, so reshape it.")
    if out and out.dtype != target:
        raise TypeError(f"out has dtype {out.dtype}; it must be {target}, as dtype says.")
    if out and out.shape != x.shape:
        raise ValueError(f"out has shape {out.shape}; it must have x's, {x.shape}.")
    return target


def read_block(block: Any, shape: tuple[int, ...]) -> BlockShape:
    def is_length(it: Any) -> bool:
        return it is None or (isinstance(it, numbers.Integral) and not isinstance(it, bool) and int(it) > 0)

    if not (isinstance(block, tuple | list) and len(block) == 2 and all(map(is_length, block))):
        raise ValueError(
            f"block is {block!r:.200}; it must be (rows, columns), each a positive integer or None for the whole axis."
        )
    if len(shape) < 2:
        raise ValueError(f"x has shape {shape}, and a block needs two axes; pass x.reshape(1, -1), or block=None.")
    rows, columns = (None if it is None else int(it) for it in block)
    return rows, columns


def scales_shape(shape: tuple[int, ...], block: BlockShape) -> tuple[int, ...]:
    """A whole axis is one block even if it is empty."""
    counts = (ceil_div(length, size) if size else 1 for length, size in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)
