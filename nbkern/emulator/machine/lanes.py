"""Sets of threads. A set is an integer with a bit per thread; `Lanes` is the same set as arrays."""

from __future__ import annotations

import functools

import numpy as np

WARP = 32
WARP_BITS = 2**WARP - 1
WARPGROUP = 128


class Lanes:
    def __init__(self, bits: int, width: int) -> None:
        self.bits, self.width = bits, width
        packed = np.frombuffer(bits.to_bytes(width // 8, "little"), np.uint8)
        self.words = packed.view(np.uint32)  # one per warp
        self.mask = np.unpackbits(packed, bitorder="little").view(bool)
        self.index = np.flatnonzero(self.mask)
        self.count = self.index.size
        self.first = (bits & -bits).bit_length() - 1
        self.warps: list[int] = np.flatnonzero(self.words).tolist()
        self.are_whole_warps = self.count == WARP * len(self.warps)

    def take(self, values: np.ndarray) -> np.ndarray:
        """These lanes' values of a register, which holds one value per lane or a single one for all."""
        if len(values) == 1:
            return values.repeat(self.count, axis=0)
        return values if self.count == self.width else values[self.index]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The reverse of `take`, along the last axis."""
        if values.shape[-1] in (1, self.width):
            return values
        register = np.zeros((*values.shape[:-1], self.width), values.dtype)
        register[..., self.index] = values
        return register

    def by_value(self, values: np.ndarray) -> list[tuple[int, int]]:
        """Each distinct value among these lanes, with the set that holds it."""
        if len(values) == 1:
            return [(int(values[0]), self.bits)]
        distinct = dict.fromkeys(self.take(values).tolist())
        if len(distinct) == 1:
            return [(int(value), self.bits) for value in distinct]
        return [(int(value), to_bits(values == value) & self.bits) for value in distinct]


lanes_of = functools.lru_cache(maxsize=2048)(Lanes)


def to_bits(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def per_lane(values: np.ndarray, width: int) -> np.ndarray:
    return values.repeat(width) if len(values) == 1 else values
