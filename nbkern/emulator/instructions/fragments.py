"""Which thread holds which element of a tensor core's matrices.

A thread's lane is 4 * group + place. Registers come as an array of one row per register and one column per thread, and
matrices with a leading axis for the warp.
"""

from dataclasses import dataclass

import numpy as np

from nbkern.emulator.floats import FORMATS, Format
from nbkern.emulator.instructions.decoding import TYPES, Instruction


@dataclass(frozen=True)
class ByteFormat:
    name: str
    storage = np.dtype(np.uint8)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        return bits.view(TYPES[self.name]).astype(np.float64)


Factor = Format | ByteFormat
FP8 = ("e4m3", "e5m2")


def factor_formats(it: Instruction, sums: str) -> tuple[Factor, Factor]:
    """Those of `a` and `b`. Only 8-bit ones may differ."""
    if sums == "s32":
        return ByteFormat(it.required("s8", "u8")), ByteFormat(it.required("s8", "u8"))
    a = it.required(*(("f64",) if sums == "f64" else ("f16", "bf16", "tf32", *FP8)))
    return FORMATS[a], FORMATS[it.required(*(FP8 if a in FP8 else (a,)))]


def _elements(registers: np.ndarray, form: Factor) -> np.ndarray:
    """By register, warp, group, and then place and element together."""
    return form.decode(registers.view(form.storage)).reshape(len(registers), registers.shape[1] // 32, 8, -1)


def a_matrix(registers: np.ndarray, form: Factor, rows: int) -> np.ndarray:
    values = _elements(registers, form)
    by_half = values.reshape(-1, rows // 8, *values.shape[1:])
    return by_half.transpose(2, 1, 3, 0, 4).reshape(values.shape[1], rows, -1)


def b_matrix(registers: np.ndarray, form: Factor) -> np.ndarray:
    values = _elements(registers, form)
    return values.transpose(1, 0, 3, 2).reshape(values.shape[1], -1, 8)


def sums_matrix(registers: np.ndarray, rows: int) -> np.ndarray:
    warps = registers.shape[1] // 32
    return registers.reshape(-1, rows // 8, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, rows, -1)


def sums_registers(matrix: np.ndarray) -> np.ndarray:
    warps, rows, _ = matrix.shape
    return matrix.reshape(warps, rows // 8, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * 32)


def rounded_sums(total: np.ndarray, type: str) -> np.ndarray:
    """Integers wrap."""
    return total.astype(np.int64).astype(np.int32) if type == "s32" else FORMATS[type].encode(total).view(TYPES[type])
