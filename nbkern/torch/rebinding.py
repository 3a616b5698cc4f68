"""Changes one module's code: a global that its `forward` calls, or a whole method.

The module gets a subclass. A method set on the instance would stay bound to it in a shallow copy, as a replica is.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

Members = Callable[[Any, str, Any], dict[str, Any]]


def globals_of_forward(module: torch.nn.Module) -> dict[str, Any]:
    """Those that its own code names."""
    forward = inspect.getattr_static(type(module), "forward")
    if not isinstance(forward, FunctionType):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def rebind(module: torch.nn.Module, name: str, function: Callable[..., Any]) -> None:
    _derive(module, _with_global, name, function)


def override(module: torch.nn.Module, method: str, stand_in: Callable[[Any, torch.Tensor], Any]) -> None:
    """For a method of one tensor. Where `stand_in(module, tensor)` gives None, the method itself runs."""
    _derive(module, _with_method, method, stand_in)


def own_class(module: torch.nn.Module) -> Any:
    """The one that it had before."""
    kind = _beneath_fsdp(type(module))
    return kind.__bases__[0] if kind.__module__ == __name__ else kind


def stand_in_of(module: torch.nn.Module) -> Any:
    return vars(_beneath_fsdp(type(module))).get("_stand_in")


def is_hidden(module: torch.nn.Module, method: str) -> bool:
    """Whether one set on the instance would keep a new method from being called."""
    return method in vars(module) and not (method == "forward" and _call_within_tp(module))


def probe_of(module: torch.nn.Module) -> Any:
    """A shallow copy. `copy.copy` would call the constructor of a module that FSDP has sharded."""
    probe = object.__new__(type(module))
    vars(probe).update(vars(module))
    return probe


def _derive(module: torch.nn.Module, members: Members, name: str, function: Callable[..., Any]) -> None:
    outer, call = type(module), _call_within_tp(module)
    inner = _beneath_fsdp(outer)
    new = _subclass(inner, members, name, function)
    module.__class__ = new if inner is outer else type(outer.__name__, (outer.__bases__[0], new), {**vars(outer)})
    if call:
        call.cell_contents = MethodType(new.forward, module)


def _beneath_fsdp(kind: Any) -> Any:
    """`fully_shard` gives a module a class with two bases, and counts on the second being the module's own."""
    return kind.__bases__[1] if len(kind.__bases__) == 2 and kind.__module__.startswith("torch.distributed.") else kind


def _call_within_tp(module: torch.nn.Module) -> CellType | None:
    """Transformers' `tp_plan` wraps `forward` as the model loads, so no swap can come before it."""
    wrapper: Any = vars(module).get("forward")
    if getattr(wrapper, "__module__", None) != "transformers.distributed.tensor_parallel":
        return None
    own = MethodType(type(module).forward, module)
    return next((it for it in wrapper.__closure__ or () if own.__eq__(it.cell_contents) is True), None)


def _with_global(base: Any, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    theirs = base.forward
    # torch.compile looks a global up in the module that `__name__` names, and keeps its graphs on the code object.
    names = {key: value for key, value in theirs.__globals__.items() if key != "__name__"} | {name: function}
    forward = FunctionType(theirs.__code__.replace(), names, None, theirs.__defaults__, theirs.__closure__)
    forward.__kwdefaults__ = theirs.__kwdefaults__
    return {"forward": forward}


def _with_method(base: Any, name: str, stand_in: Callable[..., Any]) -> dict[str, Any]:
    theirs = getattr(base, name)

    def method(self: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        is_usual = len(arguments) == 1 and not keywords and isinstance(arguments[0], torch.Tensor)
        # Each read of a parametrized weight makes it anew, and takes a step of a spectral norm's iteration.
        result = stand_in(self, *arguments) if is_usual and "parametrizations" not in self._modules else None
        return theirs(self, *arguments, **keywords) if result is None else result

    method.__code__ = method.__code__.replace()
    return {name: functools.update_wrapper(method, theirs)}


@functools.cache
def _subclass(base: Any, members: Members, name: str, function: Callable[..., Any]) -> type[torch.nn.Module]:
    def reduce(self: torch.nn.Module, _protocol: int) -> tuple[Any, ...]:
        """Pickle could not find this class by its name."""
        return _new, (base, members, name, function), self.__getstate__()

    return type(
        base.__name__,
        (base,),
        members(base, name, function) | {"__reduce_ex__": reduce, "__module__": __name__, "_stand_in": function},
    )


def _new(base: Any, members: Members, name: str, function: Callable[..., Any]) -> torch.nn.Module:
    return object.__new__(_subclass(base, members, name, function))
