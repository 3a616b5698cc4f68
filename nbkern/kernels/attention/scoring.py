"""From products to final scores: the scale, the soft cap, `score_mod`, the mask and the window, in that order."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention import arithmetic
from nbkern.kernels.attention.blocks import KeyBlock, Summary, first_block
from nbkern.kernels.attention.dropout import Dropout, QueryPattern
from nbkern.kernels.attention.heads import PerHead
from nbkern.kernels.attention.plan import Attention, Scoring
from nbkern.kernels.attention.score_mod import ScoreMod, TaskMod
from nbkern.kernels.attention.tasks import Task
from nbkern.kernels.rows import (
    WIDE_VEC,
    Row,
    fetch_wide_rows,
    load_rows,
    prefetch_rows_before,
    unpack_wide_rows,
)
from nbkern.tile import Fragment, bool_, convert, device_function, maximum, minimum, select, uint32
from nbkern.tile.experimental import ATOM_COLUMNS, FragmentLayout, Parameter, Scalar, StridedAccess, StridedArray, bind

_integer = bind("integer")


@dataclass(frozen=True)
class Scorer:
    """A kernel parameter."""

    plan: Scoring
    layout: FragmentLayout
    is_exact: bool  # the results keep 32 bits or more
    scale: Scalar  # with a soft cap, over the cap
    softcap: Scalar
    mask: Any
    summary: Summary | None
    mod: ScoreMod | None
    k_scale: PerHead | None
    dropout: Dropout | None

    @classmethod
    def describe(cls, plan: Attention, layout: FragmentLayout) -> Scorer:
        number, dtype = Parameter(plan.sum_dtype), plan.scoring.mask
        mask, summary = (None, None) if dtype is None else (StridedArray.describe(StridedAccess(dtype)), Summary())
        mod = ScoreMod.describe(plan.scoring.function, plan.sum_dtype) if plan.scoring.function else None
        k_scale = PerHead() if plan.scoring.scales_keys else None
        dropout = Dropout() if plan.scoring.has_dropout else None
        return cls(plan.scoring, layout, plan.dtype.bits > 16, number, number, mask, summary, mod, k_scale, dropout)

    def for_task(self, task: Task) -> Scorer:
        """With its keys' scale, which is read now."""
        return replace(self, scale=self.scale * self.k_scale.of(task.key_head)) if self.k_scale else self

    @property
    def remaining_scale(self) -> Scalar:
        """What the softmax must still multiply the scores by."""
        return 1.0 if self.plan.scales_first else self.scale

    def first_block(self, task: Task) -> KeyBlock:
        return first_block(task, self.layout.warp_columns, self.summary)

    def mod_for(self, task: Task) -> TaskMod | None:
        """It reads the operands, so call it once the previous kernel is done."""
        return self.mod.for_task(task, self.layout) if self.mod else None

    def pattern_for(self, task: Task) -> QueryPattern | None:
        return self.dropout.by_queries(task, self.layout) if self.dropout else None

    def fetch(self, task: Task, block: KeyBlock) -> Fetched:
        """Call it before waiting for the products, so that the mask arrives meanwhile."""
        if self.mask is None:
            return Fetched(False, None)
        is_needed = block.meets_mask
        if self.plan.mask_vec < WIDE_VEC:
            return Fetched(is_needed, None)
        rows = self._rows(task, block, is_needed)
        prefetch_rows_before(self.layout, rows, self.mask.access.dtype, block.index > 0)
        return Fetched(is_needed, fetch_wide_rows(self.layout, rows))

    def scores(
        self, products: Fragment, task: Task, block: KeyBlock, fetched: Fetched, mod: TaskMod | None
    ) -> Fragment:
        return _windowed_if_needed(self, self.before_window(products, task, block, fetched, mod), task, block)

    def before_window(
        self, products: Fragment, task: Task, block: KeyBlock, fetched: Fetched, mod: TaskMod | None
    ) -> Fragment:
        if mod is not None:
            products = mod.applied(self.capped(products), block)
        return self.scaled(products) if self.mask is None else _masked_if_needed(self, products, task, block, fetched)

    def single(self, product: Fragment, task: Task, first_key: Scalar) -> Scalar:
        """The score, less the window, where the layout gives a thread one product."""
        score, mod = self.capped(product), self.mod_for(task)
        if mod is not None:
            score = mod.applied(score, KeyBlock(1, first_key, 0, (0, 0), None))
        if self.mask is None:
            return score.registers[0]
        batch, query, _ = task.locate_row(self.layout.thread_rows()[0])
        entry = self.mask[batch].load(query, first_key + self.layout.thread_column())
        return self._with_entry(score.registers[0], entry, hides_nan=True)

    def windowed(self, scores: Fragment, task: Task, block: KeyBlock) -> Fragment:
        """By a bit for each score. Taken a row at a time, they reach the predicates seven to an instruction."""
        origin, rows = block.first_key + scores.layout.thread_column(), []
        for index, row in enumerate(scores.layout.thread_rows()):
            low, high = task.window_of(task.scheduler.packed.divide(row)[0])
            kept = _bits_before(high - origin) & ~_bits_before(low - origin)
            rows.append(
                [
                    _integer.if_bit(kept, x, -math.inf, mask=1 << at, type=x.dtype)
                    for at, x in enumerate(scores.row(index))
                ]
            )
        return scores.each_with(rows, lambda _, score: score)

    def scaled(self, products: Fragment) -> Fragment:
        """With a user's function they already are: it is too long to copy into each branch on the mask."""
        return products if self.mod else self.capped(products)

    def capped(self, products: Fragment) -> Fragment:
        if self.plan.softcap:
            return products.each(lambda x, *_: self.softcap * arithmetic.tanh(x * self.scale, self.is_exact))
        return products.each(lambda x, *_: x * self.scale) if self.plan.scales_first else products

    @property
    def is_additive(self) -> bool:
        return self.plan.mask != bool_

    def may_hide_nan(self, block: KeyBlock) -> Scalar:
        """Adding -inf would not hide it. An unused key may hold NaN, and a user's function may return it anywhere."""
        return self.is_additive if self.mod else self.is_additive & block.has_unused

    def masked(self, products: Fragment, task: Task, block: KeyBlock, fetched: Fetched, hides_nan: bool) -> Fragment:
        dtype, vec = self.mask.access.dtype, self.plan.mask_vec
        if fetched.words is not None:
            entries = unpack_wide_rows(fetched.words, dtype)
        else:
            step = self.mask.column_stride if vec == 1 else dtype.itemsize
            entries = load_rows(self.layout, self._rows(task, block, True), dtype, vec, step)
        return self.scaled(products).each_with(entries, lambda score, entry: self._with_entry(score, entry, hides_nan))

    def _with_entry(self, score: Scalar, entry: Scalar, hides_nan: bool) -> Scalar:
        if not self.is_additive:
            return select(entry, score, -math.inf)
        added = score + convert(entry, score.dtype)
        return select(entry == -math.inf, -math.inf, added) if hides_nan else added

    def _rows(self, task: Task, block: KeyBlock, is_needed: Scalar) -> list[Row]:
        rows = []
        for batch, query, exists in map(task.locate_row, self.layout.thread_rows()):
            part = self.mask[batch].moved(query, block.first_key)
            rows.append((part.pointer, select(exists & is_needed, part.columns, 0)))
        return rows


@dataclass(frozen=True)
class Fetched:
    is_needed: Scalar
    words: tuple[tuple[Scalar, ...], ...] | None


def _bits_before(column: Scalar) -> Scalar:
    """A bit for each of a thread's 32 or fewer columns that is before this one, counted from its first."""
    column = minimum(maximum(column, 0), 16 * ATOM_COLUMNS)
    count = column // ATOM_COLUMNS * 2 + minimum(column % ATOM_COLUMNS, 2)
    return (1 << convert(count, uint32)) - 1


@device_function
def _masked_if_needed(scorer: Scorer, products: Fragment, task: Task, block: KeyBlock, fetched: Fetched) -> Fragment:
    if not fetched.is_needed:
        return scorer.scaled(products)
    if scorer.may_hide_nan(block):
        return scorer.masked(products, task, block, fetched, hides_nan=True)
    return scorer.masked(products, task, block, fetched, hides_nan=False)


@device_function
def _windowed_if_needed(scorer: Scorer, scores: Fragment, task: Task, block: KeyBlock) -> Fragment:
    return scorer.windowed(scores, task, block) if block.meets_window else scores
