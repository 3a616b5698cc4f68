"""Each framework's device arrays behind one interface, moved by the framework's own copies."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import nbkern

WITH_ALLOCATORS = ("torch", "cupy", "numba", "nbkern")
FOREIGN = ("jax", "dlpack", "interface")


@dataclass(frozen=True)
class Framework:
    name: str
    put: Callable  # a NumPy array -> this framework's
    get: Callable  # a result -> a NumPy array
    result_type: type


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array, **changes):
        self.owner = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, **changes}


def framework(name):
    if name == "torch":
        torch = pytest.importorskip("torch")
        return Framework(name, lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy(), torch.Tensor)
    if name == "cupy":
        cupy = pytest.importorskip("cupy")
        return Framework(name, cupy.asarray, cupy.asnumpy, cupy.ndarray)
    if name == "numba":
        from numba import cuda

        return Framework(name, cuda.to_device, lambda x: x.copy_to_host(), type(cuda.to_device(np.zeros(1))))
    if name == "jax":
        jax = pytest.importorskip("jax")
        return Framework(name, lambda x: jax.device_put(x, jax.devices("gpu")[0]), nbkern.to_host, nbkern.DeviceArray)
    wrap = {"nbkern": lambda array: array, "dlpack": OnlyDLPack, "interface": OnlyInterface}[name]
    return Framework(name, lambda x: wrap(nbkern.to_device(x)), nbkern.to_host, nbkern.DeviceArray)


def everywhere(*names):
    """Parameters for a test of these frameworks. Only nbkern's own arrays exist on the emulator."""
    return [name if name == "nbkern" else pytest.param(name, marks=pytest.mark.gpu) for name in names]
