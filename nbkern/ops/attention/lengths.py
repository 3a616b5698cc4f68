"""Checks `kv_lengths` and the offsets of sequences: their form always, and their values where they are on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.ops.attention.settings import Settings
from nbkern.ops.attention.shapes import Sizes
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import int32, int64
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import Request

OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")
_NAMES = (*OFFSETS, "kv_lengths")


def check_lengths(inputs: Mapping[str, Layout], sizes: Sizes) -> None:
    for name in _NAMES:
        # An empty list becomes float64.
        if name in inputs and inputs[name].size and inputs[name].dtype not in (int32, int64):
            raise TypeError(f"{name} has dtype {inputs[name].dtype}; it must be int32 or int64.")
    lengths = inputs.get("kv_lengths")
    if OFFSETS[0] in inputs:
        sequences = _count_sequences(inputs["cu_seqlens_q"].shape, inputs["cu_seqlens_k"].shape, sizes.heads)
        if lengths and lengths.shape != (sequences,):
            raise ValueError(
                f"kv_lengths has shape {lengths.shape}; it needs a count for each sequence, ({sequences},)."
            )
    # With fewer axes than the batch, it would be a guess which of them they are.
    elif lengths and not (len(lengths.shape) in (0, len(sizes.batch)) and broadcasts(lengths.shape, sizes.batch)):
        raise ValueError(
            f"kv_lengths has shape {lengths.shape}; it needs a count for each batch entry, {sizes.batch}, "
            "or one for all."
        )


def _count_sequences(of_queries: tuple[int, ...], of_keys: tuple[int, ...], heads: int) -> int:
    if of_queries != of_keys or len(of_queries) != 1 or not of_queries[0]:
        raise ValueError(
            f"cu_seqlens_q has shape {of_queries} and cu_seqlens_k {of_keys}; both must be (sequences + 1,)."
        )
    sequences = of_queries[0] - 1
    if sequences * heads > MAX_LENGTH:
        raise ValueError(
            f"cu_seqlens_q gives {sequences:,} sequences of {heads:,} heads; their product can be {MAX_LENGTH:,} at "
            "most. Split the call."
        )
    return sequences


def check_host_lengths(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if on_host.keys().isdisjoint(_NAMES):
        return
    inputs = request.named
    sizes = Sizes.of(inputs, Settings.of(request).layout)
    check_lengths(inputs, sizes)
    for name, total in zip(OFFSETS, (sizes.queries, sizes.keys), strict=True):
        if name in on_host:
            _check_offsets(name, on_host[name], total)
    if (lengths := on_host.get("kv_lengths")) is not None:
        slots = np.diff(on_host["cu_seqlens_k"]) if "cu_seqlens_k" in on_host else np.full(lengths.shape, sizes.keys)
        if len(wrong := np.argwhere((lengths < 0) | (lengths > slots))):
            at = tuple(wrong[0].tolist())
            raise ValueError(
                f"kv_lengths{list(at) or ''} is {lengths[at]}; it must be from 0 to {slots[at]}, the keys that k has "
                "for it."
            )


def _check_offsets(name: str, offsets: NDArray[Any], total: int) -> None:
    if offsets[0] != 0:
        raise ValueError(f"{name} starts at {offsets[0]}; it must be 0, then the running total of the lengths.")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0] + 1
        raise ValueError(
            f"{name}[{at}] is {offsets[at]}, after {offsets[at - 1]}; as a running total it must never decrease."
        )
    if offsets[-1] > total:
        raise ValueError(f"{name} ends at {offsets[-1]}; it can end at {total} at most, the rows that {name[-1]} has.")
