"""The experts' function that Transformers knows as "nbkern"."""

from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations import moe

from nbkern.torch.experts import mixture_of_experts
from nbkern.torch.refusals import UnsupportedError

_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((torch.nn.SiLU, activations.SiLUActivation, torch.nn.functional.silu), "silu"),
    **dict.fromkeys((activations.GELUTanh, activations.NewGELUActivation), "gelu_tanh"),
    activations.GELUActivation: "gelu",
    torch.nn.ReLU: "relu",
}


def through_experts(layer: Any, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
    function = getattr(layer, "act_fn", None)
    activation = _ACTIVATIONS.get(type(function) if isinstance(function, torch.nn.Module) else function)
    if not layer.has_gate or layer.has_bias:
        _refuse(layer, "biases" if layer.has_bias else "no gate")
    if type(layer)._apply_gate is not moe._default_apply_gate or "_apply_gate" in vars(layer):
        _refuse(layer, "a gating function of its own")
    if activation is None:
        _refuse(layer, f"the activation {function}")
    pair, down = (it.mT if layer.is_transposed else it for it in (layer.gate_up_proj, layer.down_proj))
    return mixture_of_experts(x, experts, shares, pair, None, down, activation=activation, dtype=x.dtype)


def _refuse(layer: Any, feature: str) -> None:
    name = type(layer).__name__
    raise UnsupportedError(f'{name} has {feature}, unlike nbkern\'s; choose experts_implementation="grouped_mm".')
