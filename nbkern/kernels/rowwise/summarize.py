"""Sampling's first kernel, which reads the logits on all SMs. A warp finds a group's two best keys, and its mass."""

import math

from nbkern import tile
from nbkern.kernels.rowwise.logits import Logits, Tokens, declared, keyword, rate_of
from nbkern.kernels.rowwise.places import indices_of
from nbkern.kernels.rowwise.plan import THREADS, WARP_LOGITS, Sample
from nbkern.tile import float32, int32, maximum, minimum, uint64
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel

_WARPS = THREADS // WARP


def _two_best(best: Scalar, second: Scalar, tokens: Tokens) -> tuple[Scalar, Scalar]:
    for key in tokens.keys:
        best, second = maximum(best, key), maximum(second, minimum(best, key))
    return best, second


def _largest(so_far: Scalar, tokens: Tokens) -> Scalar:
    return maximum(so_far, *tokens.logits)


def build(plan: Sample) -> Kernel:
    Rows, _, _, Temperatures, _, _ = declared(plan)
    Keys, Floats = tile.Output(uint64, 3), tile.Output(float32, 3)

    @as_kernel(tile.Block(warps=_WARPS, blocks_per_sm=8))
    def summarize(
        logits: Rows,
        group_length: int32,
        index_bits: int32,
        temperature: float32,
        temperature_array: Temperatures,
        keys: Keys,
        floats: Floats,
    ) -> None:
        number, group = indices_of(tile.block_index() * _WARPS + tile.warp_index(), (keys.shape[0], keys.shape[2]))
        place = indices_of(number, logits.shape[:-1])
        rate = rate_of(keyword(temperature, temperature_array, place))
        row = Logits(plan, logits, place, group_length, index_bits, rate)
        best = second = uint64(0)
        largest, mass = float32(-math.inf), float32(0)
        for start in range(group * group_length, (group + 1) * group_length, WARP_LOGITS):
            tokens = row.of_lane(start)
            best, second = _two_best(best, second, tokens)
            earlier, largest = largest, _largest(largest, tokens)
            mass = mass * row.mass(earlier, largest) + tokens.mass(row, largest, 0)
        of_group, reference = tile.warp_max(best), tile.warp_max(largest)
        second = tile.warp_max(second if best == of_group else best)
        mass = tile.warp_sum(mass * row.mass(largest, reference))
        if tile.lane_index() == 0:
            keys[number, 0, group], keys[number, 1, group] = of_group, second
            floats[number, 0, group], floats[number, 1, group] = reference, mass

    return summarize
