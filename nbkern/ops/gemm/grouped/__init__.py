"""`nbkern.grouped_matmul`."""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.functions.marked import as_returned, bind, with_operands
from nbkern.ops.functions.roles import EPILOGUE
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.grouped.indices import check_host_values
from nbkern.ops.gemm.grouped.planner import plan_grouped
from nbkern.ops.gemm.scaling import ScaledKeywords, apply_scales
from nbkern.ops.layers.functions import linear
from nbkern.ops.scale_blocks import hashable_block

_GROUPED = Operation(
    "grouped_matmul",
    ("a", "b", "group_sizes"),
    with_operands(plan_grouped),
    ScaledKeywords,
    check_values=check_host_values,
    updates_out=True,
    takes_packed=("b",),
)


def grouped_matmul(
    a: Any,
    b: Any,
    group_sizes: Any,
    *,
    gather: Any = None,
    scatter: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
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
    """Multiplies each group of rows by its own matrix: `out[scatter[r]] = a[gather[r]] @ b[group of r]`.

    There are R rows, which is `len(gather)` or else `len(a)`. Without scales, the types are the real ones of
    `nbkern.matmul`. With them, they are those of `nbkern.scaled_matmul`.

    Sizes and indices may have any integer type, and int32 and int64 are read in place. On the host, bad ones raise
    `ValueError`. On the device they cannot be checked, and are handled so:

    - A negative size counts as 0, and the groups end at row R.
    - A row whose `gather` is out of range reads as zeros.
    - A row whose `scatter` is out of range is not stored. If `scatter` repeats, each element comes from one of those
      rows.

    Args:
        a: (rows, K).
        b: (groups, K, N). It may be a transposed `nbkern.PackedWeight`, but then takes no scales and no 8-bit `a`.
        group_sizes: (groups,), each group's count of rows.
        gather: (R,) rows of `a`, which may repeat. By default all of them, in order.
        scatter: (R,) rows of the result, which must not repeat.
        scale_a: As for `nbkern.scaled_matmul`, for `a` before it is gathered.
        scale_b: Likewise, with a leading group axis. Or (groups,), for one scale each.
        bias: (groups, N), or (N,) for all groups.
        epilogue: As for `nbkern.matmul`. Its `PerRow` and `PerElement` operands are indexed by r, and a `PerColumn` one
            is like `bias`. It may return several results, which are all scattered, but no reduction.
        block_a, block_b, fast_accumulate, out, dtype, tf32, config, stream: As for `nbkern.scaled_matmul`.

    Returns:
        (R, N). Rows that no group writes are untouched in `out`. In a new result they are zero, which takes a second,
        small launch.
    """
    first = apply_scales if scale_a is not None or scale_b is not None else None if bias is None else linear(None)
    own, operands = bind(epilogue, EPILOGUE)
    settings = dtype, tf32, config, hashable_block(block_a), hashable_block(block_b), fast_accumulate, first, own
    indices = {"gather": gather, "scatter": scatter}
    operands = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, **operands}
    return as_returned(run(_GROUPED, (a, b, group_sizes), out, settings, stream, indices, operands), own)
