"""What `linear_cross_entropy` refuses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkern.launch.entry import is_number
from nbkern.ops.rowwise.arrays import FLOATS, check_count, check_dtype
from nbkern.plan.dtypes import int32, int64
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.plan.view import View


class LossKeywords(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    tf32: Any
    wanted: tuple[bool, ...] = ()  # of the gradients
    shard: tuple[int, ...] = ()  # where the weight is a shard: its first class, and the number of all
    dtype: None = None
    config: None = None

    def classes_of(self, weight: Layout | View) -> tuple[int, ...]:
        """Its first, and the number of all."""
        return self.shard or (0, weight.shape[0])


def check(request: Request) -> None:
    given, keywords = request.named, request.settings
    x, weight, targets, bias = given["x"], given["weight"], given["targets"], given.get("bias")
    if len(weight.shape) != 2 or not weight.shape[0] or x.shape[1:] != weight.shape[1:]:
        raise ValueError(f"weight has shape {weight.shape}; it must be (classes, {x.shape[-1]}), with some classes.")
    check_dtype("targets", targets, (int32, int64))
    if bias:
        check_dtype("bias", bias, FLOATS)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {bias.shape}; it must be {weight.shape[:1]}.")
    check_count("x", x, x.shape[0], "rows")
    for count, what in zip(weight.shape, ("classes", "terms"), strict=True):
        check_count("weight", weight, count, what)
    if keywords.reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {keywords.reduction!r}; it must be "mean", "sum" or "none".')
    if not (isinstance(keywords.ignore_index, int) and abs(keywords.ignore_index) < 2**63):
        raise TypeError(f"ignore_index is {keywords.ignore_index!r}; it must be an integer of 64 bits.")
    if not (is_number(keywords.label_smoothing) and 0 <= keywords.label_smoothing <= 1):
        raise ValueError(f"label_smoothing is {keywords.label_smoothing!r}; it must be from 0 to 1.")
    if keywords.softcap is not None and not (is_number(keywords.softcap) and 0 < keywords.softcap < math.inf):
        raise ValueError(f"softcap is {keywords.softcap!r}; it must be positive and finite, or None.")


def check_host_targets(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    if (targets := on_host.get("targets")) is not None:
        check(request)
        classes, ignored = request.settings.classes_of(request.named["weight"])[1], request.settings.ignore_index
        if len(wrong := np.flatnonzero(((targets < 0) | (targets >= classes)) & (targets.astype(int) != ignored))):
            allowed = f"from 0 to {classes - 1}, or ignore_index, {ignored}"
            raise ValueError(f"Target {wrong[0]} is {targets[wrong[0]]}; it must be {allowed}.")
