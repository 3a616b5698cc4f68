"""`nbkern.einsum` and `nbkern.tensordot`.

They have no kernel of their own. `subscripts` gives each axis a mode, `order` pairs the operands, and each step is a
reduction, a map or a GEMM (`folding`, `products`) in one program. An intermediate lies as the next product wants it.

Of NumPy 2.4's own 73 tests of the two functions, none finds a wrong value. 46 pass as they are, and 13 more without
their calls that need `casting="unsafe"`. The other 14 ask for views, `order=`, objects, `longdouble`, an integer `out`
for floats, or another type of exception.
"""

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
    """Sums of products of the operands' elements, as in `numpy.einsum`, with the types of `nbkern.matmul`.

    Implicit results, ellipses, broadcasting, diagonals, 0-d operands and empty axes all work. The sums are regrouped,
    as with NumPy's `optimize=True`, so an infinity among the operands may give an infinity where a plain loop gives
    NaN. `np.einsum` on a `DeviceArray` calls this function; it ignores `optimize=`, and refuses `order=` and
    `casting=`.

    Args:
        subscripts: Such as `"bij,bjk->bik"`. Or, as in NumPy, each operand is followed by a list of integers.
        *operands: Up to 64 arrays, of any framework, in any layout.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`. `config` holds for each matrix product, and
            `nbkern.explain` reports the path and config of the last.

    Returns:
        `out`, or a new C-contiguous array. It is never a view, so `"ii->i"` and `"ij->ji"` copy.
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
    """Sums the products of `a` and `b` over pairs of axes, as `numpy.tensordot` does.

    Args:
        a, b: Arrays of any framework, in any layout, with the types of `nbkern.matmul`.
        axes: How many of the last axes of `a` meet the first of `b`. Or a pair of lists: axes of `a`, and those of `b`
            that they meet.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        `out`, or a new C-contiguous array with the other axes of `a`, and then those of `b`.
    """
    return run(_TENSORDOT, (a, b), out, (read_axes(axes), dtype, tf32, config), stream)
