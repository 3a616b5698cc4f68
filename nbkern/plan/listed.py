"""The host's half of a list of unrelated matrices, which reaches a kernel as tables among its parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.program import table_argument
from nbkern.plan.strided import StridedAccess
from nbkern.plan.view import View

ENTRIES = 256  # of one launch. A product's take 116 bytes each, and a kernel's parameters 32,764 at most

Item = TypeVar("Item")


def by_launch(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[first : first + ENTRIES] for first in range(0, len(items), ENTRIES))


def matrices_argument(matrices: Iterable[View]) -> dict[str, Any]:
    """The launch argument for a `ListedMatrices`."""
    return {"table": table_argument([StridedAccess(it.dtype, batch_axes=0).argument(it) for it in matrices])}


def tiles_argument(matrices: Sequence[View], rows: int, columns: int) -> dict[str, Any]:
    """The launch argument for the `ListedTiles` of matrices that are not empty."""
    across = [ceil_div(it.shape[1], columns) for it in matrices]
    counts = (ceil_div(it.shape[0], rows) * width for it, width in zip(matrices, across, strict=True))
    *firsts, count = itertools.accumulate(counts, initial=0)
    grids = [{"first": first, "across": divisor(width)} for first, width in zip(firsts, across, strict=True)]
    return {"grids": table_argument(grids), "entries": len(matrices), "count": count}
