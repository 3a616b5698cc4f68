"""Which thread holds which element of a tensor core's matrices.

A thread's lane is 4 * group + place. Registers come as an array of one row per register and one column per thread, and
matrices with a leading axis for the warp.
"""

import numpy as np

from nbkern.emulator.floats import Format


def _elements(registers: np.ndarray, form: Format) -> np.ndarray:
    """By register, warp, group, and then place and element together."""
    return form.decode(registers.view(form.storage)).reshape(len(registers), registers.shape[1] // 32, 8, -1)


def a_matrix(registers: np.ndarray, form: Format, rows: int) -> np.ndarray:
    values = _elements(registers, form)
    by_half = values.reshape(-1, rows // 8, *values.shape[1:])
    return by_half.transpose(2, 1, 3, 0, 4).reshape(values.shape[1], rows, -1)


def b_matrix(registers: np.ndarray, form: Format) -> np.ndarray:
    values = _elements(registers, form)
    return values.transpose(1, 0, 3, 2).reshape(values.shape[1], -1, 8)


def sums_matrix(registers: np.ndarray, rows: int) -> np.ndarray:
    warps = registers.shape[1] // 32
    return registers.reshape(-1, rows // 8, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, rows, -1)


def sums_registers(matrix: np.ndarray) -> np.ndarray:
    warps, rows, _ = matrix.shape
    return matrix.reshape(warps, rows // 8, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * 32)


def rounded_sums(total: np.ndarray, form: Format) -> np.ndarray:
    return form.encode(total).view(f"f{form.storage.itemsize}")
