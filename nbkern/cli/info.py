"""`nbkern info`: what is there, and what to do about anything that is not."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata

import numpy as np

import nbkern
from nbkern import sources, toolchain
from nbkern.errors import DeviceError, Error, ToolchainError
from nbkern.launch import cache
from nbkern.runtime import devices


def info() -> int:
    """Fails if something would stop a call. Having no GPU or no cache does not."""
    status = 0
    sections = {"nbkern": _package, "GPU": _gpus, "Toolchain": _toolchain, "Cache": _cache, "Trial": _trial}
    for title, section in sections.items():
        print(title)
        try:
            for line in section():
                print(f"  {line}")
        except Exception as error:  # a broken package can raise anything
            print(f"  Problem: {_described(error)}")
            status = 1
    return status


def _described(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError):
        text += f"\n  To get packages that fit each other, {toolchain.INSTALL}."
    return text


def _package() -> Iterator[str]:
    yield f"{nbkern.__version__} in {sources.PACKAGE}"
    yield f"Python {platform.python_version()}, NumPy {np.__version__}"
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NBKERN_"))
    yield ", ".join(f"{name} {metadata.version(name)}" for name in ("cuda-bindings", "cuda-core", "cuda-pathfinder"))


def _gpus() -> Iterator[str]:
    found = devices.list_gpus()
    if found.driver_version is None:
        yield f"None, because {found.absence}."
        yield "Kernels run on the CPU emulator, which is slow; for speed, use an NVIDIA GPU with its driver."
        return
    for gpu in found.gpus:
        card = gpu.card
        yield f"{gpu.ordinal}: {card.name}, {card.target}, {card.sms} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"
    yield "The driver supports CUDA {}.{}.".format(*found.driver_version)
    try:
        needed = toolchain.ptxas().version[0]
    except ToolchainError:
        return  # the next section says why
    if found.driver_version[0] < needed:
        raise DeviceError(
            f"This driver cannot load kernels made by CUDA {needed}: update it to one that supports CUDA {needed}, "
            f"or install nbkern with its cu{found.driver_version[0]} extra in a fresh environment."
        )
    for gpu in found.gpus:
        yield from _path_on(gpu)


def _path_on(gpu: devices.GpuInfo) -> Iterator[str]:
    """Asks the operation itself. That compiles a kernel, and so finds a card that the toolchain does not know."""
    matrix = np.zeros((256, 256), np.float16)
    with nbkern.options(device="emulator", card=gpu.card):  # a stand-in for the card, so no context is made on it
        yield f"On GPU {gpu.ordinal}, matmul takes the {nbkern.explain(nbkern.matmul, matrix, matrix).path} path."


def _toolchain() -> Iterator[str]:
    places = {"NVVM": toolchain.nvvm().path, "ptxas": toolchain.ptxas().path}
    for name, version in toolchain.identity():
        yield f"{name} {version}" + (f" at {places[name]}" if name in places else "")


def _cache() -> Iterator[str]:
    folder = cache.folder().absolute()
    yield str(folder)
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    usable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    try:
        yield f"Kernels: {cache.count()}"
    except OSError:
        usable = False
    if not usable:
        yield "New kernels cannot be kept there: set NBKERN_CACHE_DIR to a writable folder."


def _trial() -> Iterator[str]:
    a = np.arange(16, dtype=np.float32).reshape(4, 4)  # the sums are exact
    with _empty_cache():  # a kernel found in the usual one would hide a broken compiler
        result, place = nbkern.matmul(a, a), nbkern.explain(nbkern.matmul, a, a).device_name
    if not np.array_equal(result, a @ a):
        raise Error(f"A 4 x 4 matmul ran on {place} and gave a wrong result: `nbkern demo` shows what else does.")
    yield f"A 4 x 4 matmul was compiled, ran on {place}, and is right."


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    name = "NBKERN_CACHE_DIR"
    usual = os.environ.get(name)
    with tempfile.TemporaryDirectory(prefix="nbkern-") as folder:
        os.environ[name] = folder
        try:
            yield
        finally:
            del os.environ[name]
            if usual is not None:
                os.environ[name] = usual
