"""`nbkern.scaled_matmul`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.functions.marked import as_returned, bind, with_operands
from nbkern.ops.functions.roles import EPILOGUE
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.scaled.planner import plan_scaled
from nbkern.ops.gemm.scaling import ScaledKeywords, apply_scales
from nbkern.ops.scale_blocks import hashable_block

_SCALED = Operation("scaled_matmul", ("a", "b"), with_operands(plan_scaled), ScaledKeywords, takes_packed=("b",))


def scaled_matmul(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    block_a: tuple[int | None, int | None] | None = None,
    block_b: tuple[int | None, int | None] | None = None,
    bias: Any = None,
    epilogue: Any = None,
    fast_accumulate: bool = False,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """`epilogue((a * scale_a) @ (b * scale_b) + bias)`, for `a` and `b` in FP8 or int8. See `docs/scaled.md`.

    Args:
        a, b: (..., M, K) and (..., K, N), each in float8_e4m3fn, float8_e5m2 or int8. Batch axes broadcast.
        scale_a, scale_b: With no block, a number, a 0-d array, or (..., M, 1) for `a` and (..., 1, N) for `b`. With a
            block, a scale for each block, as `nbkern.quantize` gives them. They may have any layout and any float type
            of 16 bits or more, and count as float32. They may be of any size: a huge one beside a tiny one, or two
            whose product is outside float32's range, give what the formula gives.
        block_a, block_b: The (rows, columns) that share a scale, with None for a whole axis. The last block of an axis
            may be short. A block is never guessed from the scales' shape.
        bias: (..., N).
        epilogue: As for `nbkern.matmul`. It gets the scaled sum with the bias.
        fast_accumulate: Whether FP8 sums may stay in the tensor cores, which keep about 14 bits of them. It has no
            effect with scales that change along K.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        The product, in bfloat16 unless `dtype` or `out` names another float. An FP8 result saturates.
    """
    own, operands = bind(epilogue, EPILOGUE)
    settings = dtype, tf32, config, hashable_block(block_a), hashable_block(block_b), fast_accumulate, apply_scales, own
    operands = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, **operands}
    return as_returned(run(_SCALED, (a, b), out, settings, stream, None, operands), own)
