"""Registers an operation's gradient."""

from collections.abc import Callable
from typing import Any

from nbkern.runtime.options import options_key, overriding


def register_gradient(operation: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """`backward` runs under the forward pass's `nbkern.options`, which autograd's own threads would not see."""

    def save_with_options(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.overrides = options_key()[0]
        save(ctx, inputs, output)

    def backward_with_options(ctx: Any, *grads: Any) -> Any:
        with overriding(**ctx.overrides._asdict()):
            return backward(ctx, *grads)

    operation.register_autograd(backward_with_options, setup_context=save_with_options)
