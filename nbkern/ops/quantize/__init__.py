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
    """Rounds `x` to 8-bit values, with a float32 scale for each block. A number is then `value * scale`.

    A scale is its block's largest magnitude over the type's largest value. A value is `x / scale`, divided in float32
    (float64 for float64) and rounded to the nearest finite value, with ties to even. So for a finite block, FP8 values
    have the bits of PyTorch's `(x.float() / scale).to(dtype)`. No bit depends on the layout or the GPU. These blocks
    are special, and affect no others:

    - A block of zeros, or an empty one, has a scale of 1.
    - A block with a NaN or an infinity has a scale of NaN, and values that are all NaN, or all 0 in int8. To saturate
      an infinity would hide an overflow.
    - A scale that would be subnormal is 2⁻¹²⁶, so the values may round to zero.
    - A scale that would overflow, which takes a float64 `x`, is the largest float32, and the values saturate.

    Args:
        x: (..., R, C) in float16, bfloat16, float32 or float64, in any layout.
        dtype: float8_e4m3fn, float8_e5m2 or int8, whose largest values are 448, 57,344 and 127.
        block: (rows, columns) over the last two axes, with None for a whole axis. The last block of an axis may be
            short. With no block, one scale serves all of `x`.
        out: An array to fill with the values. It may overlap `x`, and may be column-major at no further cost.
        stream: As for `nbkern.matmul`.

    Returns:
        `(values, scales)`. The scales are always new, and are (..., ceil(R / rows), ceil(C / columns)), or 0-d with no
        block.
    """
    if isinstance(out, tuple):
        raise TypeError("out is a tuple; it must be one array, for the values. The scales are always a new one.")
    return run(_QUANTIZE, (x,), out, (dtype, hashable_block(block)), stream)
