"""Shares a row out among the threads that hold it.

A team holds up to 32,768 elements (16,384 of float64, 8,192 without vectors). The rest of a longer row is read again
for each sum.
"""

from __future__ import annotations

from nbkern.kernels.rowwise.plan import Team
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.block import MAX_THREADS, WARP
from nbkern.plan.dtypes import DType

_HELD_WORDS, _MOST_VECTORS = 32, 8  # of a thread, in registers
_LEAST_TEAM = 4  # so that each access fills whole sectors
_SIZES_TO_AN_OCTAVE = 4  # of teams that are a block, so that few kernels serve all widths


def team_for(count: int, vec: int, dtype: DType, words: int = _HELD_WORDS, most_threads: int = MAX_THREADS) -> Team:
    """About the smallest that holds a row of so many vectors, if any does."""
    most = min(words // (vec * ceil_div(dtype.itemsize, 4)), _MOST_VECTORS)
    threads = max(1 << (ceil_div(count, most) - 1).bit_length(), _LEAST_TEAM)
    if threads > most_threads:
        return Team(most_threads, most // 2, is_outgrown=True)
    if threads > WARP:
        threads = round_up(ceil_div(count, most), max(threads // (2 * _SIZES_TO_AN_OCTAVE), WARP))
    return Team(threads, ceil_div(count, threads))
