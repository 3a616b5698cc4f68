"""What a Transformers model chooses for all its layers at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbkern.torch.kinds import ancestors_of
from nbkern.torch.places import Place
from nbkern.torch.transformers import register_transformers

_MODEL = "transformers.modeling_utils.PreTrainedModel"


class _Registration:
    """A model holds one, so that a process that unpickles the model knows the implementations that its config names."""

    def __init__(self) -> None:
        register_transformers()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


def heads_of(model: nn.Module) -> set[nn.Module]:
    """The layers that make logits."""
    models: list[Any] = [it for it in model.modules() if _MODEL in ancestors_of(it)]
    return {it.get_output_embeddings() for it in models}


def places(module: Any) -> Iterator[Place]:
    if isinstance(module, nn.MultiheadAttention):
        yield Place(module, "attention", obstacle="calls PyTorch's attention itself")
    if _MODEL not in ancestors_of(module):
        return
    if not any(_MODEL in ancestors_of(it) and it.config is module.config for it in module.children()):
        yield Place(module, "attention", lambda: _choose_attention(module), _obstacle_to_attention(module))
        if experts := [it for it in module.modules() if hasattr(it, "has_gate") and hasattr(it, "is_transposed")]:
            yield Place(module, "experts", lambda: _choose_experts(module), _obstacle_to_experts(module, experts))


def _obstacle_to_attention(model: Any) -> str | None:
    from nbkern.torch.transformers.own_attention import uses_interface

    if not (model._can_set_attn_implementation() and uses_interface(model.config)):
        return "computes its attention itself, or has none"
    if model.config.output_attentions:
        return "gives its attention weights"
    chosen = model.config._attn_implementation
    return None if chosen in ("sdpa", "eager", "nbkern") else f"has attn_implementation={chosen!r}"


def _choose_attention(model: Any) -> None:
    model._nbkern_registration = _Registration()
    model.set_attn_implementation("nbkern")


def _obstacle_to_experts(model: Any, layers: list[Any]) -> str | None:
    from nbkern.torch.transformers.experts import obstacle_in

    if (chosen := model.config._experts_implementation) not in ("eager", "grouped_mm", "batched_mm", "nbkern"):
        return f"has experts_implementation={chosen!r}"
    if any(it.down_proj.dtype == torch.float16 for it in layers if hasattr(it, "down_proj")):
        return "is in float16, in which nbkern's experts train slowly"
    return next(filter(None, map(obstacle_in, layers)), None)


def _choose_experts(model: Any) -> None:
    model._nbkern_registration = _Registration()
    model.set_experts_implementation("nbkern")
