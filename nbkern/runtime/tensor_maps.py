"""A tensor map in a kernel's block of parameters, which the driver encodes in place."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

from cuda.bindings import driver as cu

from nbkern.plan.card import Card
from nbkern.plan.program import TensorMap
from nbkern.runtime.driver import failure

_replace_address = cu.cuTensorMapReplaceAddress
_NAMED_TYPES = ("float16", "bfloat16", "float32", "tfloat32", "float64", "int32", "int64")

# Drivers wrongly set bit 85 of some maps over little memory, and Blackwell then faults now and then: a known issue of
# driver 595.71.05. Some after CUDA 13.1 are reported to do so too, so the version is not asked.
_BLACKWELL = range(10, 13)  # major compute capabilities
_SMALL_MAP_BYTES = 128 * 1024
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)


@functools.cache
def _encoder(mode: str) -> Any:
    """Each new shape needs several maps, and cuda.bindings would make an object of every number in them."""
    return getattr(ctypes.PyDLL("libcuda.so.1"), f"cuTensorMapEncode{mode}")


class TensorMapSlot:
    """Its buffer, type, rank and swizzle stay, and in im2col mode its box. Its sizes and its address change."""

    __slots__ = ("_address", "_axes", "_encode", "_faulty_byte", "_in_block", "_pack", "base", "buffer", "described")

    def __init__(self, slot_address: int, described: TensorMap, card: Card) -> None:
        dtype, rank = described.dtype, len(described.sizes)
        element = dtype.name.upper() if dtype.name in _NAMED_TYPES else f"UINT{dtype.bits}"
        swizzle = f"{described.swizzle}B" if described.swizzle else "NONE"
        form = struct.Struct(f"={2 * rank - 1}Q{len(_traversal(described))}i")  # the sizes and the strides come first
        self._pack, self._axes, self._address = (
            form.pack_into,
            ctypes.create_string_buffer(form.size),
            ctypes.c_void_p(),
        )
        first, *others = (ctypes.byref(self._axes, 8 * (2 * rank - 1) + 4 * (rank - 2) * at) for at in range(3))
        traversal = (
            (others[0], *described.box, others[1]) if described.walk else [(ctypes.c_uint32 * rank)(*[1] * rank)]
        )
        self._encode = functools.partial(
            _encoder("Im2col" if described.walk else "Tiled"),
            ctypes.c_void_p(slot_address),
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
            rank,
            self._address,
            *(ctypes.byref(self._axes, 8 * words) for words in (0, rank)),
            first,
            *traversal,
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        self._in_block = cu.CUtensorMap(_ptr=slot_address)
        is_blackwell = card.capability[0] in _BLACKWELL
        self._faulty_byte = ctypes.c_uint8.from_address(slot_address + _FAULTY_BYTE) if is_blackwell else None
        self.buffer = described.pointer.buffer
        self.described = described
        self.base: int | None = None  # the buffer's address that the slot holds; None until it is encoded anew

    def point_at(self, base: int) -> None:
        is_encoded, self.base = self.base is not None, None  # an interrupt below leaves no stale claim
        described = self.described
        address = base + described.pointer.offset
        if is_encoded:
            (status,) = _replace_address(self._in_block, address)
        else:
            try:
                self._pack(self._axes, 0, *described.sizes, *described.strides, *_traversal(described))
                self._address.value = address
                status = self._encode()
            except struct.error:
                status = cu.CUresult.CUDA_ERROR_INVALID_VALUE
        if status:
            if status == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
                raise ValueError(f"TMA cannot take {described} at address {address:#x}.")
            raise failure(cu.CUresult(status))
        if self._faulty_byte is not None and _last_element(described) + 1 < _SMALL_MAP_BYTES:
            self._faulty_byte.value &= ~(1 << _FAULTY_BIT)
        self.base = base


def _traversal(described: TensorMap) -> tuple[int, ...]:
    """The driver takes the corners innermost first, like all else, although its header lists them as D, H, W."""
    walk = described.walk
    return (*walk.lower, *walk.upper, 1, *walk.steps, 1) if walk else described.box


def _last_element(described: TensorMap) -> int:
    """Its offset in bytes."""
    strides = (described.dtype.itemsize, *described.strides)
    return sum((size - 1) * stride for size, stride in zip(described.sizes, strides, strict=True))
