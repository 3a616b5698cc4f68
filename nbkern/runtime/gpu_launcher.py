"""One packed launch on a GPU. Every repeated call ends here, so whatever can be is built beforehand."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from cuda.bindings import driver as cu

from nbkern.plan.card import Card
from nbkern.plan.image import TENSOR_MAP_BYTES
from nbkern.plan.program import TensorMap
from nbkern.runtime.device import PackedLaunch
from nbkern.runtime.driver import check, failure
from nbkern.runtime.streams import DEFAULT_STREAM, LEGACY_STREAM

_launch_kernel = cu.cuLaunchKernelEx
_replace_address = cu.cuTensorMapReplaceAddress
_FLOATS = ("float16", "bfloat16", "float32", "tfloat32", "float64")

# Drivers wrongly set bit 85 of some maps over little memory, and Blackwell then faults now and then: a known issue of
# driver 595.71.05. Some after CUDA 13.1 are reported to do so too, so the version is not asked.
_BLACKWELL = range(10, 13)  # major compute capabilities
_SMALL_MAP_BYTES = 128 * 1024
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)


class GpuLauncher:
    def __init__(self, function: Any, launch: PackedLaunch, card: Card) -> None:
        self._function = function
        self._config = _launch_config(launch)
        self._stream = DEFAULT_STREAM
        # The driver copies the parameters during the launch, but lets other threads run meanwhile.
        self._lock = threading.Lock()

        self._storage = ctypes.create_string_buffer(len(launch.parameters) + TENSOR_MAP_BYTES)
        start = ctypes.addressof(self._storage)
        block = start + -start % TENSOR_MAP_BYTES  # CUDA 13's header aligns a tensor map to its size
        ctypes.memmove(block, launch.parameters, len(launch.parameters))
        self._table = (ctypes.c_void_p * 1)(block)
        self._table_address = ctypes.addressof(self._table)
        self._pointers = [
            (ctypes.c_uint64.from_address(block + at), pointer.buffer, pointer.offset)
            for at, pointer in launch.pointers
        ]
        self._tensor_maps = [_TensorMapSlot(block + at, described, card) for at, described in launch.tensor_maps]

    def launch(self, addresses: list[int], stream: int) -> None:
        with self._lock:
            for slot, buffer, offset in self._pointers:
                slot.value = addresses[buffer] + offset
            for tensor_map in self._tensor_maps:
                if tensor_map.base != addresses[tensor_map.buffer]:
                    tensor_map.point_at(addresses[tensor_map.buffer])
            if stream != self._stream:
                self._config.hStream, self._stream = stream or LEGACY_STREAM, stream
            (status,) = _launch_kernel(self._config, self._function, self._table_address, 0)
        if status:
            raise failure(status)


class _TensorMapSlot:
    __slots__ = ("_described", "_faulty_byte", "_in_block", "_slot_address", "base", "buffer")

    def __init__(self, slot_address: int, described: TensorMap, card: Card) -> None:
        self._slot_address = slot_address
        self._described = described
        self._in_block = cu.CUtensorMap(_ptr=slot_address)
        may_fault = card.capability[0] in _BLACKWELL and _last_element(described) + 1 < _SMALL_MAP_BYTES
        self._faulty_byte = ctypes.c_uint8.from_address(slot_address + _FAULTY_BYTE) if may_fault else None
        self.buffer = described.pointer.buffer
        self.base: int | None = None  # the buffer's address that the slot now holds

    def point_at(self, base: int) -> None:
        is_encoded, self.base = self.base is not None, None  # an interrupt below leaves no stale claim
        address = base + self._described.pointer.offset
        if not is_encoded:
            encoded = _encode(self._described, address)
            ctypes.memmove(self._slot_address, encoded.getPtr(), TENSOR_MAP_BYTES)
        elif status := _replace_address(self._in_block, address)[0]:
            raise failure(status)
        if self._faulty_byte is not None:
            self._faulty_byte.value &= ~(1 << _FAULTY_BIT)
        self.base = base


def _last_element(described: TensorMap) -> int:
    """Its offset in bytes."""
    strides = (described.dtype.itemsize, *described.strides)
    return sum((size - 1) * stride for size, stride in zip(described.sizes, strides, strict=True))


def _launch_config(launch: PackedLaunch) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.image.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.image.shared_bytes, LEGACY_STREAM
    if launch.image.overlaps_previous:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def _encode(described: TensorMap, address: int) -> Any:
    dtype, rank = described.dtype, len(described.sizes)
    element = dtype.name.upper() if dtype.name in (*_FLOATS, "int32", "int64") else f"UINT{dtype.bits}"
    swizzle = f"{described.swizzle}B" if described.swizzle else "NONE"
    status, encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        address,
        [cu.cuuint64_t(size) for size in described.sizes],
        [cu.cuuint64_t(stride) for stride in described.strides or (0,)],  # the driver refuses a null array
        [cu.cuuint32_t(length) for length in described.box],
        [cu.cuuint32_t(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise ValueError(f"TMA cannot take {described} at address {address:#x}.")
    return check((status, encoded))
