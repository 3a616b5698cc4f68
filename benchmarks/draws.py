"""Sizes that nobody chose. Each is log-uniform in its range, and a draw counts if its expected time is in SECONDS.

docs/performance.md states these ranges. To change one is to change what the published figures mean.
"""

import math
import random
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from benchmarks.shapes import LAYOUTS, Shape

Drawn = TypeVar("Drawn", bound=Hashable)

SECONDS = 5e-6, 2e-3
# Of a Hopper card in 16 bits, roughly. No draw depends on the card at hand.
_LAUNCH_SECONDS, _FLOPS, _BYTES_A_SECOND = 3e-6, 650e12, 3.5e12
_MOST_ELEMENTS = 2**28  # of one array, so that its float64 copies fit beside it
_MOST_QUERIES = 2**19  # of all heads, for the same reason


class Dice(random.Random):
    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """Both ends get a whole step's share."""
        edges = (math.log(it) for it in (least / multiple - 0.499, most / multiple + 0.499))
        return multiple * round(math.exp(self.uniform(*edges)))

    def one_in(self, count: int) -> bool:
        return not self.randrange(count)


def _distinct(family: str, count: int, seed: int, draw: Callable[[Dice, int], Drawn | None]) -> list[Drawn]:
    """`draw` also gets the place that it is to fill, and gives None for another try."""
    dice, found = Dice(f"{family} {seed}"), {}
    while len(found) < count:
        if (drawn := draw(dice, len(found))) is not None:
            found[drawn] = None
    return list(found)


def _is_in_range(flops: float, elements: tuple[int, ...]) -> bool:
    seconds = _LAUNCH_SECONDS + max(flops / _FLOPS, 2 * sum(elements) / _BYTES_A_SECOND)
    return SECONDS[0] <= seconds <= SECONDS[1] and max(elements) <= _MOST_ELEMENTS


class Products(NamedTuple):
    name: str
    m: tuple[int, int] = 16, 32768
    n: tuple[int, int] = 16, 32768
    k: tuple[int, int] = 16, 32768
    multiple: int = 8
    layouts: tuple[str, ...] = LAYOUTS  # in turn
    has_batches: bool = False  # then one draw in eight is a batch of 2 to 64
    width: float = 1  # of an element, over 16 bits
    slowness: float = 1  # of the peer's arithmetic, beyond what the width explains

    def drawn(self, count: int, seed: int) -> list[Shape]:
        def draw(dice: Dice, place: int) -> Shape | None:
            batch = dice.size(2, 64) if self.has_batches and dice.one_in(8) else 1
            m, n, k = (dice.size(*ends, self.multiple) for ends in (self.m, self.n, self.k))
            elements = tuple(round(batch * it) for it in (m * k * self.width, k * n * self.width, m * n))
            is_kept = _is_in_range(2 * batch * m * n * k * self.width * self.slowness, elements)
            return (batch, m, n, k, self.layouts[place % len(self.layouts)]) if is_kept else None

        return _distinct(self.name, count, seed, draw)


PRODUCTS = Products("products", has_batches=True)
FLOAT32 = PRODUCTS._replace(name="float32", width=2, slowness=6)
FLOAT64 = PRODUCTS._replace(name="float64", width=4, slowness=3)
COMPLEX128 = PRODUCTS._replace(name="complex128", width=8, slowness=6)
LINEARS = Products("linears", (16, 65536), (256, 16384), (256, 16384), layouts=("a@b.T",))
FP8 = Products("fp8", (16, 32768), (256, 32768), (256, 32768), 16, ("a@b.T",), width=0.5)
SOFTMAXES = Products("softmaxes", (256, 65536), (64, 8192), (32, 2048), layouts=LAYOUTS[:2])
PROLOGUES = LINEARS._replace(name="prologues", layouts=LAYOUTS[:2])


class Attention(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    dim: int
    is_causal: bool
    layout: str


def attentions(count: int, seed: int) -> list[Attention]:
    """Causal, causal, full, and with a number of queries of its own, in turn."""

    def draw(dice: Dice, place: int) -> Attention | None:
        keys, dim, is_causal = dice.size(64, 32768, 8), dice.size(32, 256, 16), place % 4 < 2
        queries = dice.size(64, 32768, 8) if place % 4 == 3 else keys
        sharing, layout = dice.choice((1, 1, 4, 8)), dice.choice(("bhsd", "bshd"))
        for _ in range(100):  # only these are drawn again, so that long and short calls stay as likely as the others
            batch, key_heads = dice.size(1, 64), dice.size(1, 64 // sharing)
            q, k = batch * key_heads * sharing * queries * dim, batch * key_heads * keys * dim
            if _is_in_range(q * keys * (2 if is_causal else 4), (q, q, k, k)) and q // dim <= _MOST_QUERIES:
                return Attention(batch, key_heads * sharing, key_heads, queries, keys, dim, is_causal, layout)
        return None

    return _distinct("attention", count, seed, draw)


class Pyramid(NamedTuple):
    batch: int
    queries: int | None  # None for an encoder
    levels: tuple[tuple[int, int], ...]
    heads: int
    channels: int
    points: int
    spread: float | None  # None for uniform samples


def pyramids(count: int, seed: int) -> list[Pyramid]:
    """Every fourth is a decoder's."""

    def draw(dice: Dice, place: int) -> Pyramid | None:
        height, width, depth = dice.size(32, 256), dice.size(32, 256), dice.randint(3, 5)
        levels = tuple((-(-height >> level), -(-width >> level)) for level in range(depth))
        pixels = sum(map(math.prod, levels))
        batch, queries = dice.size(1, 16), dice.size(100, 2000) if place % 4 == 3 else None
        heads, channels, points = (dice.choice(its) for its in ((4, 8, 16), (16, 32, 64), (2, 4, 8)))
        samples = batch * (queries or pixels) * heads * channels * points  # of each level
        if not _is_in_range(0, (samples,) * depth) or batch * pixels * heads * channels > _MOST_ELEMENTS:
            return None
        return Pyramid(batch, queries, levels, heads, channels, points, dice.choice((2.0, None)))

    return _distinct("pyramids", count, seed, draw)


class Layer(NamedTuple):
    """A convolution with square filters, padded by half of them."""

    images: int
    height: int
    width: int
    channels: int
    filters: int
    taps: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __str__(self) -> str:
        others = "".join(f" {name[0]}{value}" for name, value in list(self._asdict().items())[-3:] if value > 1)
        return "{}x{}x{} {}-{} {}x{}".format(*self[:6], self.taps) + others

    @property
    def keywords(self) -> dict[str, int]:
        padding = self.taps // 2 * self.dilation
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of x, the weight and the result."""
        sizes, weight = (self.height, self.width), (self.filters, self.channels // self.groups, self.taps, self.taps)
        result = self.images, self.filters, *(-(-size // self.stride) for size in sizes)
        return (self.images, self.channels, *sizes), weight, result

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shapes[2]) * math.prod(self.shapes[1][1:])


def convolutions(count: int, seed: int) -> list[Layer]:
    def draw(dice: Dice, place: int) -> Layer | None:
        sizes = dice.size(1, 256), dice.size(7, 256), dice.size(7, 256), dice.size(16, 2048, 8), dice.size(16, 2048, 8)
        taps = (3, 1, 3, 5, 3, 1, 3, 7)[place % 8]
        layer = Layer(*sizes, taps, 1 + dice.one_in(4), 1 + (taps > 1 and dice.one_in(8)))
        return layer if _is_in_range(layer.flops, tuple(map(math.prod, layer.shapes))) else None

    return _distinct("convolutions", count, seed, draw)
