"""Checks an attention call's keywords."""

from __future__ import annotations

import contextlib
import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbkern.ops.flags import read_flag
from nbkern.ops.functions.marked import Binding
from nbkern.plan.arithmetic import is_integer
from nbkern.plan.dtypes import float64
from nbkern.plan.program import Request

Window = tuple[int | None, int | None]


class AttentionKeywords(NamedTuple):
    """As the user gave them."""

    scale: Any
    window: Any
    softcap: Any
    score_mod: Binding | None
    is_causal: Any
    causal_align: Any
    layout: Any
    return_lse: Any
    shares_values: bool = False  # v is a view of the first columns of k
    deterministic: Any = False  # this and the rest are the backward pass's
    renormalize: Any = False
    return_grad_mask: Any = False
    return_grad_sinks: Any = False
    return_grad_operands: Any = ()


@dataclass(frozen=True)
class Settings:
    window: Window  # causality is a right bound of 0
    causal_align: str | None
    scale: float | None
    softcap: float | None
    return_lse: bool
    layout: str
    score_mod: Binding | None = None

    @classmethod
    def of(cls, request: Request) -> Settings:
        given, scalars, dtype = request.settings, dict(request.scalars), request.named["q"].dtype
        is_causal, return_lse = read_flag(given.is_causal, "is_causal"), read_flag(given.return_lse, "return_lse")
        layout, causal_align = given.layout, given.causal_align
        scale, softcap = scalars.get("scale", given.scale), scalars.get("softcap", given.softcap)
        for name, value, choices in (
            ("layout", layout, ("bhsd", "bshd")),
            ("causal_align", causal_align, ("top_left", "bottom_right", None)),
        ):
            if not isinstance(value, str | None) or value not in choices:
                raise ValueError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}.")
        left, right = _bounds(given.window)
        limits = np.finfo(np.float64 if dtype == float64 else np.float32)  # `dtype` is yet to be checked
        if scale is not None and not abs(_as_float(scale)) <= float(limits.max):
            raise ValueError(
                f"scale is {scale!r}; it must be a number that is finite in {limits.dtype}, or None for 1 / sqrt(dim)."
            )
        if softcap is not None and not float(limits.tiny) <= _as_float(softcap) <= float(limits.max):
            raise ValueError(
                f"softcap is {softcap!r}; it must be a positive number in the range of {limits.dtype}, "
                "or None for no cap."
            )
        scale, softcap = (None if value is None else _as_float(value) for value in (scale, softcap))
        if scale and softcap and abs(scale) / softcap > float(limits.max):
            raise ValueError(f"softcap is {softcap!r}; it must leave scale / softcap finite in {limits.dtype}.")
        window = left, 0 if is_causal else right
        return cls(window, causal_align, scale, softcap, return_lse, layout, given.score_mod)

    @property
    def bottom_right(self) -> bool:
        return self.causal_align == "bottom_right"

    def require_alignment(self, because: str) -> None:
        if self.causal_align is None and (self.window != (None, None) or self.score_mod):
            needs_it = "score_mod" if self.window == (None, None) else "is_causal or window"
            raise ValueError(
                f"causal_align is None, and {needs_it} needs it because {because}. Pass "
                '"top_left" for the diagonal j = i, as in PyTorch, or "bottom_right" for j = i + S - L, as in '
                "FlashAttention and when decoding from a cache."
            )

    def window_within(self, queries: int, keys: int) -> Window:
        """Less the bounds that exclude nothing at these lengths or shorter ones, so that the rest fit in 32 bits."""
        left, right = self.window
        before, after = (keys, queries) if self.bottom_right else (queries, keys)
        return (
            None if left is None or left >= before - 1 else left,
            None if right is None or right >= after - 1 else right,
        )


def _as_float(value: Any) -> float:
    """NaN for what is not a real number."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            return value if isinstance(value, float) else float(value)
    return math.nan


def _bounds(window: Any) -> Window:
    if window is None:
        return None, None
    if not (isinstance(window, tuple) and len(window) == 2 and all(it is None or is_integer(it) for it in window)):
        raise ValueError(f"window is {window!r}; it must be (left, right), each an integer or None.")
    left, right = (None if bound is None else int(bound) for bound in window)
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window is {window!r}; a bound must be 0 or more, or None to leave its side unbounded.")
    return left, right
