"""The blocks of a matrix that share a scale, as `quantize` makes them and the scaled products take them."""

from __future__ import annotations

from typing import Any

from nbkern.plan.arithmetic import ceil_div, is_integer

BlockShape = tuple[int | None, int | None]


def hashable_block(block: Any) -> Any:
    """So that a call with a list can be repeated the short way."""
    return tuple(block) if isinstance(block, list) else block


def read_block(block: Any, name: str) -> BlockShape:
    if not isinstance(block, tuple) or len(block) != 2 or not all(it is None or is_integer(it, 1) for it in block):
        raise ValueError(
            f"{name} is {block!r:.200}; it must be (rows, columns), each a positive integer or None for the whole axis."
        )
    rows, columns = (None if it is None else int(it) for it in block)
    return rows, columns


def scales_shape(shape: tuple[int, ...], block: BlockShape) -> tuple[int, ...]:
    """A whole axis is one block even if it is empty."""
    counts = (1 if size is None else ceil_div(length, size) for length, size in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)
