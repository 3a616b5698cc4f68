"""`nbkern.matmul_each`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.gemm.each.planner import Keywords, plan_each

MOST_PAIRS = 4096


@functools.lru_cache(256)
def _operation_for(count: int, has_out: bool) -> Operation:
    lists = ("a_list", "b_list", "out")[: 2 + has_out]
    names = tuple(f"{name}[{at}]" for name in lists for at in range(count))
    return Operation("matmul_each", names, plan_each, Keywords, updates=names[2 * count :], takes_lists=True)


def matmul_each(
    a_list: Iterable[Any],
    b_list: Iterable[Any],
    *,
    out: Iterable[Any] | None = None,
    dtype: Any = None,
    stream: Any = None,
) -> list[Any]:
    """`[a @ b for a, b in zip(a_list, b_list)]` in one launch, for matrices that each have their own size.

    Args:
        a_list, b_list: Equally many matrices, from none to 4,096, of any framework and in any layout. Each pair has the
            real types of `nbkern.matmul`.
        out: A list with an array for each product. They may overlap the operands, but not each other.
        dtype, stream: As for `nbkern.matmul`.

    Returns:
        A list of the arrays of `out`, or of new C-contiguous ones.
    """
    lefts = _matrices(a_list, "a_list")
    rights = _matrices(b_list, "b_list", len(lefts))
    outs = () if out is None else _matrices(out, "out", len(lefts))
    if not lefts:
        return []
    operation = _operation_for(len(lefts), out is not None)
    made = run(operation, (*lefts, *rights, *outs), None, (len(lefts), dtype), stream)
    return list(outs or (made if len(lefts) > 1 else [made]))


def _matrices(given: Iterable[Any], name: str, count: int | None = None) -> tuple[Any, ...]:
    try:
        each = iter(given)
    except TypeError:
        raise TypeError(f"{name} is a {type(given).__name__}; it must be a list of matrices.") from None
    matrices = tuple(itertools.islice(each, MOST_PAIRS + 1))
    if len(matrices) > MOST_PAIRS:
        raise ValueError(f"{name} has more than {MOST_PAIRS:,} matrices, which is the most; split the lists.")
    if count not in (None, len(matrices)):
        raise ValueError(f"a_list has length {count} and {name} {len(matrices)}; they must be equally long.")
    return matrices
