"""How float32 reaches the 16-bit tensor cores whole: as three bfloat16 slices that add up to each number exactly."""

from __future__ import annotations

from dataclasses import dataclass

SLICES = 3
STEP = 32  # terms. A line holds each step's slices one after another, so each is one panel of a stage's tile
SCALE = 2.0**23  # of every slice, so that none is subnormal: the ISA does not say what the tensor cores do with those
# The slices of `a` and `b` that are multiplied, the least products first. The other three are under float32's rounding.
PAIRS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)


@dataclass(frozen=True)
class Slice:
    """The pass that makes them. A block takes one step of some lines."""

    vectorized: bool  # the source has K contiguous, in whole vectors

    VEC = 4
    TERMS = 8  # of a thread
    LINES = 64
    THREADS = LINES * STEP // TERMS
