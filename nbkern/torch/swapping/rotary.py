"""A stand-in for Transformers' `apply_rotary_pos_emb`, of which each family has its own."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nbkern.torch.kinds import author_of
from nbkern.torch.places import OWN_FORWARD, Place
from nbkern.torch.rebinding import globals_of_forward, rebind
from nbkern.torch.rows import rope
from nbkern.torch.samplers import is_copy
from nbkern.torch.swapping import guards

_NAME, _WHAT = "apply_rotary_pos_emb", "rotary embedding"


@dataclass(frozen=True)
class _Turn:
    theirs: Callable[..., Any]

    def __call__(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        fits = unsqueeze_dim == 1 and q.ndim == k.ndim == 4 and cos.shape[1:] == q.shape[2:] == k.shape[2:]
        if not (fits and guards.are_plain(q, k, cos, sin)) or cos.requires_grad or sin.requires_grad:
            return self.theirs(q, k, cos, sin, unsqueeze_dim)
        (batch, length, dim), positions = cos.shape, None
        if batch > 1:
            positions = torch.arange(batch * length, dtype=torch.int32, device=q.device).view(batch, length)
        cos, sin = (it.flatten(0, 1)[:, : dim // 2] for it in (cos, sin))
        # By position, as the projections gave them and as the next one takes attention's result.
        return tuple(rope(it.transpose(1, 2), cos, sin, positions, layout="bshd").transpose(1, 2) for it in (q, k))


def places(module: Module, obstacle: str | None) -> Iterator[Place]:
    function = globals_of_forward(module).get(_NAME)
    if isinstance(function, _Turn):
        yield Place(module, _WHAT)
    elif function:
        if not (is_copy(function, _Turn(function)) and _turns_halves(function)):
            obstacle = "turns by another formula"
        swap = partial(rebind, module, _NAME, _Turn(function))
        yield Place(module, _WHAT, swap, OWN_FORWARD if "forward" in vars(module) else obstacle)


def obstacle_in(model: Module) -> str | None:
    """The stand-in reads only the first half of each table, so whatever makes them must repeat it."""
    makers = [it for it in model.modules() if type(it).__name__.endswith("RotaryEmbedding")]
    return None if makers and all(map(_repeats_halves, makers)) else "takes tables that may not repeat their halves"


def _turns_halves(function: Callable[..., Any]) -> bool:
    q, k = torch.arange(16, dtype=torch.float32, device="cpu").view(2, 1, 1, 2, 4) ** 2
    cos, sin = torch.arange(8, dtype=torch.float32, device="cpu").view(2, 1, 2, 2).repeat(1, 1, 1, 2) + 2
    meant = [x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin for x in (q, k)]
    return all(map(torch.equal, function(q, k, cos, sin), meant))


def _repeats_halves(maker: Any) -> bool:
    parameters, rates = [*inspect.signature(maker.forward).parameters], getattr(maker, "inv_freq", None)
    is_usual = parameters == ["x", "position_ids"] and isinstance(rates, Tensor) and not rates.is_meta
    if not (is_usual and author_of(maker).startswith("transformers.models.")) or hasattr(maker, "mrope_section"):
        return False
    probe, positions = copy.copy(maker), torch.arange(3, device=maker.inv_freq.device)[None]
    probe._buffers = dict(maker._buffers)  # a dynamic one replaces its own
    try:
        tables = type(maker).forward(probe, positions.float(), positions)
    except (RuntimeError, IndexError):  # its positions have more axes
        return False
    return isinstance(tables, tuple) and all(it.ndim == 3 and torch.equal(*it.chunk(2, -1)) for it in tables)
