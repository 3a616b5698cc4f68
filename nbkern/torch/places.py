"""Where a model could use nbkern."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from nbkern.torch.rebinding import is_hidden, override, stand_in_of

OWN_FORWARD = "has a forward set on the instance, as by a hook of Accelerate; swap before that is added"


@dataclass(frozen=True)
class Place:
    layer: torch.nn.Module
    what: str
    swap: Callable[[], None] = lambda: None  # it has been
    obstacle: str | None = None  # goes after "it"


def place_of(module: torch.nn.Module, what: str, stand_in: Callable[..., Any], method: str = "forward") -> Place:
    if is_parametrized(module):  # PyTorch removes a parametrization from the module's class, and not from a base
        return Place(module, what, obstacle="has a parametrization")
    if stand_in_of(module):
        return (
            Place(module, what)
            if stand_in_of(module) == stand_in
            else Place(module, what, obstacle="was swapped otherwise before")
        )
    return Place(
        module, what, partial(override, module, method, stand_in), OWN_FORWARD if is_hidden(module, method) else None
    )
