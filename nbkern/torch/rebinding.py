"""Makes one module's `forward` call another function than the global that it names."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch


def globals_of_forward(module: torch.nn.Module) -> dict[str, Any]:
    """Those that its own code names."""
    forward = inspect.getattr_static(type(module), "forward")
    if not isinstance(forward, FunctionType):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def rebind(module: torch.nn.Module, name: str, function: Callable[..., Any]) -> None:
    """It gets a subclass. A method set on the instance would stay bound to it in a shallow copy, as a replica is."""
    base: Any = type(module)
    module.__class__ = _subclass(base, name, function)


@functools.cache
def _subclass(base: Any, name: str, function: Callable[..., Any]) -> type[torch.nn.Module]:
    theirs = base.forward
    # torch.compile looks a global up in the module that `__name__` names, and keeps its graphs on the code object.
    names = {key: value for key, value in theirs.__globals__.items() if key != "__name__"} | {name: function}
    forward = FunctionType(theirs.__code__.replace(), names, None, theirs.__defaults__, theirs.__closure__)
    forward.__kwdefaults__ = theirs.__kwdefaults__

    def reduce(self: torch.nn.Module, _protocol: int) -> tuple[Any, ...]:
        """Pickle could not find this class by its name."""
        return _new, (base, name, function), self.__getstate__()

    return type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__})


def _new(base: Any, name: str, function: Callable[..., Any]) -> torch.nn.Module:
    return object.__new__(_subclass(base, name, function))
