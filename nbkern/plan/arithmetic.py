"""Integer helpers."""

import numbers
from collections.abc import Sequence
from typing import Any

MAX_COUNT = 2**31 - 2**20  # kernels count in 32 bits, and run a little past the end
MAX_LENGTH = MAX_COUNT // 2  # of an axis; a complex one is doubled


def is_integer(value: Any, least: float = float("-inf")) -> bool:
    """Python's or NumPy's, and no bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def divisor(value: int) -> dict[str, int]:
    """The argument for a `Divisor`: n // value == n * multiplier >> shift for every n in [0, 2**31)."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << shift, value), "shift": shift}


def divisors(shape: Sequence[int], count: int) -> dict[str, dict[str, int]]:
    """The argument for a tuple of `count` divisors that unravel an index into `shape`, innermost axis first."""
    return {str(axis): divisor(length) for axis, length in enumerate((*shape[::-1], *[1] * count)[:count])}


def is_power_of_two(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0
