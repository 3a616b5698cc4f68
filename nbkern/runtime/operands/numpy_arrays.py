"""Subclasses of NumPy's array, Python numbers and lists, and whatever else NumPy can convert."""

from typing import Any

import numpy as np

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
