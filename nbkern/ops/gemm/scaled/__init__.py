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
    """`epilogue((a * scale_a) @ (b * scale_b) + bias)`, for `a` and `b` in FP8 or int8. It is bfloat16 by default.

    Args:
        a, b: (..., M, K) and (..., K, N), in float8_e4m3fn, float8_e5m2 or int8.
        scale_a, scale_b: With no block: a scalar, (..., M, 1) for `a` or (..., 1, N) for `b`. With one: a scale for
            each block, as `quantize` gives them.
        block_a, block_b: The (rows, columns) that share a scale, with None for a whole axis.
        bias: (..., N).
        epilogue: As for `matmul`. It gets the scaled sum with the bias.
        fast_accumulate: Whether FP8 sums may stay in the tensor cores, which keep about 14 bits of them.

    The other keywords are `matmul`'s.
    """
    own, operands = bind(epilogue, EPILOGUE)
    settings = dtype, tf32, config, hashable_block(block_a), hashable_block(block_b), fast_accumulate, apply_scales, own
    operands = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, **operands}
    return as_returned(run(_SCALED, (a, b), out, settings, stream, None, operands), own)
