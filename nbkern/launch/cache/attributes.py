"""Which attributes of a module, class or object some code can read.

An object can be handed from function to function, so a name that any of them mentions counts for every object. The
others need no guard: a step counter beside a gain, or the methods that only the host calls. But `==` and `repr` name
nothing, so all of an object counts if code that uses them may get hold of it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbkern.launch.cache.guards import Guards
from nbkern.launch.cache.memos import watch_property
from nbkern.launch.cache.trusted import is_installed

REFLECTION = frozenset({"__dict__", "attrgetter", "dir", "getattr", "hasattr", "methodcaller", "vars"})
UNNAMED_READS = REFLECTION | {
    "AttributeError", "__getattribute__", "asdict", "astuple", "dumps", "format", "getmembers",
}  # fmt: skip
_CLASS_BOOKKEEPING = frozenset({
    "__dataclass_fields__", "__dataclass_params__", "__dict__", "__doc__", "__module__", "__slotnames__",
    "__weakref__", "_abc_impl", "_hashable_values_", "_value2member_map_",
})  # fmt: skip
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_LOOK_UPS = frozenset({"__get__", "__getattr__", "__getattribute__", "__getitem__"})
_LOOP_PROTOCOL = frozenset({"cursor", "following", "item", "more"})  # the compiler reads these for a `for`


@dataclass(eq=False)
class Holder:
    value: Any
    names: set[str]  # all its attributes
    is_library: bool  # a third party's, of which only what is named is followed
    implied: set[str] = field(default_factory=set)  # read though no code names them
    done: set[str] = field(default_factory=set)
    is_whole: bool = False  # it may be read by value

    @classmethod
    def of_class(cls, kind: type, is_library: bool) -> Holder:
        names = vars(kind).keys() - _CLASS_BOOKKEEPING
        operators = {name for name in names - _CONSTRUCTORS if _is_operator(name, vars(kind)[name])}
        return cls(kind, names, is_library, names & _LOOK_UPS if is_library else operators | names & _LOOP_PROTOCOL)

    @classmethod
    def of_instance(cls, value: Any, is_library: bool, is_whole: bool) -> Holder:
        members = [item for base in type(value).__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
        slots = {name for name, member in members if isinstance(member, types.MemberDescriptorType)}
        names = {*getattr(value, "__dict__", ()), *slots}
        return cls(value, names, is_library, set(names) if is_whole else set())

    def allow_construction(self) -> None:
        if not self.is_library:
            self.implied |= self.names & _CONSTRUCTORS

    def allow_reading_by_value(self, is_compared: bool) -> None:
        """A dataclass that has a hash or an order also gives its fields to `d[x]` and `x < y`."""
        kind: Any = type(self.value)
        if dataclasses.is_dataclass(self.value):
            is_ordered = any("__lt__" in vars(base) for base in kind.__mro__[:-1])
            is_compared |= is_ordered or kind.__hash__ not in (None, object.__hash__)
        elif kind.__hash__ is not None or kind is dict:  # then it compares by identity, or never changes
            return
        if is_compared:
            self.is_whole = True
            self.implied |= self.names

    def pending(self, mentioned: set[str], reads_any: bool) -> list[str]:
        wanted = self.implied | (self.names & mentioned)
        if reads_any and not self.is_library:
            wanted |= {name for name in self.names if not name.startswith("__")}
        return sorted(wanted - self.done)

    def gives_away(self, name: str, reads_any: bool) -> bool:
        """Whether code can get hold of this attribute without naming it."""
        return name in self.implied or (reads_any and not self.is_library)

    def read(self, name: str, guards: Guards) -> Any:
        self.done.add(name)
        if isinstance(self.value, type):  # the descriptor, not what it gives
            return guards.read_item(vars(self.value), name)
        return (guards.read_item if type(self.value) is dict else guards.read_attribute)(self.value, name)

    def keeps_attributes_in(self, name: str, value: Any) -> bool:
        """As a PyTorch module keeps its parameters, for its `__getattr__`."""
        is_store = type(value) is dict and name.startswith("_") and all(type(key) is str for key in value)
        has_look_up = hasattr(type(self.value), "__getattr__") and not isinstance(self.value, Collection)
        return is_store and has_look_up and is_installed(type(self.value).__getattr__.__module__)

    def watch_additions(self, mentioned: set[str], inherited: set[str], reads_any: bool, guards: Guards) -> None:
        """A new attribute can hide one of a class or of `__getattr__`, and reflection can find any."""
        namespace: Mapping[str, Any] = self.value if type(self.value) is dict else getattr(self.value, "__dict__", {})
        if (reads_any and not self.is_library) or self.is_whole:
            guards.read(len, namespace)
        elif not isinstance(self.value, types.ModuleType | types.FunctionType):
            kind = self.value if isinstance(self.value, type) else type(self.value)
            members = {name: _member(kind, name) for name in inherited & mentioned}
            memos = {name for name, member in members.items() if _is_frozen_memo(kind, member)}
            for name in memos - namespace.keys():
                watch_property(guards, namespace, name)
            hideable = {name for name, member in members.items() if member is not None} - memos
            if hasattr(kind, "__getattr__") and not self.is_library:
                hideable |= mentioned
            guards.watch_absence(namespace, hideable - namespace.keys())


def _is_operator(name: str, member: Any) -> bool:
    """A special method that someone wrote. Those that `dataclass` makes read nothing but the fields."""
    if not (name.startswith("__") and isinstance(member, types.FunctionType | classmethod | staticmethod)):
        return False
    function = member if isinstance(member, types.FunctionType) else member.__func__
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and not code.co_qualname.startswith("__create_fn__")


def _member(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _is_frozen_memo(kind: type, member: Any) -> bool:
    """A frozen record's cached property can be hidden only by its own value."""
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return is_frozen and isinstance(member, functools.cached_property)
