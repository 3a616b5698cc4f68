"""Checks `kv_lengths` and the offsets of sequences: their form always, and their values where they are on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.ops.attention.heads import SCALES, check_host_scales, check_scales
from nbkern.ops.attention.pages import check_host_table, check_table
from nbkern.ops.attention.settings import Settings
from nbkern.ops.attention.shapes import Sizes
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import int32, int64
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import Request

OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")
_NAMES = (*OFFSETS, "kv_lengths")


def check_lengths(inputs: Mapping[str, Layout], batch: tuple[int, ...], heads: int) -> None:
    check_count_dtypes(inputs, _NAMES)
    if OFFSETS[0] in inputs:
        if ("page_table" in inputs) == (OFFSETS[1] in inputs):
            raise TypeError("cu_seqlens_k must be None if there is a page_table, and only then.")
        shapes = {name: inputs[name].shape for name in OFFSETS if name in inputs}
        batch = (count_sequences(shapes, heads),)
    check_sequences(inputs, batch, may_broadcast=OFFSETS[0] not in inputs)


def check_count_dtypes(inputs: Mapping[str, Layout], names: tuple[str, ...]) -> None:
    for name in names:
        # An empty list becomes float64.
        if name in inputs and inputs[name].size and inputs[name].dtype not in (int32, int64):
            raise TypeError(f"{name} has dtype {inputs[name].dtype}; it must be int32 or int64.")


def check_sequences(inputs: Mapping[str, Layout], batch: tuple[int, ...], may_broadcast: bool) -> None:
    """That `kv_lengths` and `page_table` have an entry for each."""
    lengths = inputs.get("kv_lengths")
    if table := inputs.get("page_table"):
        check_table(table, batch)
        if not lengths:
            raise ValueError("page_table needs kv_lengths, each sequence's count of keys.")
    if lengths and not may_broadcast and lengths.shape != batch:
        raise ValueError(f"kv_lengths has shape {lengths.shape}; it needs a count for each sequence, {batch}.")
    # With fewer axes than the batch, it would be a guess which of them they are.
    if lengths and not (len(lengths.shape) in (0, len(batch)) and broadcasts(lengths.shape, batch)):
        raise ValueError(
            f"kv_lengths has shape {lengths.shape}; it needs a count for each batch entry, {batch}, or one for all."
        )


def count_sequences(shapes: Mapping[str, tuple[int, ...]], heads: int) -> int:
    """From the shapes of one or two arrays of offsets."""
    (name, shape), *others = shapes.items()
    if len(shape) != 1 or not shape[0] or any(other != shape for _, other in others):
        further = "".join(f" and {other_name} {other}" for other_name, other in others)
        raise ValueError(f"{name} has shape {shape}{further}; {'both' if others else 'it'} must be (sequences + 1,).")
    sequences = shape[0] - 1
    if sequences * heads > MAX_LENGTH:
        raise ValueError(
            f"{name} gives {sequences:,} sequences of {heads:,} heads; their product can be {MAX_LENGTH:,} at "
            "most. Split the call."
        )
    return sequences


def check_host_values(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if on_host.keys().isdisjoint((*_NAMES, *SCALES)):
        return
    inputs = request.named
    sizes = Sizes.of(inputs, Settings.of(request).layout)
    check_lengths(inputs, sizes.batch, sizes.heads)
    check_scales(request, inputs["k"].dtype, sizes.key_heads)
    check_host_scales(on_host)
    for name, total in zip(OFFSETS, (sizes.queries, sizes.keys), strict=True):
        if name in on_host:
            check_offsets(name, on_host[name], total, name[-1])
    slots = np.diff(on_host["cu_seqlens_k"]) if "cu_seqlens_k" in on_host else sizes.keys
    check_host_lengths(on_host, 0, slots, sizes.pool, "k")


def check_host_lengths(
    on_host: Mapping[str, NDArray[Any]], fewest: Any, most: Any, pool: tuple[int, int] | None, cache: str
) -> None:
    """The bounds are numbers, or arrays with one for each sequence. The table is checked within the lengths."""
    if (lengths := on_host.get("kv_lengths")) is None:
        return
    lengths, fewest, most = np.broadcast_arrays(lengths, fewest, most)
    if len(wrong := np.argwhere((lengths < fewest) | (lengths > most))):
        at = tuple(wrong[0].tolist())
        room = "a row of page_table has pages for" if pool else f"{cache} has for it"
        raise ValueError(
            f"kv_lengths{list(at) or ''} is {lengths[at]}; it must be from {fewest[at]} to {most[at]}, the keys that "
            f"{room}."
        )
    if pool and "page_table" in on_host:
        check_host_table(on_host["page_table"], lengths, *pool)


def check_offsets(name: str, offsets: NDArray[Any], total: int, rows: str) -> None:
    if offsets[0] != 0:
        raise ValueError(f"{name} starts at {offsets[0]}; it must be 0, then the running total of the lengths.")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0] + 1
        raise ValueError(
            f"{name}[{at}] is {offsets[at]}, after {offsets[at - 1]}; as a running total it must never decrease."
        )
    if offsets[-1] > total:
        raise ValueError(f"{name} ends at {offsets[-1]}; it can end at {total} at most, the rows that {rows} has.")
