"""Asks for a plain function's derivatives, which the compiler makes. Only another plain function can call them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Derivative:
    function: Callable[..., Any]
    wanted: tuple[int, ...] | None  # places among the call's arguments, keywords last; None is all
    takes_upstream: bool

    def __call__(self, /, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        raise TypeError("A derivative is made by the compiler, so only a marked function can call it.")


def slopes(function: Callable[..., Any], wanted: tuple[int, ...] | None = None) -> Derivative:
    """`slopes(f)(x, y)` is `(f(x, y), df/dx, df/dy)`. The slope along an integer, or along None, is 0."""
    return Derivative(function, wanted, takes_upstream=False)


def gradients(function: Callable[..., Any], wanted: tuple[int, ...] | None = None) -> Derivative:
    """`gradients(f)(grad, x, y)` is `(f(x, y), grad * df/dx, grad * df/dy)`.

    Where the branch taken does not depend on an argument, its gradient is 0, even if `grad` is not finite. If the
    function returns a tuple, `grad` is a tuple of numbers and None, and each gradient is the sum over the results.
    """
    return Derivative(function, wanted, takes_upstream=True)
