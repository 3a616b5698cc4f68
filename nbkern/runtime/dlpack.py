"""Sharing memory with other frameworks by DLPack.

NumPy builds our capsules and frees them. It knows neither GPUs nor bfloat16 and FP8, so those two fields are set after.
cuda.core reads the others'. It does not know FP8, so it is shown bytes.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbkern.plan.dtypes import BY_NAME
from nbkern.plan.layout import Layout
from nbkern.runtime.geometry import phantom

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
NO_ORDERING = -1  # as a consumer's stream

_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
ONLY_BY_DLPACK = frozenset(_TYPE_CODES)  # the CUDA Array Interface has only NumPy's own types
_FP8_BY_CODE = {code: BY_NAME[name] for name, code in _TYPE_CODES.items() if BY_NAME[name].is_fp8}
_UNSIGNED = 1
_HEADER_BYTES = {b"dltensor": 0, b"dltensor_versioned": 32}  # before the tensor, by the capsule's name

# Prototypes of our own: ctypes.pythonapi's function objects are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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
    head = _head_in(capsule)
    head.data, head.device_type, head.device_id = address if layout.size else None, CUDA, ordinal
    if code is not None:
        head.type_code = code
    return capsule


def consume(array: Any, stream: int) -> tuple[Any, np.dtype[Any]]:
    """A `StridedMemoryView`, which holds the memory, and its elements' type."""
    from cuda.core.utils import StridedMemoryView

    fp8 = None

    def capsule_of_known_type(**keywords: Any) -> Any:
        nonlocal fp8
        capsule = array.__dlpack__(**keywords)
        head = _head_in(capsule)
        if fp8 := _FP8_BY_CODE.get(head.type_code):
            head.type_code = _UNSIGNED
        return capsule

    producer = SimpleNamespace(__dlpack__=capsule_of_known_type, __dlpack_device__=array.__dlpack_device__)
    view = StridedMemoryView.from_dlpack(producer, stream)
    return view, fp8.numpy if fp8 else view.dtype


def _head_in(capsule: Any) -> _TensorHead:
    name = _capsule_name(capsule)
    return _TensorHead.from_address(_capsule_pointer(capsule, name) + _HEADER_BYTES[name])
