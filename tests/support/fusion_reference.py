"""The fused products in float64, each with a bound on what the type of its sums can lose."""

import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * _erfc(-x / 2**0.5),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


@dataclass(frozen=True)
class Bounded:
    """A kernel's unrounded value may lie `slack` from `value`."""

    value: np.ndarray
    slack: np.ndarray
    sum_dtype: type
    is_reduced: bool = False

    @property
    def eps(self):
        return float(np.finfo(self.sum_dtype).eps)

    def sum(self, axis):
        lost = (4 + self.value.shape[axis] ** 0.5) * self.eps * np.abs(self.value)
        return Bounded(self.value.sum(axis), (self.slack + lost).sum(axis), self.sum_dtype, True)

    def max(self, axis):
        slack = self.slack.max(axis, initial=0, where=np.isfinite(self.value))
        return Bounded(self.value.max(axis, initial=-np.inf), slack, self.sum_dtype, True)


def wide(x):
    """An operand that is left out adds nothing."""
    return np.asarray(0 if x is None else x).astype(np.float64)


def product(a, b, tf32=False):
    sum_dtype = np.float64 if np.float64 in (a.dtype, b.dtype) else np.float32
    lost = 2.0**-10 if tf32 else (4 + a.shape[-1] ** 0.5) * float(np.finfo(sum_dtype).eps)
    return Bounded(wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b)) * lost, sum_dtype)


def mapped(formula, *inputs):
    """The formula is tried at the ends of each input's range, and may add a few roundings of values near 1."""
    value = formula(*(x.value for x in inputs))
    corners = itertools.product(*((x.value - x.slack, x.value + x.slack) for x in inputs))
    moved = np.max([np.abs(formula(*corner) - value) for corner in corners], axis=0)
    return Bounded(value, moved + 16 * inputs[0].eps * (1 + np.abs(value)), inputs[0].sum_dtype)


def product_after(formula, a, b, tf32=False):
    """Of formula(a), rounded to a's type. An element close to a tie may round either way."""
    new = mapped(formula, Bounded(wide(a), np.zeros(a.shape), np.float64 if a.dtype == np.float64 else np.float32))
    low, nearest, high = ((new.value + side * new.slack).astype(a.dtype) for side in (-1, 0, 1))
    result = product(nearest, b, tf32)
    return Bounded(result.value, result.slack + (wide(high) - wide(low)) @ np.abs(wide(b)), result.sum_dtype)


def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, bias=None, activation=None, tf32=False):
    addend = wide(bias) + (beta * wide(c) if beta else 0)
    return mapped(lambda acc: ACTIVATIONS[activation](alpha * acc + addend), product(a, b, tf32))


def linear(x, weight, bias=None, *, activation=None, residual=None, tf32=False):
    return mapped(lambda acc: ACTIVATIONS[activation](acc + wide(bias)) + wide(residual), product(x, weight.T, tf32))


def gated_linear(x, gate_weight, up_weight, *, activation="silu", tf32=False):
    gate = mapped(ACTIVATIONS[activation], product(x, gate_weight.T, tf32))
    return mapped(np.multiply, gate, product(x, up_weight.T, tf32))


_DISTANCE_STEPS = {"bfloat16": 1 / 736, "float16": 1 / 3712}  # a score may lose half of one, and so may the total


def gemm_softmax(a, b, *, scale=1.0, bias=None, tf32=False):
    acc = product(a, b, tf32)
    scores = scale * acc.value + wide(bias)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    moved = np.where(scores > -np.inf, abs(scale) * acc.slack + 4 * acc.eps * np.abs(scores), 0)
    lost = np.expm1(2 * moved.max(-1, keepdims=True, initial=0)) + (16 + scores.shape[-1] ** 0.5) * acc.eps
    lost += _DISTANCE_STEPS.get(a.dtype.name, 0)
    return Bounded(weights, weights * lost + np.finfo(acc.sum_dtype).tiny * (scores > -np.inf), acc.sum_dtype)


def standardised(hidden, eps=1e-5, norm="layer"):
    """The rows, and the spread that each was divided by."""
    centred = hidden - hidden.mean(-1, keepdims=True) * (norm == "layer")
    spread = np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    return centred / spread, spread


def gemm_layernorm_gemm(
    a, b0, gamma, beta, b1, *, bias0=None, bias1=None, residual=None, return_hidden=False, tf32=False, **norm
):
    """Each term of the second product may be rounded to the input type a few times. Those errors add as squares."""
    acc = product(a, b0, tf32)
    value = acc.value + wide(bias0) + wide(residual)
    hidden = Bounded(value, acc.slack + 2 * acc.eps * (np.abs(value) + np.abs(wide(bias0))), acc.sum_dtype)
    rows, spread = standardised(hidden.value, **norm)
    result = product((rows * wide(gamma) + wide(beta)).astype(np.float64), b1)
    rounding = 2.0**-10 if tf32 else float(ml_dtypes.finfo(a.dtype).eps)
    sizes = (np.abs(hidden.value) / spread + np.abs(rows)) * np.abs(wide(gamma)) + np.abs(wide(beta))
    terms = 1.5 * rounding * sizes + hidden.slack / spread * np.abs(wide(gamma))
    summing = (4 + len(gamma) ** 0.5) * acc.eps * (sizes @ np.abs(wide(b1)) + np.abs(wide(bias1)))
    result = Bounded(result.value + wide(bias1), np.sqrt(terms**2 @ wide(b1) ** 2) + summing, acc.sum_dtype)
    return (result, hidden) if return_hidden else result


def unfused_layernorm_chain(a, b0, gamma, beta, b1, residual=None):
    """As PyTorch's three kernels: each works in float32, and rounds its result."""
    dtype = a.dtype
    a, b0, gamma, beta, b1, residual = (wide(x).astype(np.float32) for x in (a, b0, gamma, beta, b1, residual))
    rows, _ = standardised((_product_in_order(a, b0) + residual).astype(dtype).astype(np.float32))
    return _product_in_order((rows * gamma + beta).astype(dtype).astype(np.float32), b1).astype(dtype)


def _product_in_order(a, b):
    """So that its error does not depend on the host's BLAS."""
    return sum(column[:, None] * row for column, row in zip(a.T, b, strict=True))


def assert_within(got, expected, name="the result"):
    assert got.shape == expected.value.shape, name
    limits = ml_dtypes.finfo(got.dtype)
    bound = 0.51 * float(limits.eps) * (np.abs(expected.value) + expected.slack) + expected.slack
    with np.errstate(invalid="ignore"):
        near = np.abs(wide(got) - expected.value) <= bound + float(limits.smallest_subnormal)
    same = (wide(got) == expected.value) | (np.isnan(wide(got)) & np.isnan(expected.value))
    wrong = np.argwhere(~np.where(np.isfinite(expected.value), near, same))
    assert not len(wrong), (
        f"{name}: {len(wrong)} of {got.size} are wrong; at {wrong[0]}: {got[*wrong[0]]}, "
        f"not {expected.value[*wrong[0]]} within {bound[*wrong[0]]:.1e}"
    )
