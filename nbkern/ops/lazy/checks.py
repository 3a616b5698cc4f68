"""Refuses a bad call while its graph is built, with no device, by planning it for stand-ins."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
import numpy as np

from nbkern.launch.long_way import Checked
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.topk.planner import MOST_K
from nbkern.plan.layout import Layout
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.packed import PackedArray
from nbkern.runtime.options import current_overrides, overriding


def check_keywords(out: Any, stream: Any, config: Any = None) -> None:
    if out is not None:
        raise TypeError("out cannot go with a Dask array; the result is lazy, and its store() fills an array.")
    if stream is not None:
        raise TypeError("stream cannot go with a Dask array; each worker has its own GPU and streams.")
    if not isinstance(config, GemmConfig | None):  # whether it fits is for each worker's card to say
        raise TypeError(f"config is {config!r}; it must be an nbkern.GemmConfig or None.")
    chosen = current_overrides()
    if chosen.plan_only or chosen.note_kernel or chosen.recording:
        raise TypeError(
            "explain, precompile and capture take no Dask array; give them one chunk, or call them in map_blocks."
        )


def check_call(call: Callable[[Mapping[str, Any]], Any], arrays: Mapping[str, Any]) -> dict[str, Layout]:
    """Raises what `call` would on whole arrays, but for the limits on sizes, which hold for each task.

    Gives each array's shape and type.
    """
    layouts = {name: _layout_of(array, name) for name, array in arrays.items()}
    # These are equal where the lengths are, and compare alike with 0, 1 and any k.
    long = sorted({length for it in layouts.values() for length in it.shape if length > MOST_K})
    with contextlib.suppress(ValueError):  # whose message must give the true lengths
        _plan(call, layouts, {length: MOST_K + 1 + place for place, length in enumerate(long)})
        return layouts
    _plan(call, layouts, {})
    return layouts


def _layout_of(array: Any, name: str) -> Layout:
    if isinstance(array, PackedArray):
        raise TypeError(f"{name} is a PackedWeight, which cannot travel to workers; pack it there, in map_blocks.")
    if not isinstance(array, da.Array):
        return adopt(array, name).layout
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has shape {array.shape}; call its compute_chunk_sizes() first.")
    return Layout.contiguous(tuple(map(int, array.shape)), adopt(array._meta, name).layout.dtype)


def _plan(call: Callable[[Mapping[str, Any]], Any], layouts: Mapping[str, Layout], shorter: Mapping[int, int]) -> None:
    stand_ins = {
        name: np.broadcast_to(np.zeros((), it.dtype.numpy), [shorter.get(length, length) for length in it.shape])
        for name, it in layouts.items()
    }
    with overriding(check_only=True, device="emulator", memory_limit=None), contextlib.suppress(Checked):
        call(stand_ins)
