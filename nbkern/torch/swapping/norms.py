"""Stand-ins for norms. Each family of Transformers has its own RMSNorm, which is known by what it computes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nbkern.torch.kinds import author_of
from nbkern.torch.places import Place, place_of
from nbkern.torch.rebinding import own_class, probe_of
from nbkern.torch.rows import layer_norm, rms_norm
from nbkern.torch.swapping import guards

_OF_PYTORCH = "torch.nn.modules.normalization.LayerNorm", "torch.nn.modules.normalization.RMSNorm"


def places(module: Any) -> Iterator[Place]:
    if not (isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module).__name__.endswith(("RMSNorm", "LayerNorm"))):
        return
    if author_of(module) in _OF_PYTORCH:
        stand_in: Any = len(module.normalized_shape) == 1 and _of_pytorch
    else:
        stand_in = author_of(module).startswith("transformers.models.") and _copy_of_rms_norm(module)
    yield place_of(module, "norm", stand_in) if stand_in else Place(module, "norm", obstacle="has another formula")


def _keeps_dtype(x: Tensor, *others: Tensor | None) -> bool:
    is_widened = x.dtype.itemsize < 4 and torch.is_autocast_enabled(x.device.type)
    return x.is_floating_point() and not is_widened and all(it is None or it.dtype == x.dtype for it in others)


def _of_pytorch(layer: Any, x: Tensor) -> Any:
    if not guards.has_elements(x, guards.FEWEST_NORMALIZED):
        return None
    weight, bias, centers = layer.weight, getattr(layer, "bias", None), isinstance(layer, nn.LayerNorm)
    fits = x.shape[-1:] == layer.normalized_shape and layer.eps is not None
    if not (fits and guards.are_plain(x, weight, bias) and _keeps_dtype(x, weight, bias)):
        return None
    return layer_norm(x, weight, bias, eps=layer.eps) if centers else rms_norm(x, weight, eps=layer.eps)


@dataclass(frozen=True)
class _RmsNorm:
    eps: str  # the attribute's name
    adds_one: bool  # to the weight, as Gemma's does

    def __call__(self, layer: Any, x: Tensor) -> Any:
        weight = layer.weight
        if not (guards.are_plain(x, weight) and x.dtype == weight.dtype and x.shape[-1:] == weight.shape):
            return None
        return rms_norm(x, 1 + weight.float() if self.adds_one else weight, eps=getattr(layer, self.eps))


def _copy_of_rms_norm(layer: Any) -> _RmsNorm | None:
    eps = next((it for it in ("variance_epsilon", "eps") if isinstance(getattr(layer, it, None), float)), None)
    forward = own_class(layer).forward
    is_simple = [*layer.state_dict()] == ["weight"] and layer.weight.ndim == 1 and not [*layer.children()]
    if not (eps and is_simple and len(inspect.signature(forward).parameters) == 2):
        return None
    random = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(4, len(layer.weight), generator=random, device="cpu", dtype=torch.float32) + 0.5
    x = torch.stack([row * size for row, size in zip(rows, (getattr(layer, eps) ** 0.5, 1.0, 1e6), strict=True)])
    probe = probe_of(layer)
    probe._parameters = {"weight": weight}
    plain = x * (x.square().mean(-1, keepdim=True) + getattr(layer, eps)).rsqrt()
    results = [forward(probe.train(mode), x.clone()) for mode in (True, False)]
    for adds_one in (False, True):
        if all(it.shape == x.shape and torch.allclose(it, plain * (weight + adds_one), 1e-5, 1e-5) for it in results):
            return _RmsNorm(eps, adds_one)
    return None
