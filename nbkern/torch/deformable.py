"""`nbkern.torch.deformable_attention`, and the same under mmcv's name."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.torch.autocast import narrowed, widened
from nbkern.torch.operators import operator
from nbkern.torch.products import home_of
from nbkern.torch.refusals import UnsupportedError, check_tensors, refuse_second_derivatives


def deformable_attention(
    value: Tensor,
    spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    algorithm: str = "auto",
    stages: int | None = None,
) -> Tensor:
    """`nbkern.deformable_attention`, with gradients for the values, the locations and the weights."""
    check_tensors(value=value, sampling_locations=sampling_locations, attention_weights=attention_weights)
    (value,) = narrowed(value)
    locations, weights = widened(sampling_locations, value), widened(attention_weights, value)
    shapes, sides = (spatial_shapes, []) if isinstance(spatial_shapes, Tensor) else (None, _sides(spatial_shapes))
    counts = None if points_per_level is None else _counts(points_per_level)
    return deformable_op(value, locations, weights, shapes, sides, algorithm, stages, counts)


class MultiScaleDeformableAttnFunction:
    """Takes the place of mmcv's class of this name."""

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Any,
        value_level_start_index: Any,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: Any,
    ) -> Tensor:
        """`nbkern.torch.deformable_attention`, with mmcv's arguments.

        `value_level_start_index` and `im2col_step` are ignored, so any batch size works.
        """
        return sample_any_dtypes(value, value_spatial_shapes, sampling_locations, attention_weights)


def sample_any_dtypes(
    value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, counts: Sequence[int] | None = None
) -> Tensor:
    """Other libraries take any mixture of dtypes."""
    check_tensors(value=value, sampling_locations=locations, attention_weights=weights)
    wide = torch.promote_types(value.dtype, torch.float32)
    locations, weights = [x if x.dtype == value.dtype else x.to(wide) for x in (locations, weights)]
    return deformable_attention(value, shapes, locations, weights, points_per_level=counts)


def _counts(points_per_level: Any) -> list[int]:
    """A copy, so that the backward pass sees what the forward pass did."""
    if isinstance(points_per_level, Tensor) and not points_per_level.is_cpu:
        raise TypeError(f"points_per_level is on {points_per_level.device}; it must be a list, or on the host.")
    listed = points_per_level.tolist() if hasattr(points_per_level, "tolist") else points_per_level
    if not isinstance(listed, Sequence):
        raise ValueError(f"points_per_level is {listed!r:.200}; it must list each level's number of points.")
    return list(listed)


def _sides(spatial_shapes: Any) -> list[int]:
    """A schema has no list of pairs."""
    try:
        return [side for height, width in spatial_shapes for side in (height, width)]
    except (TypeError, ValueError):
        raise ValueError(f"spatial_shapes is {spatial_shapes!r:.200}; it must list each level's (H, W).") from None


def _levels(shapes: Tensor | None, sides: list[int]) -> Any:
    return list(zip(sides[::2], sides[1::2], strict=True)) if shapes is None else shapes


@operator("deformable_attention")
def deformable_op(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    sides: list[int],
    algorithm: str,
    stages: int | None,
    counts: list[int] | None = None,
) -> Tensor:
    return nbkern.deformable_attention(
        value, _levels(shapes, sides), locations, weights, points_per_level=counts, algorithm=algorithm, stages=stages
    )


@deformable_op.register_fake
def _deformable_result(value: Tensor, locations: Tensor, weights: Tensor, *_: Any) -> Tensor:
    batch, _pixels, heads, channels = value.shape
    return home_of(value, locations, weights).new_empty(batch, locations.shape[1], heads * channels, dtype=value.dtype)


@operator("deformable_attention_backward")
def deformable_backward_op(
    grad_out: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    sides: list[int],
    counts: list[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _alert_if_deterministic()
    levels = _levels(shapes, sides)
    return nbkern.deformable_attention_backward(grad_out, value, levels, locations, weights, points_per_level=counts)


@deformable_backward_op.register_fake
def _deformable_gradients(grad_out: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(grad_out.new_empty(x.shape, dtype=x.dtype) for x in others[:3])


def _alert_if_deterministic() -> None:
    if not torch.are_deterministic_algorithms_enabled():
        return
    fault = (
        "nbkern's deformable_attention_backward does not have a deterministic implementation, as it adds atomically, "
        "but torch.use_deterministic_algorithms is on."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise UnsupportedError(f"{fault} Turn it off for this backward pass, or pass it warn_only=True.")
    warnings.warn(fault, stacklevel=2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.sides, ctx.counts = inputs[4], inputs[7]


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return *deformable_backward_op(grad_out, *ctx.saved_tensors, ctx.sides, ctx.counts), None, None, None, None, None


deformable_op.register_gradient(_save, _backward)
refuse_second_derivatives(deformable_backward_op, "deformable_attention")
