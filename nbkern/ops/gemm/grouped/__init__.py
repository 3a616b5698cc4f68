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
    """Multiplies each group of rows by its own matrix, in one launch: `out[scatter[r]] = a[gather[r]] @ b[group of r]`.

    Args:
        a: (rows, K).
        b: (groups, K, N).
        group_sizes: (groups,) counts of rows, on the host or the GPU. Rows past their total are zero in a new result,
            and untouched in `out`.
        gather: (R,) rows of `a`, which may repeat. By default all of them, in order.
        scatter: (R,) rows of the result, which must not repeat.
        scale_a, scale_b: For FP8 and int8, as for `scaled_matmul`. `scale_a` follows `a` before gathering, and
            `scale_b` has a leading group axis.
        bias: (groups, N), or (N,) for all.
        epilogue: As for `matmul`, with no reductions. Its operands' rows go by r, and their batch axis by group.

    The other keywords are `scaled_matmul`'s.
    """
    first = apply_scales if scale_a is not None or scale_b is not None else None if bias is None else linear(None)
    own, operands = bind(epilogue, EPILOGUE)
    settings = dtype, tf32, config, hashable_block(block_a), hashable_block(block_b), fast_accumulate, first, own
    indices = {"gather": gather, "scatter": scatter}
    operands = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, **operands}
    return as_returned(run(_GROUPED, (a, b, group_sizes), out, settings, stream, indices, operands), own)
