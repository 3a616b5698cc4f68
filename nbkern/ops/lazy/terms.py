"""A product's arrays by the modes of their axes, cut into chunks that line up."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from nbkern.ops.arrays.contractions.subscripts import Mode, Modes
from nbkern.ops.lazy.workers import task
from nbkern.runtime.moving import to_device, to_host
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand


class Term(NamedTuple):
    array: Any
    modes: Modes  # one for each axis. A length of 1 broadcasts


Terms = Mapping[str, Term]
Chunks = Mapping[Mode, tuple[int, ...]]


def aligned(terms: Terms) -> dict[str, Term]:
    """All as Dask arrays. A mode is cut wherever any of them is, so no chunk grows. Empty chunks are dropped."""
    arrays = {name: it.array if isinstance(it.array, da.Array) else to_host(it.array) for name, it in terms.items()}
    ends: defaultdict[Mode, set[int]] = defaultdict(set)

    def chunks_along(mode: Mode, length: int) -> tuple[int, ...]:
        cuts = sorted({0, length, *(ends[mode] if length != 1 else ())})
        return tuple(end - start for start, end in itertools.pairwise(cuts)) or (0,)

    def chunks_for(name: str, otherwise: str | None = None) -> tuple[Any, ...]:
        axes = zip(terms[name].modes, arrays[name].shape, strict=True)
        return tuple(otherwise if otherwise and not ends[mode] else chunks_along(mode, n) for mode, n in axes)

    # Dask chooses the chunks of a mode that only other arrays have.
    for name, array in sorted(arrays.items(), key=lambda it: not isinstance(it[1], da.Array)):
        if isinstance(array, da.Array):
            chunks = array.chunks
        else:
            chunks = normalize_chunks(chunks_for(name, "auto" if array.size else None), array.shape, dtype=array.dtype)
        for mode, length, own in zip(terms[name].modes, array.shape, chunks, strict=True):
            ends[mode].update(itertools.accumulate(own) if length != 1 else ())
    return {name: Term(_cut(it.array, arrays[name], chunks_for(name), name), it.modes) for name, it in terms.items()}


def _cut(given: Any, array: Any, chunks: tuple[Any, ...], name: str) -> da.Array:
    if not array.size:
        return da.from_array(np.empty(array.shape, array.dtype), chunks)
    if isinstance(array, da.Array):
        return array.rechunk(chunks, method="tasks")
    # A graph passes through the scheduler, which may have no GPU. Each chunk then goes up once, and stays.
    on_host = da.from_array(array, chunks)
    if isinstance(adopt(given, name), DeviceOperand):
        return on_host.map_blocks(task(to_device), token="to_device", meta=on_host._meta)
    return on_host


def chunks_of(terms: Terms) -> Chunks:
    """Of aligned terms."""
    found: dict[Mode, tuple[int, ...]] = {}
    for array, modes in terms.values():
        found |= {mode: own for mode, own in zip(modes, array.chunks, strict=True) if own != (1,) or mode not in found}
    return found
