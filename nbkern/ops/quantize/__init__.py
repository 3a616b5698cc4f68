"""`nbkern.quantize`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.quantize.planner import plan_quantize
from nbkern.ops.scale_blocks import hashable_block

_QUANTIZE = Operation("quantize", ("x",), plan_quantize)


def quantize(
    x: Any, dtype: Any, *, block: tuple[int | None, int | None] | None = None, out: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """Rounds `x` to 8-bit values, with a scale for each block: a number is then `value * scale`.

    A scale is its block's largest magnitude over the type's largest value, and 1 for a block of zeros. A value is
    `x / scale`, rounded to the nearest that is finite. A block that holds a NaN or an infinity gets a scale of NaN.

    Args:
        x: An array of float16, bfloat16, float32 or float64.
        dtype: float8_e4m3fn, float8_e5m2 or int8.
        block: (rows, columns) over the last two axes, with None for a whole axis. The last block of an axis may be
            short. With no block, one scale serves all of `x`.
        out: An array of `x`'s shape and of `dtype`, to fill with the values. It may be strided, or overlap `x`.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        `(values, scales)`. The scales are float32, and (..., ceil(R / rows), ceil(C / columns)), or 0-d with no block.
    """
    if isinstance(out, tuple):
        raise TypeError("out is a tuple; it must be one array, for the values. The scales are always a new one.")
    return run(_QUANTIZE, (x,), out, (dtype, hashable_block(block)), stream)
