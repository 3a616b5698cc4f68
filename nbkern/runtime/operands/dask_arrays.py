"""Dask's collections, which NumPy would compute whole. No call runs on one."""

import sys
from collections.abc import Callable
from typing import Any

from nbkern.plan.layout import MAX_AXES


class DaskArrayError(TypeError):
    """The functions that can build a graph instead catch it."""


def refuse_dask(array: Any, name: str) -> None:
    is_collection = getattr(sys.modules.get("dask.base"), "is_dask_collection", None)
    if is_collection and _holds(array, is_collection, MAX_AXES):  # which also ends a list that holds itself
        what = "holds a" if isinstance(array, list | tuple) else "is a"
        raise DaskArrayError(
            f"{name} {what} Dask collection. Only matmul, linear, einsum and gemm_topk take Dask arrays; run anything "
            "else on each chunk with map_blocks, or call compute() first."
        )


def _holds(array: Any, is_collection: Callable[[Any], bool], depth: int) -> bool:
    if not isinstance(array, list | tuple):
        return is_collection(array)
    if not depth or {*map(type, array)} <= {float, int, bool, complex}:
        return False
    return any(_holds(it, is_collection, depth - 1) for it in {id(it): it for it in array}.values())
