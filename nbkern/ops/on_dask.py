"""The way from a public function to its twin for Dask arrays, which imports Dask."""

from __future__ import annotations

import functools
from typing import Any

from nbkern.runtime.late_imports import importing
from nbkern.runtime.operands.dask_arrays import DaskArrayError

__all__ = ["DaskArrayError", "lazy"]


@functools.cache
def lazy() -> Any:
    with importing:
        from nbkern.ops import lazy

    return lazy
