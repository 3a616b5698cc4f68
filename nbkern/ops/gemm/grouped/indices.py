"""Checks a grouped product's shapes, and its sizes and indices where they are on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.plan.traced import most

COUNTS = ("group_sizes", "gather", "scatter")
LONGEST_GATHERED = 2**27  # so that a row of float64 has under 2**31 bytes


def count_rows(inputs: Mapping[str, Layout]) -> int:
    """Of the result, once the shapes are found right."""
    a, b = inputs["a"].shape, inputs["b"].shape
    if len(a) != 2 or len(b) != 3 or a[1] != b[1]:
        raise ValueError(f"a has shape {a} and b {b}; they must be (rows, K) and (groups, K, N).")
    gather = inputs.get("gather")
    if gather and len(gather.shape) != 1:
        raise ValueError(f"gather has shape {gather.shape}; it must have one axis, with a row of a for each result.")
    rows = gather.shape[0] if gather else a[0]
    for name, length, each in (("group_sizes", b[0], "matrix of b"), ("scatter", rows, "row of the result")):
        if name in inputs and inputs[name].shape != (length,):
            raise ValueError(f"{name} has shape {inputs[name].shape}; it must be ({length},): one for each {each}.")
    for name in COUNTS:
        if name in inputs and inputs[name].size and not inputs[name].dtype.is_integer:  # an empty list is float64
            raise TypeError(f"{name} has dtype {inputs[name].dtype}; it must be an integer type.")
    if most(rows, *a, *b) > MAX_LENGTH:
        raise ValueError(f"a has shape {a} and b {b}, for {rows:,} rows; each length can be {MAX_LENGTH:,} at most.")
    if gather and a[1] > LONGEST_GATHERED:
        raise ValueError(f"a has shape {a}; with gather, K can be {LONGEST_GATHERED:,} at most.")
    return rows


def check_host_values(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    inputs = request.named
    rows = count_rows(inputs)
    ends = {"group_sizes": rows + 1, "gather": inputs["a"].shape[0], "scatter": rows}
    for name in COUNTS:
        if name in on_host and (wrong := np.flatnonzero((on_host[name] < 0) | (on_host[name] >= ends[name]))).size:
            raise ValueError(
                f"{name}[{wrong[0]}] is {on_host[name][wrong[0]]}; it must be 0 or more, and less than {ends[name]}."
            )
    if "group_sizes" in on_host and (total := int(on_host["group_sizes"].sum())) > rows:
        raise ValueError(f"group_sizes add up to {total}; there are {rows} rows.")
    if "scatter" in on_host and (repeated := np.flatnonzero(np.bincount(on_host["scatter"].astype(np.intp)) > 1)).size:
        raise ValueError(f"scatter names row {repeated[0]} more than once; each row of the result has one source.")
