"""Logits that are made only when they are read, so that a model's own `cross_entropy` of them can be fused."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nbkern.torch.autocast import narrowed
from nbkern.torch.layers import linear_op
from nbkern.torch.loss import linear_cross_entropy
from nbkern.torch.subclasses import METADATA

Step = tuple[Any, tuple[Any, ...]]  # a function of the logits, and its other arguments

_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, Tensor.float}
_ARITHMETIC = {Tensor.div: "/", Tensor.__truediv__: "/", Tensor.mul: "*", Tensor.__mul__: "*", torch.tanh: "tanh"}
_PLAIN_LOSS = {"weight": None, "size_average": None, "reduce": None}


def deferred_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """They keep copies of their operands, since they may be read after an optimizer's step."""
    x, weight = (new.clone() if new is old else new for new, old in zip(narrowed(x, weight), (x, weight), strict=True))
    like = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
    return _Recipe(_Product((x, weight, None if bias is None else bias.clone())), like).deferred()


@dataclass(eq=False)
class _Product:
    operands: tuple[Any, ...]
    recipes: weakref.WeakSet[_Recipe] = field(default_factory=weakref.WeakSet)  # that begin with it

    def before_gradients(self, hook: Any) -> Any:
        """Calls it once in a backward pass, by whichever way that comes, before it goes on to the originals."""
        trained = [it for it in self.operands if it is not None and it.requires_grad]
        return torch.autograd.graph.register_multi_grad_hook(trained, hook, mode="any")


@dataclass(eq=False)
class _Recipe:
    product: _Product
    like: Tensor  # on the meta device
    parent: _Recipe | None = None
    steps: tuple[Step, ...] = ()
    made: Tensor | None = None

    def deferred(self) -> Tensor:
        self.product.recipes.add(self)
        logits: Tensor = _Deferring.apply(self, *self.product.operands)  # type: ignore[no-untyped-call]
        return logits

    def then(self, function: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        """If each row of the result is still one of the product's."""
        if not torch.is_grad_enabled() or not all(isinstance(it, int | float | tuple) for it in arguments):
            return None
        like = function(self.like, *arguments)
        keeps_rows = like.shape[-1:] == self.like.shape[-1:]
        return (
            _Recipe(self.product, like, self, (*self.steps, (function, arguments))).deferred() if keeps_rows else None
        )

    def read(self) -> Tensor:
        """All that share the product are made at once, since this one may then be written to."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.product.operands[0].device.type, enabled=False),
        ):
            for recipe in sorted(self.product.recipes, key=lambda it: len(it.steps)):
                if recipe.made is None and recipe.parent:
                    recipe.made = _after(recipe.parent.made, recipe.steps[-1:])
                elif recipe.made is None:
                    recipe.made = _made_of(self.product.operands, ())
        assert self.made is not None
        return self.made

    def loss(self, targets: Any, **keywords: Any) -> Tensor | None:
        steps = [(_ARITHMETIC[function], *numbers) for function, numbers in self.steps if function in _ARITHMETIC]
        cap: Any = steps[0][-1] if steps else None
        is_capped = steps == [("/", cap), ("tanh",), ("*", cap)] and isinstance(cap, int | float) and cap > 0
        has_classes = type(targets) is Tensor and targets.dtype == torch.int64 and targets.shape == self.like.shape[:1]
        is_plain = all(keywords.pop(name, None) is None for name in _PLAIN_LOSS)
        if not (self.like.ndim == 2 and has_classes and is_plain and (is_capped or not steps)):
            return None
        x, weight, bias = self.product.operands
        is_widened = torch.is_autocast_enabled(x.device.type)
        with torch.autocast(x.device.type, enabled=False):
            loss = linear_cross_entropy(x.reshape(-1, x.shape[-1]), weight, targets, bias=bias, softcap=cap, **keywords)
        return loss if is_widened else loss.to(self.like.dtype)


def _is_of_fsdp(hook: Any) -> bool:
    """It reads no gradient, but gathers the weights again. So it must run even if a fused loss skips the logits."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.")


def _made_of(operands: tuple[Any, ...], steps: tuple[Step, ...]) -> Tensor:
    return _after(linear_op(*operands, None, None, None, None), steps)


def _after(logits: Any, steps: tuple[Step, ...]) -> Any:
    for function, arguments in steps:
        logits = function(logits, *arguments)
    return logits


class Logits(Tensor):
    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, first, result = keywords or {}, arguments[0] if arguments else None, None
        if isinstance(first, Logits) and first.recipe.made is None:
            if function in METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*arguments, **keywords)
            if function is Tensor.register_hook and _is_of_fsdp(*arguments[1:], **keywords):
                result = first.recipe.product.before_gradients(*arguments[1:], **keywords)
            elif function is torch.nn.functional.cross_entropy:
                result = first.recipe.loss(*arguments[1:], **keywords)
            elif (function in _RESHAPING or function in _ARITHMETIC) and not keywords:
                result = first.recipe.then(function, arguments[1:])
        if result is not None:
            return result
        arguments, keywords = tree_map_only(Logits, lambda it: it.recipe.read(), (arguments, keywords))
        return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        """Only C++ gets here, below autograd."""

        def elements(logits: Logits) -> Tensor:
            recipe = logits.recipe
            return _made_of(recipe.product.operands, recipe.steps) if recipe.made is None else recipe.made

        with torch.no_grad():
            arguments, keywords = tree_map_only(Logits, elements, (arguments, keywords or {}))
        return function(*arguments, **keywords)


class _Deferring(torch.autograd.Function):
    """A user's own `Function` takes the tensor as it is, so it needs a gradient of its own."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *operands: Any) -> Tensor:
        like, ctx.steps = recipe.like, recipe.steps
        logits: Any = Tensor._make_wrapper_subclass(Logits, like.shape, dtype=like.dtype, device=operands[0].device)
        logits.recipe = recipe
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        return logits  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # as when DDP looks for unused parameters
            return (None,) * len(ctx.needs_input_grad)
        operands, needs, twice = ctx.saved_tensors, ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            wanted = [it for it, is_needed in zip(operands, needs, strict=True) if is_needed]
            grads = iter(torch.autograd.grad(_made_of(operands, ctx.steps), wanted, grad, create_graph=twice))
        return None, *(next(grads) if is_needed else None for is_needed in needs)
