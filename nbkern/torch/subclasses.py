"""What tensors share whose elements are made only when they are read."""

import inspect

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
METADATA = {*(it.__get__ for it in _PROPERTIES), *(getattr(Tensor, it) for it in _QUERIES)}  # tells of no element
