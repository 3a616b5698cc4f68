"""What a stand-in asks at each call, since a model may be cast, hooked or wrapped after the swap."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as registry

from nbkern.torch.autocast import dtype_under_autocast
from nbkern.torch.subclasses import is_sharded

# A smaller call ends before the host has made the next, and PyTorch's calls take less of the host's time.
FEWEST_PRODUCTS, FEWEST_CONVOLVED, FEWEST_NORMALIZED = 2**32, 2**21, 2**24
FEWEST_FP8_USES = 1024  # multiplications for each element of the three matrices, which are all rounded twice
FEWEST_ROWS = 0.2  # of logits, for each of their inputs
_FLOATS = torch.float16, torch.bfloat16, torch.float32
_IN_TRANSIT = "AsyncCollectiveTensor"  # an ordinary tensor, once its collective has ended


def are_plain(x: Tensor, *others: Tensor | None) -> bool:
    """Whether all are ordinary tensors on one device, or all DTensors of such. Others are quantized or offloaded."""
    if type(x) is not Tensor and is_sharded(x):
        shards: list[Any] = [it for it in (x, *others) if it is not None]
        return all(map(is_sharded, shards)) and are_plain(*[it._local_tensor for it in shards])
    return (x.is_cuda or x.is_cpu) and all(
        it is None
        or (
            (type(it) in (Tensor, Parameter) or type(it).__name__ == _IN_TRANSIT)
            and it.layout == torch.strided
            and it.device == x.device
            and not it.is_nested
        )
        for it in (x, *others)
    )


def can_multiply(x: Tensor, *others: Tensor | None) -> bool:
    """PyTorch refuses types that differ, and nbkern would promote them."""
    dtype = dtype_under_autocast(x)
    return (
        are_plain(x, *others)
        and dtype in _FLOATS
        and all(it is None or dtype_under_autocast(it) == dtype for it in others)
    )


def is_large_product(x: Tensor, outputs: int) -> bool:
    slowness = 8 if dtype_under_autocast(x) == torch.float32 else 1
    elements = x.numel() if type(x) is Tensor else _for_each_process(x)
    return not x.is_cuda or elements * outputs * slowness >= FEWEST_PRODUCTS


def gains_from_fp8(x: Tensor, outputs: int) -> bool:
    rows, inputs = x.numel() // max(x.shape[-1], 1), x.shape[-1]
    return not x.is_cuda or rows * inputs * outputs >= FEWEST_FP8_USES * (rows * (inputs + outputs) + inputs * outputs)


def outweighs(x: Tensor, weight: Tensor) -> bool:
    """Whether the logits, with their float32 copies, are larger than the copy of the weight that defers them.

    Sharded ones are gathered or unwrapped at once, so deferring them would gain nothing.
    """
    if is_sharded(x):
        return False
    return not x.is_cuda or (is_large_product(x, len(weight)) and x.numel() >= FEWEST_ROWS * x.shape[-1] ** 2)


def has_elements(x: Tensor, fewest: int) -> bool:
    elements = x.numel() if type(x) is Tensor else _for_each_process(x)
    return not x.is_cuda or elements >= fewest


def _for_each_process(x: Any) -> int:
    """An even share, and not this process's own: all must decide alike, or their collectives would differ."""
    elements: int = x.numel() // (x.device_mesh.size() if is_sharded(x) else 1)
    return elements


def is_unwatched(module: Module) -> bool:
    """Whether its call can be left out, with nothing that would have run beside its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )
