"""Casts under `torch.autocast`. PyTorch's own registration fixes one dtype for all operands, which does not suit."""

import torch
from torch import Tensor


def narrowed(*tensors: Tensor) -> list[Tensor]:
    """In autocast's dtype, where it is on."""
    return [x.to(torch.get_autocast_dtype(x.device.type)) if _is_eligible(x) else x for x in tensors]


def widened(tensor: Tensor, beside: Tensor) -> Tensor:
    """For an operand that must lose no bits, and that kernels take in float32 or in the dtype of another."""
    return tensor.float() if tensor.dtype != beside.dtype and _is_eligible(tensor) else tensor


def _is_eligible(tensor: Tensor) -> bool:
    return (
        tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and tensor.device.type in ("cuda", "cpu")
        and torch.is_autocast_enabled(tensor.device.type)
    )
