"""The errors of approximate instructions: within the PTX ISA's bounds, and fixed by the seed and the operands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkern.emulator.floats import Format

# The ISA's bounds in float32. Its 16-bit forms are held to one unit of the last place, which is within theirs.
_LAST_PLACES = {"div": 2.0, "ex2": 2.0, "rcp": 1.0}
_RELATIVE = {"lg2": 2.0**-22, "rsqrt": 2.0**-22.9, "sqrt": 2.0**-23, "tanh": 2.0**-11}
_ABSOLUTE = {"cos": 2.0**-20.5, "sin": 2.0**-20.5}
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def erring(name: str, form: Format, exact: np.ndarray, operands: Sequence[np.ndarray], seed: int) -> np.ndarray:
    """A value which is still within the bound once it is rounded to `form`."""
    size = np.abs(exact)
    last_place = np.ldexp(1.0, np.frexp(np.maximum(size, form.smallest_normal))[1] - form.precision)
    if form.name != "f32" or name in _LAST_PLACES:
        bound = last_place * (_LAST_PLACES[name] if form.name == "f32" else 1)
    else:
        bound = _ABSOLUTE[name] if name in _ABSOLUTE else _RELATIVE[name] * size
    moved = exact + np.maximum(bound - last_place / 2, 0) * _noise(operands, seed)
    if name in ("cos", "sin", "tanh"):
        moved = np.clip(moved, -1, 1)
    # The hardware interpolates in tables of the mantissa, so it is exact where only the exponent matters.
    is_exact = np.abs(np.frexp(operands[1] if name == "div" else operands[0] if name == "lg2" else exact)[0]) == 0.5
    return np.where(is_exact | (size == 0) | ~(np.abs(moved) <= form.largest), exact, moved)


def _noise(operands: Sequence[np.ndarray], seed: int) -> np.ndarray:
    """From -1 to 1. As on a GPU, equal operands give equal results, whichever thread asks and whenever."""
    state = np.full(operands[0].shape, hash((seed, 1)) % 2**64, np.uint64)
    for operand in operands:
        bits = operand.view(np.uint64)
        state = (state ^ bits ^ bits >> 32) * _MIXER
        state = (state ^ state >> 29) * _MIXER
    return state.view(np.int64) * 2.0**-63
