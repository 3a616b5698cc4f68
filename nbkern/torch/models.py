"""Puts nbkern's deformable attention into the models of Hugging Face Transformers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from nbkern.torch.places import OWN_FORWARD, Place
from nbkern.torch.rebinding import globals_of_forward, rebind
from nbkern.torch.samplers import BILINEAR, DeformableSampler, gives_known_answer, is_copy, sample, sample_by_counts

_WHAT = "deformable sampling"


def swap_deformable_attention(model: torch.nn.Module) -> int:
    """Makes the deformable attention layers of a Transformers model sample with nbkern, in place.

    It knows a sampler by its parameters and by its answer to one small example, not by the model's name. Only this
    model changes, and none of its parameters. Deep copies and pickles of it are swapped too, while `from_pretrained`
    gives a model that is not.

    A layer is left alone if it samples in another way, as with `decoder_method="discrete"`. So is one whose sampler is
    a global function, as in Mask2Former, if a hook such as Accelerate's has already wrapped its `forward`.

    Returns:
        The number of layers that now use nbkern.

    Raises:
        ValueError: If there are none. It names the layers and says why.
    """
    places = [place for layer in model.modules() for place in deformable_places(layer)]
    served = [place for place in places if not place.obstacle]
    if not served:
        reasons = "".join(sorted({f" Its {type(it.layer).__name__} {it.obstacle}." for it in places}))
        raise ValueError(
            f"model is a {type(model).__name__} with no MultiScaleDeformableAttention of Transformers, or other "
            f"deformable sampler, that nbkern can stand in for.{reasons}"
        )
    for place in served:
        place.swap()
    return len(served)


def deformable_places(layer: torch.nn.Module) -> Iterator[Place]:
    """A sampler is a child of the layer, a function that it holds, or a global that its `forward` calls."""
    for name, child in layer.named_children():
        forward: Any = vars(type(child)).get("forward")  # a subclass may hold more than the sampler
        if isinstance(child, DeformableSampler):
            yield Place(layer, _WHAT)
        elif is_copy(forward, DeformableSampler.forward):
            swap = partial(setattr, layer, name, DeformableSampler().train(child.training))
            yield Place(layer, _WHAT, swap, _difference(layer, partial(forward, child)))
    for functions, put in ((vars(layer), setattr), (globals_of_forward(layer), rebind)):
        for name, function in functions.items():
            for stand_in in (sample, sample_by_counts):
                if function is stand_in:
                    yield Place(layer, _WHAT)
                elif is_copy(function, stand_in):
                    is_hidden = put is rebind and "forward" in vars(layer)
                    obstacle = OWN_FORWARD if is_hidden else _difference(layer, function)
                    yield Place(layer, _WHAT, partial(put, layer, name, stand_in), obstacle)


def _difference(layer: torch.nn.Module, sampler: Callable[..., Any]) -> str | None:
    for name, value in vars(layer).items():
        if name.endswith("method") and isinstance(value, str) and value != BILINEAR:
            return f"has {name}={value!r}, and nbkern's sampling is bilinear"
    return None if gives_known_answer(sampler) else "samples by another formula than nbkern's"
