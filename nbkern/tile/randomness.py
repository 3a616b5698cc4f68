"""Random numbers that are a function of a counter and a key, so that threads need no state and no order."""

from __future__ import annotations

from nbkern.compiler import Scalar, Value, convert
from nbkern.plan.dtypes import float32, uint32, uint64

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def philox(counter: tuple[Scalar, ...], key: Scalar) -> tuple[Value, ...]:
    """Philox4x32-10, a random generator with no state. `philox((i, step), seed)` is the same whichever thread asks.

    Args:
        counter: A tuple of up to four 32-bit integers.
        key: A 64-bit integer.

    Returns:
        A tuple of four random uint32.
    """
    if not isinstance(counter, tuple) or len(counter) > 4:
        raise TypeError(f"the counter is {counter!r}; it must be a tuple of up to four integers")
    a, b, c, d = (convert(_bits(word), uint32) for word in (*counter, 0, 0, 0, 0)[:4])
    keys = _halves(_bits(key))
    for _ in range(_ROUNDS):
        (low_a, high_a), (low_c, high_c) = (
            _halves(convert(word, uint64) * multiplier) for word, multiplier in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    return a, b, c, d


def uniform(word: Scalar) -> Value:
    """A float32 strictly between 0 and 1, from the upper 23 bits of a random word."""
    return (convert(convert(word, uint32) >> 9, float32) + 0.5) * 2.0**-23


def _bits(integer: Scalar) -> Value:
    if not (integer.dtype.is_integer if isinstance(integer, Value) else isinstance(integer, int)):
        raise TypeError(f"philox takes integers, not {integer!r}")
    return convert(integer if isinstance(integer, Value) else integer % 2**64, uint64)


def _halves(wide: Value) -> tuple[Value, Value]:
    return convert(wide, uint32), convert(wide >> 32, uint32)
