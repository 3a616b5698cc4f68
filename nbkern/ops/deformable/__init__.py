"""`nbkern.deformable_attention` and its backward pass."""

from __future__ import annotations

from operator import index
from typing import Any

import numpy as np

from nbkern.launch.call import Operation, run
from nbkern.ops.deformable.planner import plan_backward, plan_forward
from nbkern.ops.deformable.shapes import LONGEST_ROW, Sizes
from nbkern.plan.deformable import LISTED_LEVELS
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import HostOperand

_INPUTS = ("value", "sampling_locations", "attention_weights")
# By whether `spatial_shapes` is one of the arrays.
_FORWARD, _BACKWARD = (
    {False: Operation(name, inputs, planner), True: Operation(name, (*inputs, "spatial_shapes"), planner)}
    for name, inputs, planner in (
        ("deformable_attention", _INPUTS, plan_forward),
        ("deformable_attention_backward", ("grad_out", *_INPUTS), plan_backward),
    )
)


def deformable_attention(
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    algorithm: str = "auto",
    stages: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples.

    Args:
        value: (batch, sum of H * W, heads, channels), the levels one after another, in float16, bfloat16, float32 or
            float64.
        spatial_shapes: (H, W) of each level, as a list, a host array or a device array. New sizes compile nothing.
        sampling_locations: (batch, queries, heads, levels, points, 2), as (x, y) with 0 and 1 at the image's outer
            edges. What lies outside counts as zero. They have `value`'s dtype, or float32 beside 16-bit values.
        attention_weights: (batch, queries, heads, levels, points), used as given. Their dtype is as for the locations.
        algorithm: "gather" loads each sample's pixels. "tma" loads windows into shared memory, on Hopper.
        stages: How many windows "tma" has in shared memory or on their way there, 1 to 4.
        out: An array of the result's shape and dtype to fill and return. It may be strided, or overlap an input.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        (batch, queries, heads * channels), in `value`'s dtype.
    """
    sizes, array = _read(spatial_shapes)
    inputs = (value, sampling_locations, attention_weights, *array)
    return run(_FORWARD[bool(array)], inputs, out, (sizes, algorithm, stages), stream)


def deformable_attention_backward(
    grad_out: Any,
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `deformable_attention`, given that of its result.

    Returns:
        `(grad_value, grad_locations, grad_weights)`, each with its input's shape and dtype. `grad_value` is summed
        atomically, in float32 or wider, so its last bits vary between runs.
    """
    sizes, array = _read(spatial_shapes)
    inputs = (grad_out, value, sampling_locations, attention_weights, *array)
    return run(_BACKWARD[bool(array)], inputs, None, (sizes,), stream)


def _read(spatial_shapes: Any) -> tuple[Sizes | None, tuple[Any, ...]]:
    """The sizes, if the host has them, and their array, unless they came as a list that parameters can hold."""
    is_list, pairs = isinstance(spatial_shapes, list | tuple), spatial_shapes
    if not is_list:
        operand = adopt(spatial_shapes, "spatial_shapes")
        if not isinstance(operand, HostOperand) or operand.layout.shape[1:] != (2,):
            return None, (spatial_shapes,)
        on_host = operand.values
        if on_host.size > LONGEST_ROW:  # the planner refuses it, and listing it first could take minutes
            return None, (spatial_shapes,)
        pairs = on_host.tolist()
    wanted = "it must list each level's (H, W), as integers."
    try:
        pairs = [(height, width) for height, width in pairs]
    except (TypeError, ValueError):
        raise ValueError(f"spatial_shapes is {pairs!r:.200}; {wanted}") from None
    try:
        sizes = tuple([(index(height), index(width)) for height, width in pairs])
    except TypeError:
        raise TypeError(f"spatial_shapes is {pairs!r:.200}; {wanted}") from None
    if is_list:
        return sizes, (sizes,) * (len(sizes) > LISTED_LEVELS)
    return sizes, (on_host.astype(np.int64),)  # kernels do not read every integer type
