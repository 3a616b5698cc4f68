"""`nbkern.torch.swap_layers`."""

from collections.abc import Iterator

import torch
from torch.nn import Module

from nbkern.ops.flags import read_flag
from nbkern.torch.models import deformable_places
from nbkern.torch.places import Place
from nbkern.torch.rebinding import own_class
from nbkern.torch.swapping import feed_forward, layers, norms, rotary, whole_models
from nbkern.torch.swapping.report import Entry, SwapReport


def swap_layers(model: torch.nn.Module, *, fp8: bool = False) -> SwapReport:
    """Makes a model use nbkern, in place. See `docs/training.md`.

    Its parameters and `state_dict` stay as they are, and only layers that are known to compute the same function
    change.

    Args:
        model: A `torch.nn.Module`.
        fp8: Whether linear layers multiply in FP8, except the one that makes the logits.

    Returns:
        A report to print. Its `swapped` and `left` list each layer's `name`, `kind`, `what` and `reason`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    fp8 = read_flag(fp8, "fp8")
    heads, rotary_obstacle = whole_models.heads_of(model), rotary.obstacle_in(model)

    def places_in(module: Module) -> Iterator[Place]:
        yield from whole_models.places(module)
        yield from rotary.places(module, rotary_obstacle)
        yield from feed_forward.places(module, fp8)
        yield from layers.places(module, module in heads, fp8)
        yield from norms.places(module)
        yield from deformable_places(module)

    found = [(name, own_class(module), place) for name, module in model.named_modules() for place in places_in(module)]
    for _, _, place in found:
        if not place.obstacle:
            place.swap()
    entries = [Entry(name, kind.__name__, place.what, place.obstacle) for name, kind, place in found]
    return SwapReport(tuple(it for it in entries if not it.reason), tuple(it for it in entries if it.reason))
