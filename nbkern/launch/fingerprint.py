"""A digest of a value and of all that its code can read, the same in every process and folder.

The package's digest and the toolchain's identity are in every cache key, so what belongs to them counts by name.
A user's functions and classes count by content. Whatever is of no kind listed here has no fingerprint.
"""

from __future__ import annotations

import abc
import dataclasses
import dis
import enum
import functools
import hashlib
import os
import re
import struct
import sys
import types
import typing
from collections.abc import Iterable
from importlib.util import resolve_name
from typing import Any

import numpy as np

from nbkern import sources
from nbkern.launch.known import IMPURE, NoFingerprint, is_known, is_outside_world, is_own_package, known_name

_REFLECTION = frozenset({"__dict__", "attrgetter", "dir", "getattr", "hasattr", "methodcaller", "vars"})
_CLASS_BOOKKEEPING = frozenset({
    "__dataclass_fields__", "__dataclass_params__", "__dict__", "__doc__", "__module__", "__slotnames__",
    "__weakref__", "_abc_impl", "_hashable_values_", "_value2member_map_",
})  # fmt: skip
_STATELESS_BASES = (object, abc.ABC, typing.Generic, typing.Protocol)
_CONTAINERS = (tuple, list, dict, set, frozenset, types.MappingProxyType)

# Wrappers, and the attributes that say all about one.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(abs)): ("__wrapped__",),
    types.MethodType: ("__func__", "__self__"),
    types.MemberDescriptorType: ("__name__",),
    types.SimpleNamespace: ("__dict__",),
    typing.TypeVar: ("__name__",),
    typing.ForwardRef: ("__forward_arg__",),
    type(vars(dis.Positions)["lineno"]): ("__doc__",),  # a named tuple's field
}


def fingerprint(value: Any) -> str | None:
    """None if the value depends on something whose changes could go unnoticed."""
    walk = _Walk()
    try:
        walk.visit(value)
        walk.visit_module_attributes()
    except Exception:  # NoFingerprint, or whatever a user's object raises when it is inspected
        return None
    return walk.digest.hexdigest()


def _overloads(function: Any) -> list[Any]:
    """Numba compiles these in the function's place, and only its registries know them."""
    found = []
    for name in ("numba.core.typing.templates", "numba.cuda.typing.templates"):
        for registered, kind in sys.modules[name].builtin_registry.globals if name in sys.modules else ():
            if registered is function:
                found += [getattr(template, "_overload_func", object()) for template in kind.templates]
    return found


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.definitions: dict[int, tuple[int, Any]] = {}  # functions and classes, each visited once
        self.enclosing: list[int] = []  # the values being visited, to notice a cycle
        self.modules: dict[str, types.ModuleType] = {}
        self.names: set[str] = set()  # every name that any visited code mentions
        self.in_own_record = False

    def emit(self, *parts: Any) -> None:
        self.digest.update(ascii(parts).encode())

    def visit_all(self, label: str, values: Iterable[Any]) -> None:
        self.emit(label)
        for value in values:
            self.visit(value)
        self.emit("end")

    def visit(self, value: Any) -> None:
        kind = type(value)
        if kind is str and value.endswith(".ptx") and not self.in_own_record:
            raise NoFingerprint  # a file that the builder is yet to read
        if value is None or value is ... or value is NotImplemented or kind in (bool, int, str, bytes):
            self.emit(value)
        elif kind in (float, complex):
            self.emit(kind.__name__, struct.pack("dd", value.real, value.imag))
        elif id(value) in self.definitions:
            self.emit("again", self.definitions[id(value)][0])
        elif id(value) in self.enclosing:
            self.emit("cycle", self.enclosing.index(id(value)))
        else:
            self.enclosing.append(id(value))
            self.visit_compound(value)
            self.enclosing.pop()

    def visit_compound(self, value: Any) -> None:
        kind = type(value)
        if kind in _CONTAINERS:
            self.visit_container(value)
        elif isinstance(value, np.dtype):
            self.emit("dtype", str(value), value.str)
        elif (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            layout = (value.shape, value.strides, value.dtype, hashlib.sha256(value.tobytes()).digest())
            self.visit_all(kind.__name__, layout)
        elif isinstance(value, types.ModuleType):
            self.note_module(value)
            self.emit("module", value.__name__)
        elif kind is types.CodeType:
            self.visit_code(value)
        elif dataclasses.is_dataclass(kind):  # by value, be it the package's own constant or a copy of it
            self.visit_instance(value)
        elif name := known_name(value):
            self.names.add(name.partition(":")[2])
            self.emit("known", name)
        elif kind is types.FunctionType or isinstance(value, type):
            self.definitions[id(value)] = len(self.definitions), value
            outer, self.in_own_record = self.in_own_record, False
            (self.visit_class if isinstance(value, type) else self.visit_function)(value)
            self.in_own_record = outer
        elif isinstance(value, enum.Enum):
            self.visit_all("member", (kind, value.name, value.value, _public_state(value)))
        elif kind in _WRAPPERS:
            self.visit_all(kind.__name__, (getattr(value, name) for name in _WRAPPERS[kind]))
        elif kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType | None):
            self.visit_all(value.__name__, [value.__self__])
        elif kind in (types.WrapperDescriptorType, types.MethodDescriptorType):
            self.visit_all(value.__name__, [value.__objclass__])
        elif origin := typing.get_origin(value):
            self.visit_all("generic", (origin, *typing.get_args(value)))
        elif kind.__module__.partition(".")[0] in ("numba", "numba_cuda"):
            self.visit_numba_object(value)
        else:
            self.visit_instance(value)

    def visit_container(self, value: Any) -> None:
        if isinstance(value, set | frozenset):
            # Its order differs between processes, so sort the members by their own fingerprints.
            value = sorted(value, key=lambda member: fingerprint(member) or "")
            self.emit("unordered")
        elif isinstance(value, dict | types.MappingProxyType):
            self.emit("mapping")
            value = list(value.items())
        self.visit_all(type(value).__name__, value)

    def visit_instance(self, value: Any) -> None:
        kind = type(value)
        own = sources.covers(kind.__module__)
        if own and dataclasses.is_dataclass(kind):
            state = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        else:
            state = dict(getattr(value, "__dict__", {}))
            for base in kind.__mro__:
                if base in _CONTAINERS:
                    self.visit_container(value)
                elif base not in _STATELESS_BASES and is_known(base.__module__) and not sources.covers(base.__module__):
                    raise NoFingerprint  # a library's object may keep its state anywhere
                for name, member in vars(base).items():
                    if isinstance(member, functools.cached_property):
                        state.pop(name, None)
                    elif isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                        state[name] = getattr(value, name)
        if kind is object:
            raise NoFingerprint  # it is nothing but an address
        outer, self.in_own_record = self.in_own_record, own
        self.visit_all("instance", (kind, sorted(state.items())))
        self.in_own_record = outer

    def visit_numba_object(self, value: Any) -> None:
        kinds = {base.__name__ for base in type(value).__mro__}
        if "Type" in kinds:
            self.visit_all("numba type", (type(value), value.name, value.key))
        elif hasattr(value, "py_func") and hasattr(value, "targetoptions"):
            signatures = [] if value._can_compile else [str(signature) for signature in value.signatures]
            self.visit_all("jit", (value.py_func, value.targetoptions, getattr(value, "locals", {}), signatures))
        elif "_Intrinsic" in kinds:
            self.visit_all("intrinsic", (value._defn, getattr(value, "_prefer_literal", None), value._ctor_kwargs))
        else:
            raise NoFingerprint

    def visit_class(self, kind: type) -> None:
        if is_outside_world(kind.__module__):
            raise NoFingerprint
        members = [(name, member) for name, member in vars(kind).items() if name not in _CLASS_BOOKKEEPING]
        self.visit_all("class", (kind.__qualname__, type(kind), kind.__bases__, members))
        if dataclasses.is_dataclass(kind):
            self.emit(repr(vars(kind).get("__dataclass_params__")))
            self.visit_all("fields", ((field.name, field.metadata) for field in dataclasses.fields(kind)))
        if kind.__module__ in sys.modules:
            self.visit_annotations(vars(kind).get("__annotations__", {}), vars(sys.modules[kind.__module__]))

    def visit_function(self, function: Any) -> None:
        code, scope = function.__code__, function.__globals__
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                self.emit("empty cell")
            else:
                self.visit(contents)
        self.visit_all("function", (function.__name__, function.__defaults__, function.__kwdefaults__, vars(function)))
        if is_known(scope.get("__name__")) and not code.co_filename.startswith("<"):
            self.emit(scope["__name__"], code.co_qualname, code.co_firstlineno)  # a closure that a known module made
            return
        if is_outside_world(scope.get("__name__")):
            raise NoFingerprint
        self.visit(code)
        self.visit(function.__annotations__)
        self.visit_annotations(function.__annotations__, scope)
        self.visit_reads(code, scope, function.__builtins__)
        self.visit_all("overloads", _overloads(function))

    def visit_annotations(self, annotations: dict[str, Any], scope: dict[str, Any]) -> None:
        """An annotation can give an operand its role, and one left as text reads globals when it is resolved."""
        words = [word for text in annotations.values() if isinstance(text, str) for word in re.findall(r"\w+", text)]
        self.names.update(words)
        self.visit_all("annotations", (scope[word] for word in words if word in scope))

    def visit_code(self, code: types.CodeType) -> None:
        self.names.update(code.co_names)
        self.emit(sys.implementation.cache_tag, os.path.basename(code.co_filename), code.co_qualname)
        self.emit(code.co_code, code.co_exceptiontable, code.co_firstlineno, code.co_linetable, code.co_flags)
        self.emit(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
        self.emit(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        self.visit_all("constants", code.co_consts)

    def visit_reads(self, code: types.CodeType, scope: dict[str, Any], builtins: dict[str, Any]) -> None:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                self.visit_all(
                    "global", [names[step.argval] for names in (scope, builtins) if step.argval in names][:1]
                )
            elif step.opname == "IMPORT_NAME":
                self.note_import(step.argval, scope, members=steps[index - 1].argval, level=steps[index - 2].argval)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self.visit_reads(constant, scope, builtins)

    def note_import(self, name: str, scope: dict[str, Any], members: tuple[str, ...] | None, level: int) -> None:
        try:
            name = resolve_name("." * level + name, scope.get("__package__"))
            if name == "nbkern" and members and all(is_own_package(member) for member in members):
                return
            if not is_known(name) or name == "numpy":
                self.note_module(__import__(name, fromlist=members or ()))
                self.note_module(sys.modules[name])
        except ImportError as error:
            raise NoFingerprint from error

    def note_module(self, module: types.ModuleType) -> None:
        if is_outside_world(module.__name__) or self.modules.setdefault(module.__name__, module) is not module:
            raise NoFingerprint

    def visit_module_attributes(self) -> None:
        """A module can be handed from function to function, so any name that any of them mentions may be read."""
        done: set[tuple[str, str]] = set()
        while pending := sorted({(module, name) for module in self.modules for name in self.names} - done):
            done.update(pending)
            for module, name in pending:
                if is_known(module):
                    if name in IMPURE.get(module, ()):
                        raise NoFingerprint
                elif module == "nbkern" and is_own_package(name):
                    continue
                elif name in _REFLECTION:
                    raise NoFingerprint
                elif hasattr(self.modules[module], name) and not hasattr(types.ModuleType, name):
                    self.visit_all(f"{module}.{name}", [getattr(self.modules[module], name)])


def _public_state(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if not (name.startswith("_") and name.endswith("_"))}
