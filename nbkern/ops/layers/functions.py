"""The built-in prologues and epilogues. They are written, compiled and cached as a user's are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nbkern.fast import exp, fma, gelu, gelu_tanh, rsqrt, sigmoid, silu
from nbkern.ops.functions.marked import MarkedFunction
from nbkern.ops.functions.roles import ELEMENTWISE, EPILOGUE, PROLOGUE, Broadcast, PerColumn, PerElement, PerRow, Scalar
from nbkern.plan.derivatives import gradients

_EPILOGUE = replace(EPILOGUE, roles=(*EPILOGUE.roles, "Broadcast"), is_built_in=True)
epilogue = functools.partial(MarkedFunction, use=_EPILOGUE)
dual_epilogue = functools.partial(MarkedFunction, use=replace(_EPILOGUE, given=("sum", "second sum")))
prologue = functools.partial(MarkedFunction, use=replace(PROLOGUE, is_built_in=True))
elementwise = functools.partial(MarkedFunction, use=ELEMENTWISE)

_ACTIVATIONS: dict[str | None, Callable[[float], float]] = {
    None: lambda x: x,
    "relu": lambda x: max(x, 0.0),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
    "sigmoid": sigmoid,
    "tanh": lambda x: math.tanh(x),
}
# At 0, `max` would share the slope between its operands, where PyTorch's relu has none.
_FOR_GRADIENTS = _ACTIVATIONS | {"relu": lambda x: 0.0 if x <= 0 else x}


def _for_each_activation(
    make: Callable[[Callable[[float], float]], MarkedFunction], activations: Mapping[Any, Any] = _ACTIVATIONS
) -> Callable[[Any], MarkedFunction]:
    made: dict[str | None, MarkedFunction] = {}

    def for_activation(name: Any) -> MarkedFunction:
        try:
            return made[name]
        except (KeyError, TypeError):
            if not isinstance(name, str | None) or name not in _ACTIVATIONS:
                choices = ", ".join(map(repr, _ACTIVATIONS))
                raise ValueError(f"activation is {name!r}; it must be one of {choices}.") from None
        return made.setdefault(name, make(activations[name]))

    return for_activation


for_each_differentiated_activation = functools.partial(_for_each_activation, activations=_FOR_GRADIENTS)


def plus(total: float, term: float | None) -> float:
    return total if term is None else total + term


def times_plus(total: float, factor: float, term: float | None) -> float:
    return total * factor if term is None else fma(total, factor, term)


@_for_each_activation
def gemm(activation: Callable[[float], float]) -> MarkedFunction:
    def gemm(
        total: float, alpha: Scalar, beta: Scalar, c: Broadcast | None = None, bias: PerColumn | None = None
    ) -> float:
        total = 0.0 if alpha == 0 else alpha * total
        if c is not None:
            total = total if beta == 0 else fma(beta, c, total)
        return activation(plus(total, bias))

    return epilogue(gemm)


def _add_term(total: float, factor: float, value: float) -> float:
    return total if factor == 0 else fma(factor, value, total)


@elementwise
def complex_gemm(
    sum_re: float,
    sum_im: float,
    alpha_re: float,
    alpha_im: float,
    beta_re: float,
    beta_im: float,
    c_re: float,
    c_im: float,
    bias_re: float,
    bias_im: float,
) -> tuple[float, float]:
    """A part of a factor that is 0 multiplies nothing, so a real factor does not turn an infinity into NaN."""
    re = _add_term(_add_term(0.0, alpha_re, sum_re), -alpha_im, sum_im)
    im = _add_term(_add_term(0.0, alpha_re, sum_im), alpha_im, sum_re)
    re = _add_term(_add_term(re, beta_re, c_re), -beta_im, c_im)
    im = _add_term(_add_term(im, beta_re, c_im), beta_im, c_re)
    return re + bias_re, im + bias_im


@_for_each_activation
def linear(activation: Callable[[float], float]) -> MarkedFunction:
    def linear(total: float, bias: PerColumn | None = None, residual: PerElement | None = None) -> float:
        return plus(activation(plus(total, bias)), residual)

    return epilogue(linear)


@for_each_differentiated_activation
def through_activation(activation: Callable[[float], float]) -> MarkedFunction:
    """From the gradient of `activation(sum + bias)` to that of the sum.

    It is passed as a user's is, so its operands must not take the names of the operation's own.
    """
    backward = gradients(activation)

    def through_activation(total: float, grad: PerElement, bias: PerColumn | None = None) -> float:
        return backward(grad, plus(total, bias))[1]

    return MarkedFunction(through_activation, use=EPILOGUE)


@_for_each_activation
def conv(activation: Callable[[float], float]) -> MarkedFunction:
    def conv(total: float, bias: PerColumn | None = None, residual: PerElement | None = None) -> float:
        return activation(plus(plus(total, bias), residual))

    return epilogue(conv)


@_for_each_activation
def gated(activation: Callable[[float], float]) -> MarkedFunction:
    def gated(gate: float, up: float) -> float:
        return activation(gate) * up

    return dual_epilogue(gated)


# A score is always one multiply-add, so that each pass rounds it alike.


@epilogue
def score(total: float, scale: Scalar, bias: Broadcast = 0.0) -> float:
    return fma(scale, total, bias)


@epilogue
def probability(total: float, scale: Scalar, bias: Broadcast, top: PerRow, inverse: PerRow) -> float:
    return exp(fma(scale, total, bias) - top) * inverse


@epilogue
def biased(total: float, bias: Broadcast | None = None) -> float:
    return plus(total, bias)


@epilogue
def hidden(total: float, bias0: PerColumn | None = None, residual: PerElement | None = None) -> float:
    return plus(plus(total, bias0), residual)


@prologue
def layer_norm(
    value: float,
    gamma: PerColumn,
    eps: Scalar,
    beta: PerColumn | None = None,
    mean: PerRow = 0.0,
    variance: PerRow = 0.0,
    rest_of_mean: PerRow | None = None,
) -> float:
    centred = value - mean if rest_of_mean is None else value - mean - rest_of_mean
    return times_plus(centred * rsqrt(variance + eps), gamma, beta)


@prologue
def rms_norm(value: float, gamma: PerColumn, eps: Scalar, mean: PerRow = 0.0, variance: PerRow = 0.0) -> float:
    return value * rsqrt(fma(mean, mean, variance) + eps) * gamma


@epilogue
def add_bias(total: float, bias1: PerColumn) -> float:
    return total + bias1


@epilogue
def fold_gain(weight: float, gamma: PerRow, beta: PerRow | None = None) -> tuple[float, float, float]:
    """The weights with the gain in them, twice, and the terms of `beta @ weights`."""
    return weight * gamma, weight * gamma, 0.0 if beta is None else weight * beta


@epilogue
def folded_layer_norm(
    total: float,
    mean: PerRow,
    variance: PerRow,
    eps: Scalar,
    gain: PerColumn,
    shift: PerColumn,
    bias1: PerColumn | None,
) -> float:
    """A constant row leaves nothing but the sums' rounding, which must not be magnified."""
    rate = (variance != 0) * rsqrt(variance + eps)
    return plus(fma(fma(-mean, gain, total), rate, shift), bias1)


@epilogue
def folded_rms_norm(total: float, mean: PerRow, variance: PerRow, eps: Scalar, bias1: PerColumn | None) -> float:
    return times_plus(total, rsqrt(fma(mean, mean, variance) + eps), bias1)
