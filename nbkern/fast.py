"""Fast arithmetic for kernels and fused functions: the GPU's approximate instructions, and activations built on them.

The errors given here are those in float32. In float64 nothing is approximated. On the host, the functions take numbers
and NumPy arrays, so you can test your own function there.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

__all__ = ["exp", "exp2", "fma", "gelu", "gelu_tanh", "reciprocal", "rsqrt", "sigmoid", "silu", "tanh"]

_LOG2_E = math.log2(math.e)
GELU_RATE, GELU_CUBE = 2 * math.sqrt(2 / math.pi) * _LOG2_E, 0.044715
_ON_HOST: dict[str, Any] = {
    "exp2": np.exp2,
    "reciprocal": lambda x: np.divide(1, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "fma": lambda x, y, z: x * y + z,
    "gelu": lambda x: 0.5 * x * np.vectorize(math.erfc, otypes=[float])(x * -(0.5**0.5)),
}


@functools.singledispatch
def emitter_for(operand: Any) -> Any:
    """The compiler registers its run-time values here."""
    return None


def _instruction(name: str, *operands: Any) -> Any:
    if emit := next(filter(None, map(emitter_for, operands)), None):
        return emit(name, *operands)
    with np.errstate(all="ignore"):
        return _ON_HOST[name](*operands)


def exp2(x: float) -> float:
    """`2 ** x`, within 2 ulp. A subnormal result becomes 0."""
    return _instruction("exp2", x)


def reciprocal(x: float) -> float:
    """`1 / x`, within 1 ulp. A subnormal argument or result counts as 0."""
    return _instruction("reciprocal", x)


def rsqrt(x: float) -> float:
    """`1 / sqrt(x)`, within 3 ulp."""
    return _instruction("rsqrt", x)


def tanh(x: float) -> float:
    """The hyperbolic tangent, correct to 11 bits."""
    return _instruction("tanh", x)


def fma(x: float, y: float, z: float) -> float:
    """`x * y + z`, in one instruction that rounds once."""
    return _instruction("fma", x, y, z)


def exp(x: float) -> float:
    """`e ** x`, computed with `exp2`. Its relative error grows with `x`, to about `abs(x)` ulp."""
    return exp2(x * _LOG2_E)


def sigmoid_decay(x: float) -> float:
    return exp2(x * -_LOG2_E)


def gelu_tanh_decay(x: float) -> float:
    return exp2(x * fma(-GELU_RATE * GELU_CUBE * x, x, -GELU_RATE))


@functools.singledispatch  # the compiler differentiates such a function as a whole
def sigmoid(x: float) -> float:
    """`1 / (1 + exp(-x))`, with the error of `exp`."""
    return reciprocal(1 + sigmoid_decay(x))


@functools.singledispatch
def silu(x: float) -> float:
    """`x * sigmoid(x)`, with the error of `exp`."""
    return x * sigmoid(x)


def gelu(x: float) -> float:
    """`x * (1 + erf(x / sqrt(2))) / 2`, within `3e-7 * abs(x)`. It takes half the instructions of `math.erf`."""
    return _instruction("gelu", x)


@functools.singledispatch
def gelu_tanh(x: float) -> float:
    """GELU's tanh approximation, computed with `exp2` and so with the error of `exp`."""
    return x * reciprocal(1 + gelu_tanh_decay(x))
