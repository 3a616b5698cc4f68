"""The experts' function that Transformers knows as "nbkern"."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from nbkern.torch.experts import mixture_of_experts
from nbkern.torch.kinds import ACTIVATIONS, kind_of
from nbkern.torch.refusals import UnsupportedError


def through_experts(layer: Any, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
    if obstacle := obstacle_in(layer):
        raise UnsupportedError(f'{type(layer).__name__} {obstacle}; choose experts_implementation="grouped_mm".')
    pair, down = (it.mT if layer.is_transposed else it for it in (layer.gate_up_proj, layer.down_proj))
    return mixture_of_experts(x, experts, shares, pair, None, down, activation=_activation_of(layer), dtype=x.dtype)


def obstacle_in(layer: Any) -> str | None:
    if not layer.has_gate or layer.has_bias:
        feature = "biases" if layer.has_bias else "no gate"
    elif type(layer)._apply_gate is not moe._default_apply_gate or "_apply_gate" in vars(layer):
        feature = "a gating function of its own"
    elif _activation_of(layer) is None:
        feature = f"the activation {getattr(layer, 'act_fn', None)}"
    else:
        return None
    return f"has {feature}, unlike nbkern's"


def _activation_of(layer: Any) -> str | None:
    function = getattr(layer, "act_fn", None)
    if isinstance(function, torch.nn.Module):
        return ACTIVATIONS.get(kind_of(function))
    return "silu" if function is torch.nn.functional.silu else None
