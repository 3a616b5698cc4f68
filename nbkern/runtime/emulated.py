"""The emulator as a device. It finishes each launch before returning, so streams mean nothing to it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from nbkern import emulator
from nbkern.plan.card import Card
from nbkern.plan.image import TENSOR_MAP_BYTES
from nbkern.plan.names import Names
from nbkern.plan.program import Work
from nbkern.runtime.device import Bytes, Device, Launcher, PackedLaunch

_memory = emulator.Memory()  # one for every emulated card, so that arrays outlive a change of options


@dataclass(frozen=True)
class EmulatedDevice(Device):
    card: Card
    seed: int
    time_limit: float
    ordinal = None

    def __str__(self) -> str:
        return f"the emulator ({self.card.name} with {self.card.sms} SMs)"

    def allocate(self, size: int, stream: int) -> int:
        try:
            return _memory.allocate(size)
        except (MemoryError, ValueError):  # NumPy raises the second for sizes beyond any address space
            raise MemoryError(f"The host has no room for {size:,} more bytes of the emulator's memory.") from None

    def free(self, address: int, stream: int) -> None:
        _memory.free(address)

    def upload(self, address: int, source: Bytes, stream: int) -> None:
        _memory.view(address, source.size)[:] = source

    def download(self, target: Bytes, address: int, stream: int) -> None:
        target[:] = _memory.view(address, target.size)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.upload(target, _memory.view(source, size), stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        _memory.view(address, size)[:] = 0

    def check_affordable(self, launches: Sequence[Work]) -> None:
        emulator.check_time_limit(launches, self.time_limit)

    def launcher(self, launch: PackedLaunch) -> Launcher:
        image = launch.image
        module = _decode(image.ptx, image.names, image.cluster)

        def run(launch: PackedLaunch, addresses: list[int], stream: int) -> None:
            module.launch(
                _memory,
                _with_addresses(launch, addresses),
                blocks=launch.blocks,
                threads=image.threads,
                shared_bytes=image.shared_bytes,
                card=self.card,
                seed=self.seed,
                work=launch.work,
            )

        return run


@functools.lru_cache(maxsize=64)
def _decode(ptx: str, names: Names, cluster: int) -> emulator.Module:
    return emulator.Module(ptx, names, cluster)


def _with_addresses(launch: PackedLaunch, addresses: list[int]) -> bytes:
    block = bytearray(launch.parameters)
    for at, pointer in launch.pointers:
        struct.pack_into("<Q", block, at, (addresses[pointer.buffer] + pointer.offset) % 2**64)
    for at, tensor_map in launch.tensor_maps:
        address = addresses[tensor_map.pointer.buffer] + tensor_map.pointer.offset
        block[at : at + TENSOR_MAP_BYTES] = emulator.encode_tensor_map(tensor_map, address)
    return bytes(block)
