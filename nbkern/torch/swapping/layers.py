"""Stand-ins for linear layers and convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nbkern.torch import convolutions
from nbkern.torch.autocast import dtype_under_autocast
from nbkern.torch.kinds import LINEAR, TRANSPOSED_LINEAR, ancestors_of, author_of, matrix_of
from nbkern.torch.layers import linear
from nbkern.torch.places import Place, place_of
from nbkern.torch.swapping import guards
from nbkern.torch.swapping.logits import deferred_logits

_CONVOLUTIONS = convolutions.conv1d, convolutions.conv2d, convolutions.conv3d
_OWN_CODE = "is a subclass with code of its own"


def places(module: nn.Module, is_head: bool, fp8: bool) -> Iterator[Place]:
    if {LINEAR, TRANSPOSED_LINEAR} & {*ancestors_of(module)}:
        what, stand_in = ("logits and loss", _head) if is_head else ("linear", _linear_in_fp8 if fp8 else _linear)
        is_known = author_of(module) in (LINEAR, TRANSPOSED_LINEAR)
        yield place_of(module, what, stand_in) if is_known else Place(module, what, obstacle=_OWN_CODE)
    elif isinstance(module, nn.modules.conv._ConvNd):
        obstacle = _obstacle_of_convolution(module)
        yield (
            Place(module, "convolution", obstacle=obstacle) if obstacle else place_of(module, "convolution", _convolve)
        )


def _linear(layer: Any, x: Tensor, fp8: bool = False) -> Tensor | None:
    weight, bias = matrix_of(layer), layer.bias
    if guards.can_multiply(x, weight, bias) and guards.is_large_product(x, outputs := weight.shape[0]):
        return linear(x, weight, bias, fp8=fp8 and guards.gains_from_fp8(x, outputs))
    return None


def _linear_in_fp8(layer: Any, x: Tensor) -> Tensor | None:
    return _linear(layer, x, fp8=True)


def _head(layer: Any, x: Tensor) -> Tensor | None:
    weight, bias = matrix_of(layer), layer.bias
    trains = layer.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if trains and guards.can_multiply(x, weight, bias) and guards.outweighs(x, weight):
        return deferred_logits(x, weight, bias)
    return _linear(layer, x)


def _obstacle_of_convolution(layer: Any) -> str | None:
    if layer.transposed:
        return "is transposed, and those are not known to be quicker"
    if not all(author_of(layer, it).startswith("torch.nn.modules.conv.") for it in ("forward", "_conv_forward")):
        return _OWN_CODE
    if layer.padding_mode != "zeros":
        return f"has padding_mode={layer.padding_mode!r}"
    return "has groups, and some of those are slower" if layer.groups > 1 else None


def _convolve(layer: Any, x: Tensor) -> Tensor | None:
    """cuDNN takes float32 as TF32 by default, which is quicker than any exact product."""
    weight, bias = layer.weight, layer.bias
    is_large = guards.has_elements(x, guards.FEWEST_CONVOLVED)
    if is_large and guards.can_multiply(x, weight, bias) and dtype_under_autocast(x).itemsize == 2:
        return _CONVOLUTIONS[weight.ndim - 3](x, weight, bias, layer.stride, layer.padding, layer.dilation)
    return None
