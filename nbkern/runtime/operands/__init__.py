"""Adapters, one for each kind of array. A framework's adapter is imported when its first array arrives."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.devices import list_gpus
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.operands.dask_arrays import refuse_dask
from nbkern.runtime.operands.foreign import adopt_foreign
from nbkern.runtime.operands.native import NativeOperand
from nbkern.runtime.operands.numpy_arrays import adopt_numpy
from nbkern.runtime.operands.packed import PackedArray, PackedOperand


def adopt(array: Any, name: str, may_be_packed: bool = False) -> HostOperand | DeviceOperand:
    """Raises TypeError or ValueError, naming the argument, for what no kernel can read."""
    if type(array) is np.ndarray:
        return HostOperand(array, name, array)
    if isinstance(array, DeviceArray):
        return NativeOperand(array, name)
    if isinstance(array, PackedArray):
        if not may_be_packed:
            raise TypeError(
                f"{name} is a PackedWeight, which serves only as a weight of linear, gated_linear and "
                "mixture_of_experts, and as the b of matmul, gemm, scaled_matmul and grouped_matmul. Its unpack() "
                "gives an array."
            )
        return PackedOperand(array, name)
    if _is_instance(array, "torch", "Tensor"):
        from nbkern.runtime.operands.torch_tensors import adopt_tensor

        return adopt_tensor(array, name)
    if _is_instance(array, "cupy", "ndarray"):
        from nbkern.runtime.operands.cupy_arrays import CupyOperand

        return CupyOperand(array, name)
    if getattr(type(array), "__cuda_ndarray__", False):
        from nbkern.runtime.operands.numba_arrays import NumbaOperand

        return NumbaOperand(array, name)
    if _is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(0).")
    refuse_dask(array, name)
    return (None if isinstance(array, np.ndarray) else adopt_foreign(array, name)) or adopt_numpy(array, name)


@contextlib.contextmanager
def refusing_frameworks_work() -> Iterator[None]:
    """For a capture, which would leave PyTorch's and CuPy's own operations out of every replay."""
    with contextlib.ExitStack() as guards:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            from nbkern.runtime.operands.torch_guard import RefusingKernels

            guards.enter_context(RefusingKernels())
        if "cupy" in sys.modules and not list_gpus().absence:
            from nbkern.runtime.operands.cupy_arrays import refusing_kernels

            guards.enter_context(refusing_kernels())
        yield


def _is_instance(array: Any, module: str, kind: str) -> bool:
    """Nobody can hold an array of a framework that was never imported."""
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))
