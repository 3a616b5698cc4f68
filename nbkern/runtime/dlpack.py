"""Handing our memory to other frameworks by DLPack.

NumPy builds the capsule and frees it. It knows neither GPUs nor bfloat16 and FP8, so those two fields are set after.
"""

from __future__ import annotations

import ctypes
from typing import Any

from nbkern.plan.layout import Layout
from nbkern.runtime.geometry import phantom

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
NO_ORDERING = -1  # as a consumer's stream

_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_VERSIONED_HEADER_BYTES = 32


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def export(layout: Layout, address: int, ordinal: int, owner: object, max_version: tuple[int, int] | None) -> Any:
    """A capsule that keeps `owner` alive."""
    if layout.byte_swapped:
        raise BufferError("DLPack cannot describe a byte-swapped array.")
    code = _TYPE_CODES.get(layout.dtype.name)
    typestr = layout.dtype.numpy.str if code is None else f"<u{layout.dtype.itemsize}"
    capsule = phantom(layout, address, typestr, owner).__dlpack__(max_version=max_version)

    is_versioned = max_version is not None and max_version[0] >= 1
    # A prototype of our own: ctypes.pythonapi's function objects are shared with every other library.
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    managed = pointer_in(capsule, b"dltensor_versioned" if is_versioned else b"dltensor")
    head = _TensorHead.from_address(managed + (_VERSIONED_HEADER_BYTES if is_versioned else 0))
    head.data, head.device_type, head.device_id = address if layout.size else None, CUDA, ordinal
    if code is not None:
        head.type_code = code
    return capsule
