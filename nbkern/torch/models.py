"""Puts nbkern into the models of Hugging Face Transformers, which is imported only when it is asked for."""

from typing import Any

import torch
from torch import Tensor

from nbkern.torch.deformable import MultiScaleDeformableAttnFunction


def register_transformers() -> None:
    """Makes `attn_implementation="nbkern"` available."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from nbkern.torch.transformers_attention import attend, make_mask

    AttentionInterface.register("nbkern", attend)
    AttentionMaskInterface.register("nbkern", make_mask)


def swap_deformable_attention(model: torch.nn.Module) -> int:
    """Replaces each `MultiScaleDeformableAttention` of Transformers in the model, and says how many there were.

    They hold no parameters, so checkpoints and optimizers are not affected.
    """
    places = [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, DeformableSampler) or _is_transformers_sampler(type(child))
    ]
    if not places:
        raise ValueError(f"model is a {type(model).__name__} with no MultiScaleDeformableAttention of Transformers.")
    for parent, name in places:
        setattr(parent, name, DeformableSampler())
    return len(places)


def _is_transformers_sampler(kind: type) -> bool:
    """Each family of models has its own copy of the class. mmcv's is a whole layer, with parameters."""
    return kind.__name__ == "MultiScaleDeformableAttention" and kind.__module__.startswith("transformers.")


class DeformableSampler(torch.nn.Module):
    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: list[tuple[int, int]],
        level_start_index: Any,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return MultiScaleDeformableAttnFunction.apply(
            value, value_spatial_shapes_list, level_start_index, sampling_locations, attention_weights, im2col_step
        )
