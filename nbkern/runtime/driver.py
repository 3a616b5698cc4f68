"""Starting the CUDA driver, and turning its status codes into errors. Importing this module imports cuda.bindings."""

from __future__ import annotations

import functools
import os
from typing import Any

from cuda.bindings import driver as cu

from nbkern.errors import DeviceError, KernelFault
from nbkern.runtime.streams import PER_THREAD_STREAM

_FORK_ADVICE = "start processes with multiprocessing's 'spawn' or 'forkserver' method"
_ADVICE = {
    "NOT_INITIALIZED": f"CUDA does not survive a fork, so {_FORK_ADVICE}",
    "SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ, as after an update: reboot",
    "INVALID_HANDLE": "check that the stream is alive and belongs to the arrays' GPU",
    "INVALID_IMAGE": "the driver may be older than the toolchain: see `python -m nbkern info`",
    "NO_BINARY_FOR_GPU": "the driver may be older than the toolchain: see `python -m nbkern info`",
}
_FAULTS = {
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "INVALID_ADDRESS_SPACE",
    "INVALID_PC",
    "HARDWARE_STACK_ERROR",
    "LAUNCH_FAILED",
    "LAUNCH_TIMEOUT",
    "ASSERT",
}
_NO_GPU = (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY)
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_KERNEL_MODULE_NODE = "/dev/nvidiactl"

_started_in: int | None = None  # the process that found a GPU


class NoGpu(DeviceError):
    """The machine has no GPU to use, as opposed to one that fails."""


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if result[0]:
        raise failure(result[0])
    return result[1] if len(result) > 1 else None


def failure(status: Any) -> Exception:
    name = status.name.removeprefix("CUDA_ERROR_")
    if name == "OUT_OF_MEMORY":
        return MemoryError("The GPU is out of memory.")
    if name in _FAULTS:
        return KernelFault(
            f"A kernel in this process failed on the GPU ({status.name}), and CUDA needs a new process after that. "
            "To find the fault, run the call under nbkern.options(device='emulator') or compute-sanitizer."
        )
    advice = f": {_ADVICE[name]}" if name in _ADVICE else ""
    return DeviceError(f"The CUDA driver failed with {status.name}{advice}.")


def count_gpus() -> int:
    """Starts the driver. Raises NoGpu, or DeviceError if there is a GPU and its driver fails."""
    global _started_in
    refuse_after_fork()
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:  # the bindings found no library
        if os.path.exists(_KERNEL_MODULE_NODE):
            raise DeviceError(
                "This machine has an NVIDIA GPU, but the driver's libcuda.so.1 does not load: reinstall the driver, "
                "or set NBKERN_DEVICE=emulator to run on the CPU."
            ) from error
        raise NoGpu("no NVIDIA driver is installed") from None
    if status in _NO_GPU:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise NoGpu("the NVIDIA driver sees no GPU" + ("" if hidden is None else f" (CUDA_VISIBLE_DEVICES={hidden!r})"))
    check((status,))
    _started_in = os.getpid()
    return int(check(cu.cuDeviceGetCount()))


def refuse_after_fork() -> None:
    if _started_in not in (None, os.getpid()):
        raise DeviceError(
            f"This process was forked from one that had used the GPU, which CUDA forbids: {_FORK_ADVICE}."
        )


def version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    number = check(cu.cuDriverGetVersion())
    return number // 1000, number % 1000 // 10


def current_ordinal() -> int:
    """The GPU that this thread last chose, through any framework; else the first."""
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else 0


def ordinal_at(address: int) -> int | None:
    """The GPU that holds an address, if any does."""
    status, ordinal = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return None if status == cu.CUresult.CUDA_ERROR_INVALID_VALUE else int(check((status, ordinal)))


def ordinal_of_stream(stream: int) -> int | None:
    """None where the stream does not tell: a default one is every GPU's, and one GPU leaves no choice."""
    if stream <= PER_THREAD_STREAM or not _has_several():
        return None
    refuse_after_fork()
    check(cu.cuCtxPushCurrent(check(cu.cuStreamGetCtx(stream))))  # cuStreamGetDevice needs CUDA 12.8
    try:
        return int(check(cu.cuCtxGetDevice()))
    finally:
        cu.cuCtxPopCurrent()


@functools.cache
def _has_several() -> bool:
    return count_gpus() > 1


class outside_capture:  # a class is quicker than a generator
    """Allows calls that belong to no graph, such as loading a kernel, while this or another thread captures one."""

    __slots__ = ("_before",)

    def __enter__(self) -> None:
        self._before = check(cu.cuThreadExchangeStreamCaptureMode(_RELAXED))

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(self._before)
