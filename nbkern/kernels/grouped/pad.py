"""Lists each group's rows from a multiple of `Pad.STEP` on, with -1 in the gaps and after the last group."""

from typing import Any

from nbkern import tile
from nbkern.kernels.grouped.plan import Pad
from nbkern.tile import convert, int32, maximum, minimum, select
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel


def build(plan: Pad) -> Kernel:
    Sizes, Gather, Scatter = (tile.Input(dtype, 1) for dtype in (plan.sizes, plan.gather, plan.scatter))
    List, threads = tile.Output(int32, 1), WARP * plan.WARPS

    def size_of(sizes: Any, group: Scalar, left: Scalar) -> Scalar:
        """As the grouped schedule clamps it."""
        return convert(minimum(maximum(sizes[group], 0), left), int32)

    def padded(size: Scalar) -> Scalar:
        return (size + plan.STEP - 1) // plan.STEP * plan.STEP

    def named(indices: Any, row: Scalar, end: Scalar) -> Scalar:
        """With no indices, the row itself."""
        index = select(indices.shape[0] > 0, indices[row], row)
        return convert(select((index >= 0) & (index < end), index, -1), int32)

    @as_kernel(tile.Block(warps=plan.WARPS))
    def pad_groups(
        given: Sizes,
        gather: Gather,
        scatter: Scatter,
        rows: int32,
        gathered: int32,
        scattered: int32,
        parts: int32,
        sizes: List,
        starts: List,
        sources: List,
        targets: List,
    ) -> None:
        group, part = divmod(tile.block_index(), parts)
        first = start = 0
        for earlier in range(group):
            size = size_of(given, earlier, rows - first)
            first, start = first + size, start + padded(size)
        size = size_of(given, group, rows - first)
        length = padded(size) if group < given.shape[0] else sources.shape[0] - start
        if part == 0 and tile.thread_index() == 0:
            starts[group], sizes[group] = start, length
        for at in range(part * threads + tile.thread_index(), length, parts * threads):
            source, target = named(gather, first + at, gathered), named(scatter, first + at, scattered)
            is_used = at < size and source >= 0 and target >= 0
            sources[start + at], targets[start + at] = source if is_used else -1, target if is_used else -1

    return pad_groups
