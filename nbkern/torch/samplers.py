"""Stand-ins for the deformable samplers of Transformers, where each family of models has its own copy of one of three.

A copy is known by its parameters and by what it computes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbkern.torch.deformable import sample_any_dtypes
from nbkern.torch.refusals import UnsupportedError

BILINEAR = "default"  # Transformers' name for that method of sampling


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
        return sample_any_dtypes(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def sample(value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor) -> Tensor:
    return sample_any_dtypes(value, value_spatial_shapes, sampling_locations, attention_weights)


def sample_by_counts(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = BILINEAR,
) -> Tensor:
    if method != BILINEAR:
        raise UnsupportedError(f"The model asks for {method!r} sampling, and nbkern's is bilinear; load it anew.")
    return sample_any_dtypes(value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list)


def is_copy(candidate: Any, stand_in: Callable[..., Any]) -> bool:
    """Whether it is a function of Transformers with the stand-in's parameters."""
    return (
        inspect.isfunction(candidate)
        and str(candidate.__module__).startswith("transformers.")
        and _parameters(candidate) == _parameters(stand_in)
    )


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    return [(name, it.default) for name, it in inspect.signature(function).parameters.items()]


def gives_known_answer(sampler: Callable[..., Any]) -> bool:
    """On an example where another order of axes, padding, alignment or interpolation, or a softmax, would show."""

    def tensor(values: list[float], *shape: int) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device="cpu").view(1, *shape)

    parameters, levels = inspect.signature(sampler).parameters, [(2, 4), (1, 2)]
    points = (1, 1, 2) if "num_points_list" in parameters else (1, 1, 2, 1)
    example = {
        "value": tensor([1, 2, 4, 8, 16, 32, 64, 128, 256, 512], 10, 1, 1),
        "value_spatial_shapes": levels,
        "value_spatial_shapes_list": levels,
        "level_start_index": None,
        "sampling_locations": tensor([7 / 16, 1 / 2, 7 / 8, 1 / 4], *points, 2),
        "attention_weights": tensor([2, 3], *points),
        "im2col_step": 1,
        "num_points_list": [1, 1],
    }
    inside = (3 / 4 * (2 + 32) + 1 / 4 * (4 + 64)) / 2
    on_a_corner = 3 / 4 * 3 / 4 * 512
    result = sampler(**{name: it for name, it in example.items() if name in parameters})
    return bool(result.tolist() == [[[2 * inside + 3 * on_a_corner]]])
