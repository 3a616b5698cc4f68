"""The activations' derivatives, as epilogues."""

import functools
import math
from collections.abc import Callable
from typing import Any

import nbkern

_GELU_RATE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715
_FLAT = 30.0  # beyond which gelu_tanh's slope is 0 or 1, and before a cube can overflow


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def _sigmoid_slope(x: float) -> float:
    """Not s * (1 - s), which cancels where s is near 1."""
    small = math.exp(-abs(x))
    return small / ((1 + small) * (1 + small))


def _gelu_slope(x: float) -> float:
    return 0.5 * (1 + math.erf(x * 0.5**0.5)) + x * math.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


def _gelu_tanh_slope(x: float) -> float:
    near = math.copysign(_FLAT, x) if abs(x) > _FLAT else x
    inner = _GELU_RATE * near * (1 + _GELU_CUBE * near * near)
    return _sigmoid(inner) + near * _sigmoid_slope(inner) * _GELU_RATE * (1 + 3 * _GELU_CUBE * near * near)


_CHAIN_RULES: dict[str, Callable[[float, float], float]] = {
    "relu": lambda x, grad: 0.0 if x <= 0 else grad,
    "gelu": lambda x, grad: grad * _gelu_slope(x),
    "gelu_tanh": lambda x, grad: grad * _gelu_tanh_slope(x),
    "silu": lambda x, grad: grad * (_sigmoid(x) + x * _sigmoid_slope(x)),
    "sigmoid": lambda x, grad: grad * _sigmoid_slope(x),
    "tanh": lambda x, grad: grad * 4 * _sigmoid_slope(2 * x),
}


@functools.cache
def through_activation(name: str) -> Any:
    """An epilogue from the gradient of `activation(sum + bias)` to that of the sum."""
    chain_rule = _CHAIN_RULES[name]

    def gradient_of_sum(total: float, grad: nbkern.PerElement, bias: nbkern.PerColumn | None = None) -> float:
        return chain_rule(total if bias is None else total + bias, grad)

    return nbkern.epilogue(gradient_of_sum)
