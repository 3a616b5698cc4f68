"""What a marked function's backward pass runs. Their parameters follow its own, so these functions are generated."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nbkern.ops.functions.marked import Binding, MarkedFunction
from nbkern.ops.functions.roles import EPILOGUE, PROLOGUE, Broadcast, PerElement
from nbkern.ops.functions.signature import Signature
from nbkern.plan.derivatives import gradients, slopes
from nbkern.plan.fusion import UserFunction

_made: weakref.WeakKeyDictionary[Signature, dict[Any, Any]] = weakref.WeakKeyDictionary()


def as_epilogue(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes its operands in order. Each is None, a number, or any array that broadcasts to the result."""
    marked = MarkedFunction(function, replace(EPILOGUE, roles=("Broadcast",)))
    names = [operand.name for operand in marked.signature.operands]
    return lambda *operands: marked(**dict(zip(names, operands, strict=True)))


def _remembered(write: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """For as long as the marked function lives. `mark` is `as_epilogue` or `elementwise`."""

    @functools.wraps(write)
    def made(marked: MarkedFunction | Binding, mark: Callable[..., Any], *details: Any) -> Any:
        known, key = _made.setdefault(marked.signature, {}), (write, mark, details)
        if key not in known:
            known[key] = mark(write(marked, *details))
        return known[key]

    return made


@_remembered
def on_its_own(prologue: MarkedFunction) -> Callable[..., Any]:
    """Of the element, which may be an integer, and the operands."""
    names = _arguments(prologue)
    call = _call(prologue, ["float(x0)", *names[1:]])
    return _written(prologue, prologue.function, names, f"callee({call})", ["made"])


@_remembered
def unreduced(epilogue: MarkedFunction, members: tuple[int, ...]) -> Callable[..., Any]:
    """Gives these of its results for each element."""
    names = _arguments(epilogue)
    results = [f"made[{member}]" if epilogue.signature.returns_tuple else "made" for member in members]
    return _written(epilogue, epilogue.function, names, f"callee({_call(epilogue, names)})", results)


@_remembered
def backward(marked: MarkedFunction, wanted: tuple[int, ...], roles: tuple[Any, ...]) -> Callable[..., Any]:
    """Gives the gradients of the arguments at the `wanted` places, as results with these roles.

    It takes the arguments, and then the gradient of each result, or None. A prologue's comes first, since it is a sum.
    """
    names, grads = _arguments(marked), [f"g{at}" for at in range(len(marked.signature.results))]
    is_prologue = marked.signature.use.keyword == PROLOGUE.keyword
    call = _call(marked, ["float(x0)", *names[1:]] if is_prologue else names)
    parameters = [*grads, *names] if is_prologue else [*names, *grads]
    results = [f"made[{at + 1}]" for at in range(len(wanted))]
    expression = f"callee(({', '.join(grads)},), {call})"
    return _written(marked, gradients(marked.function, wanted), parameters, expression, results, roles)


def with_slopes(binding: Binding, wanted: tuple[int, ...]) -> UserFunction:
    """For a planner. It gives the function's result, and then its slopes along the arguments at the `wanted` places."""
    return replace(binding.user, function=_sloped(binding, _unmarked, wanted), results=1 + len(wanted))


def _unmarked(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@_remembered
def _sloped(binding: Binding, wanted: tuple[int, ...]) -> Callable[..., Any]:
    names, results = _arguments(binding), [f"made[{at}]" for at in range(1 + len(wanted))]
    return _written(binding, slopes(binding.function, wanted), names, f"callee({_call(binding, names)})", results)


def _arguments(marked: MarkedFunction | Binding) -> list[str]:
    return [f"x{at}" for at in range(len(marked.signature.use.given) + len(marked.signature.operands))]


def _call(marked: MarkedFunction | Binding, arguments: Sequence[str]) -> str:
    code = marked.function.__code__
    named = zip(code.co_varnames[code.co_argcount :], arguments[code.co_argcount :], strict=False)
    return ", ".join([*arguments[: code.co_argcount], *map("=".join, named)])


def _written(
    marked: MarkedFunction | Binding,
    callee: Any,
    parameters: Sequence[str],
    expression: str,
    results: Sequence[str],
    roles: tuple[Any, ...] = (),
) -> Callable[..., Any]:
    """A function that returns a tuple of `results`, in which `made` is the expression's value."""
    scope = {"__name__": marked.function.__module__, "callee": callee}  # so that it counts as the user's code
    head = f"def derived({', '.join(f'{name}=None' for name in parameters)}):"
    exec(f"{head}\n    made = {expression}\n    return {', '.join(results)},", scope)
    function = scope["derived"]
    function.__name__ = marked.signature.name
    returned = tuple[roles or (PerElement,) * len(results)]  # type: ignore[misc, valid-type]
    function.__annotations__ = dict.fromkeys(parameters, Broadcast) | {"return": returned}
    return function
