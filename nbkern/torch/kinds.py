"""Knows a module by the class that its code comes from. Transformers need not be installed."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from nbkern.torch.rebinding import own_class

LINEAR, TRANSPOSED_LINEAR = "torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D"
ACTIVATIONS = {
    **{f"torch.nn.modules.activation.{it}": it.lower() for it in ("ReLU", "SiLU", "Sigmoid", "Tanh")},
    "torch.nn.modules.activation.GELU none": "gelu",
    "torch.nn.modules.activation.GELU tanh": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def kind_of(module: Module) -> str:
    kind = own_class(module)
    name = f"{kind.__module__}.{kind.__name__}"
    return f"{name} {module.approximate}" if name == "torch.nn.modules.activation.GELU" else name


def ancestors_of(module: Module) -> list[str]:
    return [f"{it.__module__}.{it.__name__}" for it in type(module).__mro__]


def author_of(module: Module, method: str = "forward") -> str:
    """The class whose method it runs."""
    kind = next(it for it in own_class(module).__mro__ if method in vars(it))
    return f"{kind.__module__}.{kind.__name__}"


def matrix_of(layer: Any) -> Tensor:
    """(outputs, inputs), of either kind of linear layer."""
    weight: Tensor = layer.weight if isinstance(layer, Linear) else layer.weight.mT
    return weight
