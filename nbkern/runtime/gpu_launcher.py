"""One kernel's block of parameters on a GPU. Every call ends here, so only what has changed is written again."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from cuda.bindings import driver as cu

from nbkern.plan.card import Card
from nbkern.plan.image import TENSOR_MAP_BYTES
from nbkern.runtime.device import PackedLaunch
from nbkern.runtime.driver import failure
from nbkern.runtime.streams import DEFAULT_STREAM, LEGACY_STREAM
from nbkern.runtime.tensor_maps import TensorMapSlot

_launch_kernel = cu.cuLaunchKernelEx


class GpuLauncher:
    def __init__(self, function: Any, launch: PackedLaunch, card: Card) -> None:
        self._function = function
        self._config = _launch_config(launch)
        self._stream = DEFAULT_STREAM
        # The driver copies the parameters during the launch, but lets other threads run meanwhile.
        self._lock = threading.Lock()

        self._storage = ctypes.create_string_buffer(len(launch.parameters) + TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(self._storage) % TENSOR_MAP_BYTES  # CUDA 13's header aligns a map to its size
        self._block = block = ctypes.addressof(self._storage) + padding
        self._table = (ctypes.c_void_p * 1)(block)
        self._table_address = ctypes.addressof(self._table)
        self._tensor_maps = [TensorMapSlot(block + at, described, card) for at, described in launch.tensor_maps]
        self._numbers_at = max((at + TENSOR_MAP_BYTES for at, _ in launch.tensor_maps), default=0)  # maps come first
        self._numbers = memoryview(self._storage).cast("B")[padding:][self._numbers_at : len(launch.parameters)]
        self._launch: PackedLaunch | None = None  # whose numbers the block holds
        self._pointers_of: object = None
        self._pointers: list[tuple[ctypes.c_uint64, int, int]] = []

    def launch(self, launch: PackedLaunch, addresses: list[int], stream: int) -> None:
        with self._lock:
            if launch is not self._launch:
                self._take_numbers(launch)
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

    def _take_numbers(self, launch: PackedLaunch) -> None:
        self._launch = None  # an interrupt below leaves no stale claim
        _, self._config.gridDimX, parameters, pointers, tensor_maps, _ = launch
        self._numbers[:] = parameters[self._numbers_at :]
        if pointers is not self._pointers_of:
            self._pointers_of, slot_at = None, ctypes.c_uint64.from_address
            self._pointers = [(slot_at(self._block + at), it.buffer, it.offset) for at, it in pointers]
            self._pointers_of = pointers
        for slot, (_, described) in zip(self._tensor_maps, tensor_maps):  # noqa: B905  (a keyword slows it)
            if described is not slot.described:
                slot.base, slot.described = None, described
        self._launch = launch


def _launch_config(launch: PackedLaunch) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimY, config.gridDimZ = 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.image.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.image.shared_bytes, LEGACY_STREAM
    attributes = [_overlap_attribute()] if launch.image.overlaps_previous else []
    attributes += [cluster_attribute(launch.image.cluster)] if launch.image.cluster > 1 else []
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _overlap_attribute() -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def cluster_attribute(blocks: int) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = blocks, 1, 1
    return attribute
