"""Subclasses of NumPy's array, Python numbers and lists, and whatever else NumPy can convert."""

import contextlib
import os
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from nbkern.runtime.operands.base import HostOperand


def adopt_numpy(array: Any, name: str) -> HostOperand:
    try:
        only_dlpack = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
        values = np.from_dlpack(array) if only_dlpack else np.asarray(array)
    except ValueError as error:
        raise ValueError(f"{name} cannot be made into an array: {error}") from error
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be made into an array: {error}") from error
    if values.dtype.kind in "OUS" and not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}; it must be an array, or a list, of numbers.")
    operand = HostOperand(array, name, values)
    operand.is_literal = isinstance(array, (int, float, complex, np.generic, list, tuple))
    # Anything else may have been copied on the way, and then a result written to it would be lost.
    operand.is_read_only |= not (isinstance(array, np.ndarray) or only_dlpack)
    return operand


def may_overlap(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether their spans meet, in memory or in a file that both map."""
    if np.may_share_memory(first, second):
        return True
    one, other = _place_in_file(first), _place_in_file(second)
    return bool(one and other and one[0] == other[0] and one[1] < other[2] and other[1] < one[2])


def _place_in_file(values: NDArray[Any]) -> tuple[object, int, int] | None:
    """The file, and the first byte and the one past the last."""
    root = values
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap):
        return None
    file: object = None  # files that have no name, or no longer, all count as one
    with contextlib.suppress(OSError, TypeError):
        status = os.stat(root.filename)  # type: ignore[arg-type]
        file = status.st_dev, status.st_ino
    first, end = (address - root.ctypes.data + root.offset for address in byte_bounds(values))
    return file, first, end
