"""Launches made ready for one device: compiled, packed and loaded, and under `debug` watched for hangs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from nbkern.errors import KernelFault
from nbkern.launch import cache
from nbkern.launch.cache.siblings import note_miss
from nbkern.launch.packing import pack
from nbkern.plan import hang
from nbkern.plan.program import Launch, Pointer
from nbkern.runtime.device import Device, Launcher, PackedLaunch

_HANG_REPORT = Pointer(-1)  # appended to the call's buffers


def load(launches: Sequence[Launch], device: Device, debug: bool) -> tuple[Launcher, ...]:
    """Needs the device to be current. Whatever can be refused is refused here, before anything runs."""
    device.check_affordable([launch.work for launch in launches])
    packed = [compile_and_pack(launch, device, debug) for launch in launches]
    return tuple(_watched(launch, device) if debug else device.launcher(launch) for launch in packed)


def compile_and_pack(launch: Launch, device: Device, debug: bool) -> PackedLaunch:
    image = cache.get_image(launch.kernel, device.card.target, debug, note_miss)
    if debug:
        launch = dataclasses.replace(launch, arguments={**launch.arguments, hang.PARAMETER: _HANG_REPORT})
    return pack(launch, image, device.card)


def refuse_debug_capture(debug: bool, is_capturing: bool) -> None:
    if debug and is_capturing:
        raise ValueError("debug=True waits for each kernel, which a CUDA graph cannot capture; turn it off to capture.")


def _watched(launch: PackedLaunch, device: Device) -> Launcher:
    """A kernel whose wait times out writes a report and exits, so the context survives to read it."""
    start = device.launcher(launch)

    def run(addresses: list[int], stream: int) -> None:
        report = np.zeros(hang.REPORT_BYTES, np.uint8)
        with device.scratch(report.size, stream) as address:
            device.upload(address, report, stream)
            start([*addresses, address], stream)
            device.download(report, address, stream)
        if message := hang.describe(report.tobytes(), launch.image):
            raise KernelFault(message)

    return run
