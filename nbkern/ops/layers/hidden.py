"""The products around a hidden layer's activation, for training. Its gradient is never a pass of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.functions.marked import MarkedFunction, with_operands
from nbkern.ops.functions.roles import PerColumn, PerElement
from nbkern.ops.gemm.planner import ProductKeywords
from nbkern.ops.layers.functions import dual_epilogue, epilogue, for_each_differentiated_activation, plus
from nbkern.ops.layers.weights import plan_linear
from nbkern.plan.derivatives import gradients

Activation = Callable[[float], float]

_ONE = Operation("linear", ("x", "weight"), with_operands(plan_linear), ProductKeywords)
_TWO = Operation("gated_linear", ("x", "gate_weight", "up_weight"), with_operands(plan_linear), ProductKeywords)


def hidden_and_sums(x: Any, weights: tuple[Any, ...], bias: Any, activation: Any, tf32: bool) -> Any:
    """The hidden values, and then the sums with each weight that they are made of. Two weights are a gated layer's."""
    if len(weights) == 2:
        return run(_TWO, (x, *weights), None, (None, tf32, None, _keep_both(activation)))
    return run(_ONE, (x, *weights), None, (None, tf32, None, _keep(activation)), None, None, {"bias": bias})


def through_hidden(grad: Any, weight: Any, sums: tuple[Any, ...], activation: Any, tf32: bool) -> Any:
    """The hidden values again, and the sums' gradients. `grad` is the next layer's, and `weight` its transposed one."""
    function, names = (_back_to_both, ("gate", "up")) if len(sums) == 2 else (_back, ("argument",))
    settings = sums[0].dtype, tf32, None, function(activation)
    return run(_ONE, (grad, weight), None, settings, None, None, dict(zip(names, sums, strict=True)))


def through_gate(grad: Any, x: Any, weights: tuple[Any, ...], activation: Any, tf32: bool) -> Any:
    """The gradients of a gated layer's two sums, which it makes again."""
    return run(_TWO, (x, *weights), None, (grad.dtype, tf32, None, _again(activation)), None, None, {"grad": grad})


def _gate_gradients(activation: Activation) -> Callable[..., tuple[float, ...]]:
    return gradients(lambda gate, up: activation(gate) * up)


@for_each_differentiated_activation
def _keep(activation: Activation) -> MarkedFunction:
    def keep(total: float, bias: PerColumn | None = None) -> tuple[float, float]:
        return activation(plus(total, bias)), plus(total, bias)

    return epilogue(keep)


@for_each_differentiated_activation
def _keep_both(activation: Activation) -> MarkedFunction:
    def keep_both(gate: float, up: float) -> tuple[float, float, float]:
        return activation(gate) * up, gate, up

    return dual_epilogue(keep_both)


@for_each_differentiated_activation
def _back(activation: Activation) -> MarkedFunction:
    backward = gradients(activation)

    def back(grad: float, argument: PerElement) -> tuple[float, float]:
        value, of_argument = backward(grad, argument)
        return value, of_argument

    return epilogue(back)


@for_each_differentiated_activation
def _back_to_both(activation: Activation) -> MarkedFunction:
    backward = _gate_gradients(activation)

    def back_to_both(grad: float, gate: PerElement, up: PerElement) -> tuple[float, float, float]:
        value, of_gate, of_up = backward(grad, gate, up)
        return value, of_gate, of_up

    return epilogue(back_to_both)


@for_each_differentiated_activation
def _again(activation: Activation) -> MarkedFunction:
    backward = _gate_gradients(activation)

    def again(gate: float, up: float, grad: PerElement) -> tuple[float, float]:
        _, of_gate, of_up = backward(grad, gate, up)
        return of_gate, of_up

    return dual_epilogue(again)
