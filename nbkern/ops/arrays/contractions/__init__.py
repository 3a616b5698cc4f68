"""`nbkern.einsum` and `nbkern.tensordot`."""

from __future__ import annotations

import functools
from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays.contractions.planner import Keywords, plan_einsum, plan_tensordot
from nbkern.ops.arrays.contractions.subscripts import read_axes, read_sublists
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.on_dask import DaskArrayError, lazy

_MOST_OPERANDS = 64  # the search for an order grows with the cube

_TENSORDOT = Operation("tensordot", ("a", "b"), plan_tensordot, Keywords)


@functools.lru_cache(64)
def _einsum_of(count: int) -> Operation:
    if count > _MOST_OPERANDS:
        raise ValueError(f"einsum was given {count:,} operands, and {_MOST_OPERANDS} is the most.")
    return Operation("einsum", tuple(f"operands[{at}]" for at in range(count)), plan_einsum, Keywords)


def einsum(
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """Sums of products of the operands' elements, as `numpy.einsum` means them, with the types of `matmul`.

    Args:
        subscripts: Such as `"bij,bjk->bik"`. Or, as in NumPy, each operand is followed by a list of integers.
        operands: Any framework's arrays, in any layout. They are contracted in pairs, in an order that saves work.
        out, dtype, tf32, config, stream: As for `matmul`. `config` holds for each matrix product.

    Returns:
        `out`, or a new C-contiguous array of the same kind as the operands. It is never a view.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = read_sublists((subscripts, *operands))
    try:
        return run(_einsum_of(len(operands)), operands, out, (subscripts, dtype, tf32, config), stream)
    except DaskArrayError:
        pass
    return lazy().einsum(subscripts, operands, out, dtype, tf32, config, stream)


def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """Sums the products of `a` and `b` over pairs of axes, as `numpy.tensordot` does, with the types of `matmul`.

    Args:
        a, b: Any framework's arrays, in any layout.
        axes: How many of `a`'s last axes meet `b`'s first. Or a pair: axes of `a`, and those of `b` that they meet.
        out, dtype, tf32, config, stream: As for `matmul`.

    Returns:
        `out`, or a new C-contiguous array with the other axes of `a`, and then those of `b`.
    """
    return run(_TENSORDOT, (a, b), out, (read_axes(axes), dtype, tf32, config), stream)
