"""A row of logits, as both of sampling's kernels see it.

Each token has a *key*, a positive integer that is larger for a larger logit and, among equal ones, for a lower index.
So no two are equal, and whatever `top_k` and `top_p` keep is the tokens from some key up. The row is cut into
*groups* of adjacent tokens, by its length alone. A token's *mass* is its probability before normalizing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkern import fast, tile
from nbkern.kernels.rowwise.plan import LANE_LOGITS, Sample
from nbkern.tile import convert, float32, int32, select, uint32, uint64
from nbkern.tile.experimental import Scalar, reinterpret

_LARGEST, _SMALLEST = (2 - 2**-23) * 2.0**127, 2.0**-126  # normal float32
_SIGN = 0x80000000
_UNUSED_BITS = {tile.bfloat16: 16, tile.float16: 13}  # of a float32; without them, a search takes fewer passes


@dataclass(frozen=True)
class Logits:
    plan: Sample
    array: Any
    row: tuple[Scalar, ...]
    group_length: Scalar
    index_bits: Scalar  # of a key
    rate: Scalar  # a logit that is 1 less has 2 ** -rate times the mass

    @property
    def length(self) -> Scalar:
        return self.array.shape[-1]

    def at(self, index: Scalar) -> Scalar:
        return convert(self.array[self.row, index], float32)

    def key(self, logit: Scalar, index: Scalar) -> Scalar:
        """NaN counts as the largest, and the two zeros as equal."""
        bits = reinterpret(logit, uint32)
        rank = select(logit != logit, 0xFFFFFFFF, select(logit < 0, ~bits, bits | _SIGN))
        step = convert(1, uint32) << convert(self.index_bits, uint32)
        rank >>= _UNUSED_BITS.get(self.plan.dtype, 0)
        return convert(rank, uint64) * step + (step - 1 - convert(index, uint32))

    def index_of(self, key: Scalar) -> Scalar:
        return ~convert(key, int32) & (1 << self.index_bits) - 1

    def mass(self, logit: Scalar, reference: Scalar) -> Scalar:
        """Relative to a logit that is no smaller."""
        return fast.exp2((logit - tile.maximum(reference, -_LARGEST)) * self.rate)

    def of_lane(self, start: Scalar) -> Tokens:
        """This lane's, of the WARP_LOGITS from `start` on. They are the same for any `vec`, and so are their sums."""
        first, vec, logits, keys = start + tile.lane_index() * LANE_LOGITS, self.plan.vec, [], []
        for step in range(0, LANE_LOGITS, vec):
            exists = first + step < self.length
            for at, logit in enumerate(self.array.vectors[self.row, (first + step) // vec].to(float32).values):
                logits.append(select(exists, logit, -math.inf))
                keys.append(select(exists, self.key(logit, first + step + at), 0))
        return Tokens(tuple(logits), tuple(keys))


@dataclass(frozen=True)
class Tokens:
    """Those beyond the row's end have the key 0 and no mass."""

    logits: tuple[Scalar, ...]
    keys: tuple[Scalar, ...]

    def mass(self, row: Logits, reference: Scalar, least_key: Scalar) -> Scalar:
        pairs = zip(self.logits, self.keys, strict=True)
        return tile.Vector(tuple(select(key >= least_key, row.mass(it, reference), 0) for it, key in pairs)).sum()


def rate_of(temperature: Scalar) -> Scalar:
    """Neither zero nor infinite, either of which could make a NaN."""
    return tile.minimum(tile.maximum(math.log2(math.e) / temperature, _SMALLEST), _LARGEST)


def keyword(number: Scalar, array: Any, row: tuple[Scalar, ...]) -> Scalar:
    """Where it is a number, its array is empty. It has the number's type."""
    value = array[row]
    if number.dtype == int32:
        value = tile.minimum(tile.maximum(value, 0), 2**31 - 1)
    return select(array.shape[0] > 0, convert(value, number.dtype), number)


def declared(plan: Sample) -> tuple[Any, ...]:
    """The logits, and the array of each keyword."""
    keywords = (tile.Input(dtype, plan.axes) for dtype in plan.keywords)
    return tile.Input(plan.dtype, plan.axes + 1, vec=plan.vec), *keywords
