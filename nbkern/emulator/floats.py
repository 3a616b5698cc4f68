"""Floating-point formats, and rounding to them exactly once.

Arithmetic is done in float64. A result is a pair: the nearest float64, and an error whose sign says on which side of it
the exact value lies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

Exact = tuple[np.ndarray, np.ndarray | None]
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@dataclass(frozen=True)
class Format:
    name: str
    storage: np.dtype  # unsigned
    precision: int  # bits, the hidden one included
    smallest_normal: float
    largest: float
    nan: int  # the one that arithmetic gives

    @property
    def sign(self) -> int:
        return 1 << 8 * self.storage.itemsize - 1

    def decode(self, bits: np.ndarray) -> np.ndarray:
        if self.storage.itemsize <= 2:
            return _values_of(self.name).take(bits)
        if self.name == "f64":
            return bits.view(np.float64)
        return (bits & 0xFFFFE000 if self.name == "tf32" else bits).view(np.float32).astype(np.float64)

    def encode(self, value: np.ndarray, error: np.ndarray | None = None, mode: str = "rn") -> np.ndarray:
        if self.name == "f64":
            return (value if mode == "rn" or error is None else _directed(value, error, mode)).view(np.uint64)
        if error is not None and np.count_nonzero(error):
            value = _to_odd(value, error)
        if mode != "rn" or self.name not in ("f16", "f32"):
            value = self._rounded(value, mode)
        if self.storage.itemsize == 1:
            bits = (_values_of(self.name)[: self.sign].searchsorted(abs(value)) | np.signbit(value) << 7).astype("u1")
        elif self.name == "f16":
            bits = value.astype(np.float16).view(np.uint16)
        else:
            bits = value.astype(np.float32).view(np.uint32)
            bits = (bits >> 16).astype(np.uint16) if self.name == "bf16" else bits
        bits[value != value] = self.nan
        return bits

    def flush(self, bits: np.ndarray) -> np.ndarray:
        """Subnormals become zeros of the same sign."""
        return np.where(np.abs(self.decode(bits)) < self.smallest_normal, bits & self.sign, bits)

    def _rounded(self, value: np.ndarray, mode: str) -> np.ndarray:
        exponent = np.frexp(np.maximum(np.abs(value), self.smallest_normal))[1]
        unit = np.ldexp(1.0, exponent - self.precision)
        rounded = ROUNDINGS[mode](value / unit) * unit
        if mode in ("rn", "rna"):
            return rounded
        low, high = -np.inf if mode == "rm" else -self.largest, np.inf if mode == "rp" else self.largest
        return np.where(np.isinf(value), value, np.clip(rounded, low, high))


FORMATS = {
    it.name: it
    for it in (
        Format("e4m3", np.dtype(np.uint8), 4, 2.0**-6, 448.0, 0x7F),
        Format("e5m2", np.dtype(np.uint8), 3, 2.0**-14, 57344.0, 0x7F),
        Format("f16", np.dtype(np.uint16), 11, 2.0**-14, 65504.0, 0x7FFF),
        Format("bf16", np.dtype(np.uint16), 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127, 0x7FFF),
        Format("tf32", np.dtype(np.uint32), 11, 2.0**-126, (2 - 2.0**-10) * 2.0**127, 0x7FFFE000),
        Format("f32", np.dtype(np.uint32), 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127, 0x7FFFFFFF),
        Format("f64", np.dtype(np.uint64), 53, 2.0**-1022, float(np.finfo(np.float64).max), 0xFFF8 << 48),
    )
}


@functools.cache
def _values_of(name: str) -> np.ndarray:
    if name == "e5m2":
        return _values_of("f16")[::256]
    if name == "e4m3":
        magnitudes = np.append(_values_of("f16")[: 127 * 128 : 128] * 256, np.nan)
        return np.concatenate([magnitudes, -magnitudes])
    bits = np.arange(2**16, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        return (bits.astype(np.uint16).view(np.float16) if name == "f16" else (bits << 16).view(np.float32)).astype(
            float
        )


def exact_sum(a: np.ndarray, b: np.ndarray, mode: str = "rn") -> tuple[np.ndarray, np.ndarray]:
    """Knuth's two-sum. When rounding down, a sum that cancels is -0."""
    total = -(-a - b) if mode == "rm" else a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def fused_multiply_add_f64(a: np.ndarray, b: np.ndarray, c: np.ndarray, mode: str) -> Exact:
    """Boldo and Melquiond's emulation, with rational arithmetic where it does not hold."""
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = exact_sum(c, product, mode)
    rest = _to_odd(*exact_sum(total_error, product_error))
    value, error = exact_sum(total, rest)
    special = ~(np.isfinite(a) & np.isfinite(b) & np.isfinite(c))
    value = np.where(special, np.where(np.isfinite(a) & np.isfinite(b), c, total), np.where(rest == 0, total, value))
    extreme = ~special & (a != 0) & (b != 0) & (~np.isfinite(error) | (np.abs(product) < 2.0**-900))
    value = np.where(~special & ((a == 0) | (b == 0)), total, value)
    for at in zip(*np.nonzero(extreme), strict=True):
        exact = Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at])
        value[at], error[at] = _nearest(exact) if exact else (total[at], 0)
    return value, error


def side_of_exact(value: np.ndarray, excess: Callable[..., Fraction], *operands: np.ndarray) -> np.ndarray:
    """The error of a float64 `value`, from `excess(value, *operands)`, which has the sign of exact minus value."""
    error = np.zeros(value.shape)
    for lane, (result, *inputs) in enumerate(zip(*np.broadcast_arrays(value, *operands), strict=True)):
        if all(math.isfinite(x) and x for x in inputs) and not math.isnan(result):
            found = -result if math.isinf(result) else excess(*map(Fraction, (result, *inputs)))
            error[lane] = int(found > 0) - int(found < 0)
    return error


def _nearest(exact: Fraction) -> tuple[float, int]:
    try:
        value = float(exact)
    except OverflowError:
        return (math.inf, -1) if exact > 0 else (-math.inf, 1)
    return value, (exact > value) - (exact < value)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _to_odd(value: np.ndarray, error: np.ndarray) -> np.ndarray:
    """An inexact value gets an odd last bit, after which rounding to fewer bits is as from the exact value."""
    moves = (np.abs(error) > 0) & (value.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(value, error * np.inf), value)


def _directed(value: np.ndarray, error: np.ndarray, mode: str) -> np.ndarray:
    if mode == "rz":
        return np.where(np.sign(error) * np.sign(value) < 0, np.nextafter(value, 0), value)
    towards = np.inf if mode == "rp" else -np.inf
    return np.where(error * towards > 0, np.nextafter(value, towards), value)
