"""Finding the GPUs, and choosing the device that a call runs on."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbkern.errors import DeviceError
from nbkern.plan.card import Card
from nbkern.runtime.device import Device
from nbkern.runtime.options import Options

_gpus: dict[int, Device] = {}
_gpus_lock = threading.Lock()
_warned = False


@dataclass(frozen=True)
class GpuInfo:
    ordinal: int
    card: Card
    memory_bytes: int


@dataclass(frozen=True)
class GpuList:
    gpus: tuple[GpuInfo, ...]
    driver_version: tuple[int, int] | None  # the newest CUDA that it supports
    absence: str | None = None  # why there are no GPUs, as a clause


def list_gpus() -> GpuList:
    """Makes no context. Raises DeviceError if there is a GPU and its driver fails."""
    from nbkern.runtime import driver, gpu

    if absence := _why_no_gpu():
        return GpuList((), None, absence)
    found = (GpuInfo(at, gpu.read_card(at), gpu.read_memory_bytes(at)) for at in range(driver.count_gpus()))
    return GpuList(tuple(found), driver.version())


def open_gpu(ordinal: int | None = None) -> Device:
    """With no ordinal, the GPU that is current in this thread."""
    if ordinal is None:
        require_gpu()
        ordinal = _driver().current_ordinal()
    if ordinal in _gpus:
        return _gpus[ordinal]
    from nbkern.runtime import gpu

    require_gpu()
    if ordinal >= (count := _driver().count_gpus()):
        raise DeviceError(f"There is no GPU {ordinal}: this process sees {count}, numbered from 0.")
    with _gpus_lock:
        if ordinal not in _gpus:
            _gpus[ordinal] = gpu.Gpu(ordinal)
        return _gpus[ordinal]


def require_gpu() -> None:
    if absence := _why_no_gpu():
        raise DeviceError(
            f"This call needs a GPU, but {absence}: run it on a machine with an NVIDIA GPU and its driver, "
            "or on the CPU with nbkern.options(device='emulator') or NBKERN_DEVICE=emulator."
        )
    _driver().refuse_after_fork()


def open_emulator(options: Options) -> Device:
    from nbkern.runtime.emulated import EmulatedDevice

    return EmulatedDevice(options.card, options.seed, options.time_limit)


def choose_device(options: Options, places: Mapping[str, int | None]) -> tuple[Device, str]:
    """The device and the reason for it. `places` gives each device operand's GPU by name, or None for the emulator."""
    if places:
        return _device_of_operands(options, places)
    if options.device == "emulator":
        return open_emulator(options), "the options ask for it"
    if options.device == "auto" and (absence := _why_no_gpu()):
        if not options.plan_only:
            _warn_of_emulator(absence)
        return open_emulator(options), absence
    if options.ordinal is not None:
        return open_gpu(options.ordinal), "the options ask for it"
    return open_gpu(), "it is this thread's current GPU"


def choose_with_stream(options: Options, places: Mapping[str, int | None], stream: int) -> tuple[Device, str]:
    """For a stream that the user gave, which belongs to a GPU as an array does."""
    is_on_gpu = None not in places.values() and options.device != "emulator" and not _why_no_gpu()
    if is_on_gpu and (ordinal := _driver().ordinal_of_stream(stream)) is not None:
        places = {**places, "stream": ordinal}
    return choose_device(options, places)


def check_stream(stream: int, device: Device, name: str) -> None:
    if device.ordinal is not None and (other := _driver().ordinal_of_stream(stream)) not in (None, device.ordinal):
        raise ValueError(f"{name} is on {place_name(device.ordinal)} and stream is on {place_name(other)}.")


def place_name(ordinal: int | None) -> str:
    return "the emulator" if ordinal is None else f"GPU {ordinal}"


def _device_of_operands(options: Options, places: Mapping[str, int | None]) -> tuple[Device, str]:
    (name, ordinal), *others = places.items()
    for other, elsewhere in others:
        if elsewhere != ordinal:
            raise ValueError(
                f"{name} is on {place_name(ordinal)} and {other} is on {place_name(elsewhere)}; put them on one device."
            )
    if options.device == ("gpu" if ordinal is None else "emulator"):
        raise ValueError(
            f"{name} is on {place_name(ordinal)}, but the options say device={options.device!r}; "
            f"pass nbkern.to_host({name}), or use device='auto'."
        )
    if options.ordinal not in (None, ordinal):
        raise ValueError(
            f"{name} is on {place_name(ordinal)}, but the options say device='gpu:{options.ordinal}'; "
            "to_device moves an array there, and with device='auto' a call runs where its arrays are."
        )
    return open_emulator(options) if ordinal is None else open_gpu(ordinal), f"{name} is there"


@functools.cache  # an import statement takes a microsecond, each time
def _driver() -> Any:
    from nbkern.runtime import driver

    return driver


@functools.cache
def _why_no_gpu() -> str | None:
    try:
        return None if _driver().count_gpus() else "the NVIDIA driver sees no GPU"
    except _driver().NoGpu as absence:
        return str(absence)


def _warn_of_emulator(absence: str) -> None:
    global _warned
    if _warned:
        return
    _warned = True
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "nbkern":
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"nbkern is running its kernels on a CPU emulator, which is slow, because {absence}. "
        "Set NBKERN_DEVICE=emulator to accept that, or NBKERN_DEVICE=gpu to make it an error.",
        RuntimeWarning,
        stacklevel=level,
    )
