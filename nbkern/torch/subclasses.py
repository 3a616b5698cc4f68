"""Tensor subclasses: PyTorch's sharded ones, and nbkern's, whose elements are made only when they are read."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_PROPERTIES = [
    it
    for name, it in vars(torch._C.TensorBase).items()
    if inspect.isgetsetdescriptor(it) and name not in ("data", "T", "mT", "H", "mH", "real", "imag")
]
_QUERIES = (
    *("size", "dim", "numel", "element_size", "get_device", "stride", "storage_offset", "_is_view"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference"),
)
METADATA = {  # tells of no element
    *(it.__get__ for it in _PROPERTIES),
    *(getattr(Tensor, it) for it in _QUERIES),
    torch.is_floating_point,
    torch.is_complex,
}


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, whose module some builds of PyTorch lack."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def any_sharded(values: Iterable[Any]) -> bool:
    return any([is_sharded(it) for it in values])
