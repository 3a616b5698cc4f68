"""From each framework's element types to the plan's."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbkern.plan.dtypes import BY_NAME, DType
from nbkern.plan.layout import Layout


def as_dtype(value: Any, argument_name: str) -> DType:
    """The type that a user's `dtype=` names: a NumPy, ml_dtypes or PyTorch type, or a string."""
    if isinstance(value, DType):
        return value
    if found := _known(value) if isinstance(value, type | np.dtype) else BY_NAME.get(_name_of(value)):
        return found
    raise TypeError(f"{argument_name} is {value!r}; the types that nbkern knows are {', '.join(BY_NAME)}.")


def element_type(dtype: Any, array_name: str) -> DType:
    """The type of an array's elements, from its NumPy or PyTorch dtype."""
    if found := _known(dtype):
        return found
    raise TypeError(f"{array_name} has dtype {dtype}; convert it to one of {', '.join(BY_NAME)}.")


def numpy_dtype(layout: Layout) -> np.dtype[Any]:
    return layout.dtype.numpy.newbyteorder() if layout.byte_swapped else layout.dtype.numpy


@functools.lru_cache(maxsize=128)  # NumPy takes microseconds to name a dtype
def _known(dtype: Any) -> DType | None:
    return BY_NAME.get(_name_of(dtype))


def _name_of(value: Any) -> str:
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    if isinstance(value, str) and value in BY_NAME:  # NumPy knows "bfloat16" only once ml_dtypes is imported
        return value
    try:
        return "" if value is None else np.dtype(value).name  # NumPy reads None as float64
    except (TypeError, ValueError, SyntaxError):
        return ""
