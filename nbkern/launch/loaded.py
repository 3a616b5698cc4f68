"""Launches made ready for one device: compiled, packed and loaded, and under `debug` watched for hangs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from nbkern.errors import KernelFault
from nbkern.launch import cache
from nbkern.launch.cache.siblings import note_miss
from nbkern.launch.packing import pack
from nbkern.plan import hang
from nbkern.plan.image import KernelImage
from nbkern.plan.program import Launch, Pointer, Work
from nbkern.runtime.device import Device, Launcher, PackedLaunch

Loaded = tuple[tuple[Launcher, PackedLaunch], ...]

_HANG_REPORT = Pointer(-1)  # appended to the call's buffers


def load(launches: Sequence[Launch], device: Device, debug: bool) -> Loaded:
    """Needs the device to be current. Whatever can be refused is refused here, before anything runs."""
    device.check_affordable([launch.work for launch in launches])
    return with_launchers([compile_and_pack(launch, device, debug) for launch in launches], device, debug)


def with_launchers(launches: Iterable[PackedLaunch], device: Device, debug: bool = False) -> Loaded:
    return tuple((_watched(launch, device) if debug else device.launcher(launch), launch) for launch in launches)


def compile_and_pack(launch: Launch, device: Device, debug: bool, image: KernelImage | None = None) -> PackedLaunch:
    if device.ordinal is not None:  # only the emulator reads it, and a trace would work it out for each size
        launch = dataclasses.replace(launch, work=Work())
    if debug:
        launch = dataclasses.replace(launch, arguments={**launch.arguments, hang.PARAMETER: _HANG_REPORT})
    return pack(launch, image or cache.get_image(launch.kernel, device.card.target, debug, note_miss), device.card)


def _watched(launch: PackedLaunch, device: Device) -> Launcher:
    """A kernel whose wait times out writes a report and exits, so the context survives to read it."""
    start = device.launcher(launch)

    def run(launch: PackedLaunch, addresses: list[int], stream: int) -> None:
        report = np.zeros(hang.REPORT_BYTES, np.uint8)
        with device.scratch(report.size, stream) as address:
            device.upload(address, report, stream)
            start(launch, [*addresses, address], stream)
            device.download(report, address, stream)
        if message := hang.describe(report.tobytes(), launch.image):
            raise KernelFault(message)

    return run
