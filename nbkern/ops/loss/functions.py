"""The epilogues of a cross-entropy's products."""

from __future__ import annotations

import math

from nbkern.fast import exp, fma
from nbkern.ops.functions.roles import ColumnSum, PerColumn, PerElement, PerRow, Scalar
from nbkern.ops.layers.functions import epilogue, plus, times_plus
from nbkern.plan.derivatives import slopes


def _logit(total: float, bias: float | None, cap: float | None, inverse_cap: float | None) -> float:
    if cap is None or inverse_cap is None:
        return plus(total, bias)
    return cap * math.tanh(plus(total, bias) * inverse_cap)


_logit_and_slope = slopes(_logit, (0,))


def _share(is_target: bool, floor: float | None, peak: float) -> float:
    """A class's, of the wanted distribution."""
    return plus(peak if is_target else 0.0, floor)


@epilogue
def statistics(
    total: float,
    label: PerRow,
    number: PerColumn,
    bias: PerColumn | None,
    cap: Scalar | None,
    inverse_cap: Scalar | None,
    floor: Scalar | None,
    peak: Scalar,
) -> tuple[float, float]:
    """The logit, and its term of the expected one. With no smoothing, another class's -inf adds nothing."""
    logit = _logit(total, bias, cap, inverse_cap)
    if floor is None:
        return logit, logit if label == number else 0.0
    return logit, logit * _share(label == number, floor, peak)


def _gradient(logit: float, top: float, inverse: float, share: float, factor: float) -> float:
    return 0.0 if factor == 0 else fma(exp(min(logit - top, 0.0)), inverse, -share) * factor


@epilogue
def gradient(
    total: float,
    label: PerRow,
    number: PerColumn,
    bias: PerColumn | None,
    cap: Scalar | None,
    inverse_cap: Scalar | None,
    floor: Scalar | None,
    peak: Scalar,
    top: PerRow,
    inverse: PerRow,
    factor: PerRow,
) -> float:
    logit, slope = _logit_and_slope(total, bias, cap, inverse_cap)
    return _gradient(logit, top, inverse, _share(label == number, floor, peak), factor) * slope


@epilogue
def also_summed(value: float, scale: Scalar) -> tuple[PerElement, ColumnSum]:
    return value, value * scale


@epilogue
def scaled(total: float, scale: Scalar, so_far: PerElement | None = None) -> float:
    return times_plus(total, scale, so_far)
