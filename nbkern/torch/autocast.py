"""Casts under `torch.autocast`. PyTorch's own registration fixes one dtype for all operands, which does not suit."""

from collections.abc import Sequence

import torch
from torch import Tensor


def narrowed(*tensors: Tensor) -> Sequence[Tensor]:
    """In autocast's dtype, where it is on."""
    if not _is_on():
        return tensors
    return [x.to(torch.get_autocast_dtype(_kind_of_device(x))) if _is_eligible(x) else x for x in tensors]


def dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    """That `narrowed` would give."""
    return torch.get_autocast_dtype(_kind_of_device(tensor)) if _is_on() and _is_eligible(tensor) else tensor.dtype


def widened(tensor: Tensor, beside: Tensor) -> Tensor:
    """For an operand that must lose no bits, and that kernels take in float32 or in the dtype of another."""
    return tensor.float() if tensor.dtype != beside.dtype and _is_eligible(tensor) else tensor


def _is_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def _is_eligible(tensor: Tensor) -> bool:
    return (
        tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and _kind_of_device(tensor) in ("cuda", "cpu")
        and torch.is_autocast_enabled(_kind_of_device(tensor))
    )


def _kind_of_device(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else tensor.device.type  # `is_cuda` is the quicker
