"""`nbkern.deformable_attention` and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import index
from typing import Any

import numpy as np

from nbkern.kernels.deformable.plan import LISTED_LEVELS
from nbkern.launch.entry import Operation, run
from nbkern.ops.deformable.planner import DeformableKeywords, plan_backward, plan_forward
from nbkern.ops.deformable.shapes import LONGEST_ROW, PointCounts, Sizes, are_ragged
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import HostOperand

_INPUTS = ("value", "sampling_locations", "attention_weights")
_WANTED_COUNTS = f"it must list each level's number of points on the host, as integers from 0 to {LONGEST_ROW:,}."
_FORWARD = Operation("deformable_attention", _INPUTS, plan_forward, DeformableKeywords)
_BACKWARD = Operation("deformable_attention_backward", ("grad_out", *_INPUTS), plan_backward, DeformableKeywords)


def deformable_attention(
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    points_per_level: Sequence[int] | None = None,
    algorithm: str = "auto",
    stages: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples.

    Sampling is as in `grid_sample(align_corners=False)`, so the pixel is `x * W - 0.5`, and what lies outside the image
    counts as zero. A sample that is wholly outside, or whose location is not finite, adds nothing and has zero
    gradients. Sums are float32, or float64 for float64.

    Args:
        value: (batch, sum of H * W, heads, channels), the levels one after another, in float16, bfloat16, float32 or
            float64.
        spatial_shapes: (levels, 2), each level's (H, W). A list, a tuple or a host array is checked: no size may be
            negative, and they must add up to the length of `value`. A device array, int32 or int64, is not read by the
            host, and a level that does not fit counts as empty.
        sampling_locations: (batch, queries, heads, levels, points, 2), as (x, y) with 0 and 1 at the image's outer
            edges. They have the dtype of `value`, or float32 beside 16 bits.
        attention_weights: (batch, queries, heads, levels, points), used as given, with no softmax. Their dtype is as
            for the locations.
        points_per_level: Each level's count of points, as a list, a tuple or a host array. A count may be 0. The
            locations are then (batch, queries, heads, all points, 2), one level's after another's, and the weights
            likewise. A CUDA graph freezes the counts, and refuses unequal ones for more than 8 levels.
        algorithm: "gather" loads each sample's pixels, on any GPU, and is what "auto" takes. "tma" loads a window of
            each level into shared memory, for 248 neighbouring queries. It needs Hopper, values of 16 or 32 bits,
            channels in multiples of 16 bytes, and up to 8 levels with their sizes on the host, or raises `ValueError`.
            Its last bits differ, and depend on the neighbours' locations, which place the window.
        stages: The depth of the ring of windows of "tma", from 1 to 4, and by default 2. "auto" ignores it.
        out, stream: As for `nbkern.matmul`.

    Returns:
        (batch, queries, heads * channels), in the dtype of `value`.
    """
    sizes, counts, tables = _levels(spatial_shapes, points_per_level)
    inputs = (value, sampling_locations, attention_weights)
    return run(_FORWARD, inputs, out, (sizes, counts, algorithm, stages), stream, tables)


def deformable_attention_backward(
    grad_out: Any,
    value: Any,
    spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    *,
    points_per_level: Sequence[int] | None = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `nbkern.deformable_attention`.

    Args:
        grad_out: The gradient of the result, with its shape and dtype.
        value, spatial_shapes, sampling_locations, attention_weights, points_per_level, stream: As in the forward call.

    Returns:
        `(grad_value, grad_locations, grad_weights)`, each with its input's shape and dtype. `grad_value` is summed
        atomically, in float32 or wider, so its last bits vary between runs and terms below 2⁻¹²⁶ may count as zero.
        With 16-bit values, that takes a float32 copy of it as scratch.
    """
    sizes, counts, tables = _levels(spatial_shapes, points_per_level)
    inputs = (grad_out, value, sampling_locations, attention_weights)
    return run(_BACKWARD, inputs, None, (sizes, counts), stream, tables)


def _levels(spatial_shapes: Any, points_per_level: Any) -> tuple[Sizes | None, PointCounts | None, dict[str, Any]]:
    """What the host knows of the levels, and by name the tables that kernels must read from memory."""
    (sizes, arrays), counts = _read(spatial_shapes), None
    if points_per_level is not None:
        counts, arrays = _read_counts(points_per_level, arrays)
    return sizes, counts, dict(zip(("spatial_shapes", "points_per_level"), arrays, strict=False)) if arrays else {}


def _read(spatial_shapes: Any) -> tuple[Sizes | None, tuple[Any, ...]]:
    """The sizes, if the host has them, and their array, unless they came as a list that parameters can hold."""
    is_list, pairs = isinstance(spatial_shapes, list | tuple), spatial_shapes
    if getattr(spatial_shapes, "is_cuda", False):  # adopting it would double the time of a repeated call
        return None, (spatial_shapes,)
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


def _read_counts(points_per_level: Any, arrays: tuple[Any, ...]) -> tuple[PointCounts, tuple[Any, ...]]:
    """The counts, and `arrays` with one of each level's first point, if parameters cannot hold those."""
    listed = points_per_level
    if not isinstance(listed, list | tuple):
        operand = adopt(listed, "points_per_level")
        if not isinstance(operand, HostOperand):
            raise TypeError(f"points_per_level is on the device; {_WANTED_COUNTS}")
        if len(operand.layout.shape) != 1 or operand.layout.size > LONGEST_ROW:
            raise ValueError(f"points_per_level has shape {operand.layout.shape}; {_WANTED_COUNTS}")
        listed = operand.values.tolist()
    try:
        counts = tuple(map(index, listed))
    except TypeError:
        raise TypeError(f"points_per_level is {listed!r:.200}; {_WANTED_COUNTS}") from None
    if counts and not 0 <= min(counts) <= max(counts) <= LONGEST_ROW:
        raise ValueError(f"points_per_level is {listed!r:.200}; {_WANTED_COUNTS}")
    if arrays and len(counts) > LISTED_LEVELS and are_ragged(counts):
        arrays = (*arrays, tuple(accumulate(counts, initial=0)))
    return counts, arrays
