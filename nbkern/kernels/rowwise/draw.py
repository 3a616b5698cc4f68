"""Sampling's second kernel: a block for each row, and a thread for each of its groups. Nothing is sorted.

`top_k` is a radix select. `top_p` rejects a token that too much mass precedes, and draws again among those before it,
which leaves the distribution exact. A draw is a race: the largest mass over an exponential variate wins, first among
the groups and then in one of them. A group's logits are read again only if more than its best token may matter.
"""

import math
from dataclasses import dataclass

from numba import cuda

from nbkern import fast, tile
from nbkern.kernels.rowwise.logits import Logits, Tokens, declared, keyword, rate_of
from nbkern.kernels.rowwise.places import indices_of
from nbkern.kernels.rowwise.plan import GROUPS, WARP_LOGITS, Sample
from nbkern.tile import convert, device_function, float32, int32, uint32, uint64
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, reinterpret

_WARPS, _ALL_LANES = GROUPS // WARP, 0xFFFFFFFF
_BIN_BITS = GROUPS.bit_length() - 1  # a thread has a bin too
_PLACE_BITS = 22  # of a token in its group
_SPARE_GROUPS = 16
BLOCK = tile.Block(warps=_WARPS, blocks_per_sm=2, reducer=tile.Reducer(), bins=tile.Tile(_WARPS, WARP, int32))


@dataclass(frozen=True)
class Group:
    """This thread's, as `summarize` found it. One beyond the row's end is all zeros."""

    best: Scalar  # key
    second: Scalar
    largest: Scalar  # logit
    mass: Scalar  # relative to that


def _group_of(lane: Scalar) -> Scalar:
    """Neighbours go to different warps, since a vocabulary's likely tokens lie close together."""
    return lane * _WARPS + tile.thread_index() // WARP


def _count(key: Scalar, low: Scalar, high: Scalar, shift: Scalar) -> None:
    with tile.when((key >= low) & (key <= high)):
        BLOCK.bins.atomic_add(divmod(convert(high - key >> shift, int32), WARP), 1)


def _count_others(tokens: Tokens, low: Scalar, high: Scalar, shift: Scalar) -> None:
    for key in tokens.keys:
        _count(key, low, high, shift)


@device_function
def _kth_key(row: Logits, own: Group, k: Scalar, low: Scalar, high: Scalar, of_all: Scalar) -> Scalar:
    """A key that exactly k tokens reach or, if not `of_all`, that a few more than k of the groups' best do.

    No key is above `high`, and k or more reach `low`. Each pass counts those between in bins, and keeps the k-th's bin.
    """
    thread, lane = tile.thread_index(), tile.lane_index()
    while low < high:
        shift = uint64(max(64 - int32(cuda.clz(high - low)) - _BIN_BITS, 0))
        is_read = of_all and own.second >= low
        if not is_read:
            _count(own.best, low, high, shift)
        waiting = uint32(cuda.ballot_sync(_ALL_LANES, is_read))
        while waiting:
            first = _group_of(int32(cuda.ffs(waiting)) - 1) * row.group_length
            for start in range(first, first + row.group_length, WARP_LOGITS):
                _count_others(row.of_lane(start), low, high, shift)
            waiting &= waiting - 1
        tile.sync_block()
        count = BLOCK.bins[thread // WARP, lane]
        BLOCK.bins[thread // WARP, lane] = 0
        reached = BLOCK.reducer.cumsum(count)
        is_kth = reached - count < k <= reached
        found, k, count = BLOCK.reducer.max((thread * is_kth, (k - reached + count) * is_kth, count * is_kth))
        high -= uint64(found) << shift
        low = high - min(high - low, (uint64(1) << shift) - 1)
        if count - k <= (0 if of_all else _SPARE_GROUPS):
            break
    return low


@device_function
def _mass_from(row: Logits, own: Group, least_key: Scalar) -> Scalar:
    """Of the group's tokens from this key up, relative to its best."""
    mass = float32(own.best >= least_key)
    waiting = uint32(cuda.ballot_sync(_ALL_LANES, own.second >= least_key))
    while waiting:
        lane = int32(cuda.ffs(waiting)) - 1
        first, largest = _group_of(lane) * row.group_length, cuda.shfl_sync(_ALL_LANES, own.largest, lane)
        part = float32(0)
        for start in range(first, first + row.group_length, WARP_LOGITS):
            part += row.of_lane(start).mass(row, largest, least_key)
        part = tile.warp_sum(part)
        if lane == tile.lane_index():
            mass = part
        waiting &= waiting - 1
    return mass


@dataclass(frozen=True)
class Race:
    seed: Scalar
    offset: Scalar
    row: Scalar

    def words(self, attempt: Scalar, place: Scalar) -> tuple[Scalar, ...]:
        return tile.philox((self.offset, self.offset >> 32, self.row, attempt << _PLACE_BITS | place), self.seed)


@device_function
def _entry(mass: Scalar, word: Scalar, name: Scalar) -> Scalar:
    """The largest wins, and has its name in its low word. Only short times win, so they use all the word's bits."""
    time = -math.log1p(-min((float32(word) + 0.5) * 2.0**-32, float32(1 - 2.0**-24)))
    return uint64(_bits(mass * fast.reciprocal(time))) << 32 | uint64(name)


def _bits(value: Scalar) -> Scalar:
    return reinterpret(value, uint32)


@device_function
def _draw(row: Logits, mass: Scalar, top: Scalar, least_key: Scalar, race: Race, attempt: Scalar) -> Scalar:
    """A token's key. `mass` is that of this thread's group from `least_key` up, relative to the logit `top`."""
    thread = tile.thread_index()
    words = race.words(attempt, thread)
    first = int32(BLOCK.reducer.max(_entry(mass, words[0], _group_of(tile.lane_index())))) * row.group_length
    entry = uint64(0)
    for place in range(thread, min(row.group_length, row.length - first), GROUPS):
        if place != thread:
            words = race.words(attempt, place)
        logit = row.at(first + place)
        if row.key(logit, first + place) >= least_key:
            entry = max(entry, _entry(row.mass(logit, top), words[1], first + place))
    index = int32(BLOCK.reducer.max(entry))
    return row.key(row.at(index), index)


def build(plan: Sample) -> Kernel:
    Rows, Seeds, Offsets, Temperatures, Counts, Shares = declared(plan)
    Keys, Floats, Results = tile.Input(uint64, 3), tile.Input(float32, 3), tile.Output(int32, plan.axes)

    @as_kernel(BLOCK)
    def draw(
        logits: Rows,
        group_length: int32,
        index_bits: int32,
        seed: uint64,
        seed_array: Seeds,
        offset: uint64,
        offset_array: Offsets,
        temperature: float32,
        temperature_array: Temperatures,
        top_k: int32,
        top_k_array: Counts,
        top_p: float32,
        top_p_array: Shares,
        keys: Keys,
        floats: Floats,
        out: Results,
    ) -> None:
        number, group = tile.block_index(), _group_of(tile.lane_index())
        place = indices_of(number, out.shape)
        own = Group(keys[number, 0, group], keys[number, 1, group], floats[number, 0, group], floats[number, 1, group])
        race = Race(keyword(seed, seed_array, place), keyword(offset, offset_array, place), number)
        heat, k = keyword(temperature, temperature_array, place), keyword(top_k, top_k_array, place)
        p, row = (
            keyword(top_p, top_p_array, place),
            Logits(plan, logits, place, group_length, index_bits, rate_of(heat)),
        )
        BLOCK.bins[tile.thread_index() // WARP, tile.lane_index()] = 0
        chosen, worst = BLOCK.reducer.max((own.best, ~own.best if own.best else uint64(0)))
        top = row.at(row.index_of(chosen))

        if heat > 0 and p > 0 and abs(top) < math.inf:
            scale, least_key, mass = row.mass(own.largest, top) if own.best else float32(0), uint64(1), own.mass
            if 0 < k < row.length:
                # The k-th of the groups' best is a floor for the k-th of all, which few other tokens reach.
                has_floor = k <= keys.shape[2]
                least_key = ~worst if has_floor else least_key
                for of_all in range(1 - has_floor, 2):
                    least_key = _kth_key(row, own, k, least_key, chosen, of_all == 1)
                mass = _mass_from(row, own, least_key)
            wanted, attempt = p * BLOCK.reducer.sum(mass * scale), int32(0)
            while True:
                chosen = _draw(row, mass * scale, top, least_key, race, attempt)
                if p >= 1:
                    break
                least_key, attempt = chosen + 1, attempt + 1
                mass = _mass_from(row, own, least_key)
                if not BLOCK.reducer.sum(mass * scale) >= wanted:
                    break
        if tile.thread_index() == 0:
            out[place] = row.index_of(chosen)

    return draw
