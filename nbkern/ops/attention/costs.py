"""The cost model of Hopper's forward kernel, in µs. It ranks tilings, splits of the keys and a cut of the queries."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from nbkern.kernels.attention.plan import stored_width
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.tilings import Tiling
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.traced import atomic, decided, least, most

MOST_PARTS = 64
FEWEST_TO_CUT = 32  # queries
MOST_WAVES_TO_SPLIT = 4  # more would take much scratch, for little gain

_LAUNCH = 2.9
_BYTES_FOR_EACH_SM = 27e3  # in a µs, from memory
_RAGGED_LINE = 2.05e-3  # for TMA to load one panel of one key, if it must zero some of a head's columns
_CROWDING = 0.85  # over the blocks to an SM: how little a block gains where the others have no task
_DIAGONAL = 1.22  # of a task's own cost, where it applies a window
_MERGE, _MERGE_FOR_EACH_PART = 2.0, 0.15
_LEAST_GAIN = 1.03  # of a further launch
_SHORTEST_TO_CUT = 40.0
_QUERIES_IN_CLASS = 16  # at most, with no window


class Sizes(NamedTuple):
    """A class of problems. With sequences of different lengths, those of a typical one."""

    key_heads: int  # of all sequences together
    ratio: int  # heads to a head of keys
    queries: int
    keys: int  # that the last query sees, or would without a left bound
    first_keys: int  # the same for the first
    band: int  # the most that any query sees
    dim: int
    value_dim: int
    sms: int

    @classmethod
    def of(cls, problem: Problem, sms: int) -> Sizes:
        *batch, heads, _, dim = problem.q.shape
        queries, keys = problem.typical_queries, problem.typical_keys
        first = band = keys
        left, right = problem.window
        if right is not None:
            first = least(most(right + 1 + (keys - queries if problem.bottom_right else 0), 1), keys)
            keys = least(first + queries - 1, keys)
            if left is not None:
                first, band = keys, left + right + 1
        # Tiles of equal length end in waves, which a few more queries can add to.
        queries = _rounded(queries, _QUERIES_IN_CLASS if right is None else 2**30)
        keys, first, band = (_rounded(it, 2**30) for it in (keys, first, least(band, keys)))
        key_heads = math.prod(batch) * problem.sequences * problem.keys.heads
        return cls(key_heads, heads // problem.keys.heads, queries, keys, first, band, dim, problem.keys.value_dim, sms)


class Estimate(NamedTuple):
    time: float
    tiling: Tiling
    packed: int
    parts: int


def quickest(tilings: tuple[Tiling, ...], sizes: Sizes) -> tuple[Tiling, int, int]:
    """The tiling, the heads to pack and the parts of the keys. A trace serves any number of parts over one."""
    return *decided(_tiling_and_packing, tilings, sizes), _parts(tilings, *sizes)


def leading_queries(tilings: tuple[Tiling, ...], sizes: Sizes) -> int:
    """Those that fill whole waves or whole tiles, if the others are quicker in a launch of their own. Otherwise 0."""
    count: int = _leading_queries(tilings, *sizes)
    return count


def packings_for(ratio: int, rows: int) -> list[int]:
    """The numbers of heads that can share a tile, where `ratio` share their keys."""
    return [packed for packed in range(1, min(ratio, rows) + 1) if ratio % packed == 0]


@atomic
def _rounded(size: int, coarsest: int) -> int:
    """Sixteen classes in each octave."""
    return round_up(size, min(1 << max((size - 1).bit_length() - 5, 0), coarsest))


def _tiling_and_packing(tilings: tuple[Tiling, ...], sizes: Sizes) -> tuple[Tiling, int]:
    return _best(tilings, sizes)[1:3]


@atomic
@functools.lru_cache(1024)
def _parts(tilings: tuple[Tiling, ...], *sizes: int) -> int:
    return _best(tilings, Sizes(*sizes)).parts


@atomic
@functools.lru_cache(1024)
def _leading_queries(tilings: tuple[Tiling, ...], *numbers: int) -> int:
    sizes = Sizes(*numbers)
    together = _best(tilings, sizes).time
    if together < _SHORTEST_TO_CUT:
        return 0
    tiling = min(tilings, key=lambda it: _step(it, sizes) / (it.rows * it.keys))
    packed, tasks = _packing(tiling.rows, sizes)
    workers, heads = sizes.sms * tiling.resident, sizes.key_heads * sizes.ratio // packed
    per_tile, options = tiling.rows // packed, [(together / _LEAST_GAIN, 0)]
    for tiles in {tasks // workers * workers // heads, sizes.queries // per_tile}:
        count = tiles * per_tile // _QUERIES_IN_CLASS * _QUERIES_IN_CLASS
        if 0 < count <= sizes.queries - _QUERIES_IN_CLASS:
            times = (_best(tilings, sizes._replace(queries=it)).time for it in (count, sizes.queries - count))
            options.append((sum(times), count))
    return min(options)[1]


@functools.lru_cache(4096)
def _best(tilings: tuple[Tiling, ...], sizes: Sizes) -> Estimate:
    return min(estimate for tiling in tilings for estimate in estimates(tiling, sizes))


def estimates(tiling: Tiling, sizes: Sizes) -> Iterable[Estimate]:
    """With the keys whole, and in each number of parts that is worth a thought."""
    (packed, tasks), width = _packing(tiling.rows, sizes), (sizes.dim + sizes.value_dim) / 200
    per_tile, step = tiling.rows // packed, _step(tiling, sizes)
    longest = ceil_div(min(sizes.keys, sizes.band + per_tile + tiling.keys // 2), tiling.keys)
    beyond_diagonal = (tiling.keys - math.gcd(per_tile, tiling.keys)) / 2
    shortest = min((sizes.first_keys - 1 + per_tile + beyond_diagonal) / tiling.keys, longest)
    is_even = sizes.first_keys == sizes.keys
    own = (tiling.task[0] + tiling.task[1] * width) * (1 if is_even and sizes.band == sizes.keys else _DIAGONAL)
    rows, bandwidth = sizes.key_heads * sizes.ratio * sizes.queries, _BYTES_FOR_EACH_SM * sizes.sms
    memory = 2 * (rows + sizes.key_heads * sizes.keys) * (sizes.dim + sizes.value_dim) / bandwidth
    ragged_panels = sum(ceil_div(dim, 64) for dim in (sizes.dim, sizes.value_dim) if dim != stored_width(dim))
    loading = _RAGGED_LINE * tiling.keys * ragged_panels
    for parts in _part_counts(tiling, tasks, longest, sizes.sms):
        most_steps = ceil_div(longest, parts)
        fewest_steps = most_steps if is_even else shortest / parts
        busy = _busy(tiling, tasks * parts, sizes.sms, fewest_steps * step + own, most_steps * step + own, parts > 1)
        if loading:
            busy = max(
                busy, _makespan(tasks * parts, sizes.sms, fewest_steps * loading + own, most_steps * loading + own)
            )
        time = _LAUNCH + (busy**6 + memory**6) ** (1 / 6)
        if parts > 1:
            time += _MERGE + parts * (_MERGE_FOR_EACH_PART + 8 * rows * sizes.value_dim / bandwidth)
        yield Estimate(time * _LEAST_GAIN if parts > 1 else time, tiling, packed, parts)


def _step(tiling: Tiling, sizes: Sizes) -> float:
    return tiling.step[0] + tiling.step[1] * (sizes.dim + sizes.value_dim) / 200


def _busy(tiling: Tiling, tasks: int, sms: int, shortest: float, longest: float, is_split: bool) -> float:
    """Blocks that share an SM lie between taking its tasks one after another and each having a fixed share of it."""
    serial, resident = _makespan(tasks, sms, shortest, longest), tiling.resident
    if resident == 1:
        return serial
    crowded = resident * _makespan(tasks, sms * resident, shortest, longest)
    if is_split:  # blocks that start behind a merge do not spread evenly over the SMs
        return crowded
    long_ones_meet = shortest < longest and tasks <= sms * resident
    return serial + (crowded - serial) * (0.5 if long_ones_meet else _CROWDING / resident)


def _packing(rows: int, sizes: Sizes) -> tuple[int, int]:
    """The packing that gives the fewest tasks, and their number. Of equals, the fewer queries waste less diagonal."""
    packings = packings_for(sizes.ratio, rows)
    tasks = {packed: sizes.ratio // packed * ceil_div(sizes.queries, rows // packed) for packed in packings}
    packed = min(packings if sizes.first_keys == sizes.band else packings[::-1], key=tasks.__getitem__)
    return packed, tasks[packed] * sizes.key_heads


def _part_counts(tiling: Tiling, tasks: int, steps: int, sms: int) -> set[int]:
    workers = sms * tiling.resident
    if not tiling.may_split or tasks >= MOST_WAVES_TO_SPLIT * workers:
        return {1}
    counts = (
        range(2, 7)
        if 3 * tasks > workers
        else (sms // tasks, workers // tasks // 2, workers // tasks, 2 * workers // tasks)
    )
    return {1, *(max(min(count, steps, MOST_PARTS), 1) for count in counts)}


def _makespan(tasks: int, workers: int, shortest: float, longest: float) -> float:
    """Of tasks whose times fall evenly from the longest to the shortest, and which are dealt back and forth."""
    double_waves, rest = divmod(tasks, 2 * workers)
    excess = (longest - shortest) * rest / tasks  # of the first task of the rest, over the shortest
    last = shortest + excess if rest else 0
    if rest > workers:
        last = max(last, 2 * (last - excess * workers / rest))
    return double_waves * (longest + shortest + excess) + last
