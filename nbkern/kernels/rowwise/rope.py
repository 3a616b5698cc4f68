"""Rotary embedding. A thread turns the same pairs in a few heads, with one load from each table."""

from typing import Any

from nbkern import tile
from nbkern.kernels.rowwise.places import indices_of
from nbkern.kernels.rowwise.plan import HEADS_PER_THREAD, THREADS, Rope
from nbkern.tile import Vector, int32, select
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, ceil_div, register_dtype

_RESIDENT_BLOCKS = 5


def build(plan: Rope) -> Kernel:
    real, half = register_dtype(plan.dtype), plan.table_vec
    firsts, seconds = (slice(0, None, 2), slice(1, None, 2)) if plan.interleaved else (slice(half), slice(half, None))
    block = tile.Block(warps=THREADS // WARP, blocks_per_sm=_RESIDENT_BLOCKS)

    def in_order(heads: Scalar, tokens: Scalar) -> tuple[Scalar, Scalar]:
        """As the arrays' axes are, or back."""
        return (heads, tokens) if plan.heads_first else (tokens, heads)

    def columns_of(entry: Scalar, entries: Scalar) -> tuple[Scalar, ...]:
        """The vectors that one of the tables' turns. Beyond the tables' end, those that are only copied."""
        if plan.vectors == 1:
            return (entry,)
        is_apart = (entry < entries) & (not plan.interleaved)
        return select(is_apart, entry, 2 * entry), select(is_apart, entry + entries, 2 * entry + 1)

    def own_place(x: Any, stretches: Scalar, stretch: Scalar) -> tuple[Scalar, ...]:
        """The batch, group of heads, token and entry. All heads take a stretch of tokens while its tables are in L2."""
        (heads, tokens), count = in_order(*x.shape[-3:-1]), tile.block_index() * THREADS + tile.thread_index()
        groups, entries = ceil_div(heads, HEADS_PER_THREAD), ceil_div(x.vectors.shape[-1], plan.vectors)
        if plan.heads_first:
            *batch, outer, group, inner, entry = indices_of(count, (*x.shape[:-3], stretches, groups, stretch, entries))
            return *batch, group, outer * stretch + inner, entry
        *batch, token, group, entry = indices_of(count, (*x.shape[:-3], tokens, groups, entries))
        return *batch, group, token, entry

    def turn(place: tuple[Scalar, ...], x: Any, cos: Any, sin: Any, positions: Any, sign: Scalar, out: Any) -> None:
        (*batch, group, token, entry), entries = place, cos.vectors.shape[1]
        columns = columns_of(entry, entries)
        rows = [(*batch, *in_order(group * HEADS_PER_THREAD + head, token)) for head in range(HEADS_PER_THREAD)]
        loaded = [sum((x.vectors[row, column].values for column in columns), ()) for row in rows]
        tile.sync_warp()  # or ptxas waits for the position before it starts those loads
        position = positions[(*batch, token)] if plan.positions else token
        cosines, sines = cos.vectors[position, entry].to(real), sin.vectors[position, entry].to(real) * sign
        for row, values in zip(rows, loaded, strict=True):
            a, b, turned = Vector(values[firsts]), Vector(values[seconds]), list(values)
            turned[firsts], turned[seconds] = (a * cosines - b * sines).values, (b * cosines + a * sines).values
            results = [select(entry < entries, new, old) for new, old in zip(turned, values, strict=True)]
            for at, column in enumerate(columns):
                out.vectors[row, column] = Vector(tuple(results[at * plan.vec :][: plan.vec]))

    Heads, Results = (kind(plan.dtype, plan.batch_axes + 3, vec=plan.vec) for kind in (tile.Input, tile.Output))
    Cosines, Sines = (tile.Input(dtype, vec=plan.table_vec) for dtype in (plan.cos, plan.sin))
    Positions = tile.Input(plan.positions or tile.int32, plan.batch_axes + 1)

    @as_kernel(block)
    def rope(
        x: Heads,
        cos: Cosines,
        sin: Sines,
        positions: Positions,
        stretches: int32,
        stretch: int32,
        sign: real,
        out: Results,
    ) -> None:
        turn(own_place(x, stretches, stretch), x, cos, sin, positions, sign, out)

    return rope
