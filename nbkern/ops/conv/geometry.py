"""Reads a convolution's keywords, and checks its shapes against them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkern.ops.conv.shapes import MapShapes
from nbkern.plan.arithmetic import MAX_LENGTH, is_integer
from nbkern.plan.im2col import Slide
from nbkern.plan.layout import Layout


@dataclass(frozen=True)
class Geometry:
    x: MapShapes
    result: MapShapes
    groups: int
    slides: tuple[Slide, ...]  # over `x`, or over the result of a transposed convolution

    @classmethod
    def of(cls, x: Layout, weight: Layout, rank: int, transposed: bool, keywords: Any) -> Geometry:
        of_x, groups = MapShapes.of(x, rank, keywords.layout), keywords.groups
        channels = _result_channels(x, of_x.columns[0], weight, rank, transposed, groups)
        taps = weight.shape[2:]
        strides, dilations = (_per_axis(name, getattr(keywords, name), rank, 1) for name in ("stride", "dilation"))
        reaches = [(count - 1) * dilation for count, dilation in zip(taps, dilations, strict=True)]
        pads, extras = _padding(keywords.padding, reaches, strides), _extras(keywords, transposed, strides, dilations)
        sizes, slides = [], []
        for axis, size in enumerate(of_x.rows):
            (before, after), stride, reach = pads[axis], strides[axis], reaches[axis]
            padded = (size - 1) * stride + reach + 1 + extras[axis] if transposed else before + size + after
            if padded > MAX_LENGTH or before > MAX_LENGTH:
                raise ValueError(f"With its padding, an axis would have over {MAX_LENGTH:,} pixels, which is the most.")
            if transposed and (not size or padded <= before + after):
                raise ValueError(f"x has shape {x.shape}; with padding {keywords.padding!r}, the result has no pixels.")
            if padded <= reach:
                raise ValueError(
                    f"The kernel is larger than the padded input: along axis {axis} of an image, its {taps[axis]} taps "
                    f"span {reach + 1} pixels, and x has {padded} with its padding."
                )
            sizes.append(padded - before - after if transposed else (padded - reach - 1) // stride + 1)
            slides.append(Slide(size if transposed else sizes[-1], taps[axis], stride, dilations[axis], -before))
        pixels = [math.prod((*of_x.batch, *axes)) for axes in (of_x.rows, sizes)]
        if any(it > MAX_LENGTH for it in (*pixels, *(math.prod(taps) * (n + 64) for n in weight.shape[:2]))):
            raise ValueError(
                f"x has shape {x.shape} and weight {weight.shape}. All images together can have {MAX_LENGTH:,} pixels, "
                "before and after, and a filter about as many elements; split the call."
            )
        return cls(of_x, of_x.resized(tuple(sizes), channels), int(groups), tuple(slides))


def _result_channels(x: Layout, channels: int, weight: Layout, rank: int, transposed: bool, groups: Any) -> int:
    if not is_integer(groups, 1):
        raise ValueError(f"groups is {groups!r}; it must be an integer, 1 or more.")
    form = "channels, result's channels / groups" if transposed else "result's channels, channels / groups"
    if len(weight.shape) != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(f"weight has shape {weight.shape}; it must be ({form}), and then the taps of {rank} axes.")
    whole, part, groups = *weight.shape[:2], int(groups)
    for name, count in (("x", channels), ("weight", whole)):
        if count % groups:
            raise ValueError(f"groups is {groups}, which does not divide the {count} channels of {name}.")
    if channels != (whole if transposed else part * groups):
        raise ValueError(
            f"weight has shape {weight.shape}, which starts with ({form}). But x has shape {x.shape}, "
            f"with {channels} channels, and groups is {groups}. For channels last in x, pass layout='nhwc'; that "
            "leaves the order of weight's axes alone."
        )
    return part * groups if transposed else whole


def _per_axis(name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    numbers = given if isinstance(given, tuple | list) else (given,)
    if len(numbers) not in (1, rank) or not all(is_integer(it, least) and it <= MAX_LENGTH for it in numbers):
        raise ValueError(
            f"{name} is {given!r}; it must be an integer from {least} to {MAX_LENGTH:,}, or {rank} of them."
        )
    return tuple(map(int, numbers)) * (rank // len(numbers))


def _padding(given: Any, reaches: list[int], strides: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Before and after each axis."""
    rank = len(reaches)
    if isinstance(given, str):
        if given not in ("same", "valid"):
            raise ValueError(f"padding is {given!r}; as a word, it must be 'same' or 'valid'.")
        if given == "same" and max(strides) > 1:
            raise ValueError(f"padding is 'same', which needs a stride of 1, not {strides}; give it as numbers.")
        return [(reach // 2, reach - reach // 2) if given == "same" else (0, 0) for reach in reaches]
    if not (isinstance(given, tuple | list) and any(isinstance(it, tuple | list) for it in given)):
        return [(it, it) for it in _per_axis("padding", given, rank, 0)]
    are_pairs = all(isinstance(it, tuple | list) and len(it) == 2 and all(is_integer(n, 0) for n in it) for it in given)
    if len(given) != rank or not are_pairs:
        raise ValueError(
            f"padding is {given!r}; nested, it must be {rank} pairs (before, after) of integers, 0 or more."
        )
    return [tuple(map(int, it)) for it in given]


def _extras(keywords: Any, transposed: bool, strides: tuple[int, ...], dilations: tuple[int, ...]) -> tuple[int, ...]:
    given = keywords.output_padding
    extras = _per_axis("output_padding", given, len(strides), 0)
    if any(extras) and not transposed:
        raise ValueError(f"output_padding is {given!r}, but only a transposed convolution takes it.")
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise ValueError(f"output_padding is {given!r}; it must be less than the stride, or than the dilation.")
    return extras
