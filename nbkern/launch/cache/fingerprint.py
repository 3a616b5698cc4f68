"""One walk over a value and all that its code can read gives a digest of them, and guards on what can change.

The digest is the same in every process and folder. The package's digest and the toolchain's identity are in every cache
key, so what belongs to them counts by name. A user's functions and classes count by content. Whatever is of no kind
listed here leaves no digest, but is still guarded.
"""

from __future__ import annotations

import abc
import array
import collections
import contextvars
import dataclasses
import dis
import enum
import functools
import hashlib
import operator
import struct
import types
import typing
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

from nbkern import sources
from nbkern.launch.cache import memos, trusted
from nbkern.launch.cache.attributes import REFLECTION, Holder
from nbkern.launch.cache.code_walk import CodeWalk
from nbkern.launch.cache.guards import MISSING
from nbkern.launch.cache.reads import VALUE_READERS
from nbkern.launch.cache.trusted import is_outside_world, is_trusted, package_of

_STATELESS_BASES = (object, abc.ABC, typing.Generic, typing.Protocol)
_CONTAINERS = (tuple, list, dict, set, frozenset, types.MappingProxyType)
_CachedFunction = type(functools.cache(abs))

# Wrappers, and the attributes that say all about one.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    types.MethodType: ("__func__", "__self__"),
    types.MemberDescriptorType: ("__name__",),
    typing.TypeVar: ("__name__",),
    typing.ForwardRef: ("__forward_arg__",),
    type(vars(dis.Positions)["lineno"]): ("__doc__",),  # a named tuple's field
}


def fingerprint(value: Any) -> str | None:
    """None if the value depends on something that a digest cannot hold."""
    return Walk().run(value)


def _rank(member: Any) -> str:
    """Code ranks by its name, since a walk from each member of a registry would reach the registry again."""
    return (fingerprint(member) or "") if memos.is_constant(member) else str(getattr(member, "__qualname__", ""))


class Walk(CodeWalk):
    """The half that knows each kind of value."""

    def visit(self, value: Any) -> None:
        kind = type(value)
        self.handles[id(value)] += 1
        if kind is str and value.endswith(".ptx") and not self.in_own_record:
            self.forfeit_digest()  # a file that the builder is yet to read
        elif value is None or value is ... or value is NotImplemented or kind in (bool, int, str, bytes):
            self.emit(value)
        elif kind in (float, complex):
            self.emit(kind.__name__, struct.pack("dd", value.real, value.imag))
        elif value is MISSING:
            self.emit("missing")
        elif id(value) in self.enclosing and id(value) not in self.definitions:
            self.emit("cycle", self.enclosing.index(id(value)))
        else:
            depth = len(self.enclosing)
            self.enclosing.append(id(value))
            try:
                self.visit_compound(value)
            except Exception:  # whatever a user's object raises when it is inspected
                self.note_unguarded(f"a {kind.__name__} that cannot be inspected")
            del self.enclosing[depth:]

    def visit_compound(self, value: Any) -> None:
        kind = type(value)
        if kind in _CONTAINERS:
            self.visit_container(value)
        elif isinstance(value, np.dtype):
            self.emit("dtype", str(value), value.str)
        elif isinstance(value, np.ndarray | np.generic):
            self.visit_array(value)
        elif isinstance(value, types.ModuleType):
            self.note_module(value)
            self.emit("module", value.__name__)
        elif kind is types.CodeType:
            self.visit_code(value)
        elif dataclasses.is_dataclass(kind):  # by value, be it the package's own constant or a copy of it
            self.visit_instance(value)
        elif callable(value) and trusted.is_impure(value):
            self.forfeit_digest()
        elif name := trusted.trusted_name(value):
            self.names.update(REFLECTION & {name.partition(":")[2]})
            self.reads_by_value |= name.partition(":")[2] in VALUE_READERS
            self.emit("known", name)
        elif isinstance(value, type):
            self.visit_class(value, is_called=True)
        elif kind is types.FunctionType:
            if self.is_new_function(value):
                outer, self.in_own_record = self.in_own_record, False
                self.visit_function(value)
                self.in_own_record = outer
        elif kind is _CachedFunction:
            self.visit_cached_function(value)
        elif isinstance(value, enum.Enum):
            self.visit_class(kind)
            self.visit_all("member", (value.name, value.value))
            self.note_holder(Holder(value, {name for name in vars(value) if not name.endswith("_")}, False))
        elif kind in _WRAPPERS:
            self.visit_all(kind.__name__, (getattr(value, name) for name in _WRAPPERS[kind]))
        elif kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType | None):
            self.visit_all(value.__name__, [value.__self__])
        elif kind in (types.WrapperDescriptorType, types.MethodDescriptorType):
            self.visit_all(value.__name__, [value.__objclass__])
        elif origin := typing.get_origin(value):
            self.visit_all("generic", (origin, *typing.get_args(value)))
        elif hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
            self.visit_foreign_array(value)
        elif package_of(kind.__module__) in ("numba", "numba_cuda"):
            self.visit_numba_object(value)
        else:
            self.visit_instance(value)

    def visit_container(self, value: Any) -> None:
        if not isinstance(value, tuple | frozenset):
            self.guards.watch_items(value)
        if isinstance(value, set | frozenset):
            value = sorted(value, key=_rank)  # its own order differs between processes
            self.emit("unordered")
        elif isinstance(value, dict | types.MappingProxyType):
            self.emit("mapping")
            value = list(value.items())
        self.visit_all(type(value).__name__, value)

    def visit_array(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if not self.is_new(value):
                return
            self.guards.watch_bytes(np.asarray(value))
        if value.dtype.hasobject or not (type(value) is np.ndarray or isinstance(value, np.generic)):
            self.forfeit_digest()
            self.visit(value.tolist() if value.dtype.hasobject else None)
        else:
            layout = (value.shape, value.strides, value.dtype, hashlib.sha256(value.tobytes()).digest())
            self.visit_all(type(value).__name__, layout)

    def visit_foreign_array(self, value: Any) -> None:
        self.forfeit_digest()
        if hasattr(value, "tolist") and not hasattr(value, "__cuda_array_interface__"):
            self.guards.watch_numbers(value)
        else:
            self.note_unguarded(f"a {type(value).__name__} on the device")

    def visit_instance(self, value: Any) -> None:
        kind = type(value)
        if sources.covers(kind.__module__):  # the package's own are immutable
            names = [it.name for it in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
            state = {name: getattr(value, name) for name in names or Holder.of_instance(value, True, True).names}
            outer, self.in_own_record = self.in_own_record, True
            self.visit_all("own", (kind, *sorted(state.items()), *(value if isinstance(value, tuple) else ())))
            self.in_own_record = outer
            return
        is_record = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        if not is_record and not self.is_new(value):
            return
        self.visit_class(kind if is_record else self.guards.read(type, value))
        self.visit_hidden_state(value)
        fields = [it.name for it in dataclasses.fields(kind)] if is_record else []  # the compiler reads them all
        self.visit_all("fields", (self.guards.read_attribute(value, name) for name in fields))
        is_library = self.is_library(kind.__module__)
        # Python's own code is not visited, so what it would read of a wrapper or a collection is not known.
        is_pythons = is_trusted(kind.__module__) or is_outside_world(kind.__module__)
        is_whole = (is_pythons and callable(value)) or (is_library and isinstance(value, Collection))
        holder = Holder.of_instance(value, is_library and kind is not types.SimpleNamespace, is_whole)
        holder.done.update(fields)
        has_memos = any(type(it) is functools.cached_property for base in kind.__mro__ for it in vars(base).values())
        if holder.names - holder.done or has_memos or not (is_record or isinstance(value, tuple)):
            self.note_holder(holder)

    def visit_hidden_state(self, value: Any) -> None:
        """What an object holds beside its attributes."""
        kind = type(value)
        if isinstance(value, (*_CONTAINERS, collections.deque)):
            self.visit_container(value)
        elif isinstance(value, bytearray | memoryview | array.array):
            self.guards.watch_bytes(value)
        elif kind is contextvars.ContextVar:
            self.visit(self.guards.read(kind.get, value, MISSING))
        elif isinstance(value, weakref.ref):
            self.visit(value())
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.reads_any_name = True
        bases = {base for base in kind.__mro__ if is_trusted(base.__module__) and not sources.covers(base.__module__)}
        if kind is object or bases - {*_STATELESS_BASES, *_CONTAINERS, types.SimpleNamespace}:
            self.forfeit_digest()  # it is nothing but an address, or a library may keep its state anywhere

    def visit_cached_function(self, cached: Any) -> None:
        """It gives what it remembers, whatever its globals are now."""
        if not self.is_new(cached):
            return
        outer, self.in_cached_function, unseen_reads = self.in_cached_function, True, self.unseen_reads
        self.visit(cached.__wrapped__)
        self.in_cached_function = outer
        if self.unseen_reads > unseen_reads:  # then only its entries tell what it gave, and the compiler may add one
            self.guards.watch_count(lambda: cached.cache_info().misses)
        memos.watch_function(self.guards, cached)
        table = memos.table_of(cached)
        entries = [(key, self.guards.read_item(table, key)) for key in list(table)]
        self.visit_all("entries", entries if cached.cache_info().maxsize is None else memos.contents_of(cached))

    def visit_numba_object(self, value: Any) -> None:
        kinds = {base.__name__ for base in type(value).__mro__}
        if "Type" in kinds:
            self.postpone(self.visit_all, "numba type", (type(value), value.name, value.key))
        elif hasattr(value, "py_func") and hasattr(value, "targetoptions"):
            signatures = [] if value._can_compile else [str(signature) for signature in value.signatures]
            self.visit_all("jit", [value.py_func])
            if self.is_guarding and "CUDADispatcher" not in kinds:
                self.compiled_once.append(value.py_func)
            self.postpone(self.visit_all, "options", (value.targetoptions, getattr(value, "locals", {}), signatures))
        elif "_Intrinsic" in kinds:
            self.visit_all("intrinsic", [value._defn])
            self.postpone(self.visit_all, "options", (getattr(value, "_prefer_literal", None), value._ctor_kwargs))
        else:
            self.forfeit_digest()
