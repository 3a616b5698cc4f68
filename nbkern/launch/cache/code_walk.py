"""The half of a walk that follows code: functions, the classes and modules that they name, and their attributes."""

from __future__ import annotations

import abc
import dataclasses
import functools
import hashlib
import os
import re
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from importlib.util import resolve_name
from typing import Any

from nbkern.launch.cache import trusted
from nbkern.launch.cache.attributes import REFLECTION, UNNAMED_READS, Holder
from nbkern.launch.cache.guards import MISSING, Guards
from nbkern.launch.cache.reads import Import, Variable, attributes_in, codes_in, reads_by_value, reads_of
from nbkern.launch.cache.trusted import is_outside_world, is_own_package, is_trusted, package_of

_MOST_LIBRARY_FUNCTIONS = 256  # enough for a library of helpers; from a framework's, the walk would reach all of it
_MOST_FOR_A_DIGEST = 64  # of those that no code can reach
_SETTINGS = {os: ("environ", "getenv"), sys: ("argv",)}  # what is guarded of Python's own modules


class _NoDigest(Exception):
    """Ends a walk that has nothing left to guard."""


class CodeWalk(abc.ABC):
    """First it visits and guards what the code can read. Then it visits the rest, which only the digest holds."""

    def __init__(self, entry: types.FunctionType | None = None, trusts_caches: bool = False) -> None:
        """With `trusts_caches`, it leaves out the libraries that a cached function calls, and keeps no digest then."""
        self.entry, self.trusts_caches, self.guards = entry, trusts_caches, Guards()
        self.functions: list[types.FunctionType] = []
        self.variables: list[Any] = []  # the values of globals, closures, and attributes of modules and classes
        self.compiled_once: list[Any] = []  # functions whose code Numba keeps
        self.unguarded: str | None = None
        self.digest, self.has_digest, self.is_guarding = hashlib.sha256(), True, True
        self.definitions: dict[int, tuple[int, Any]] = {}  # what has an identity, each visited once
        self.enclosing: list[int] = []  # the values being visited, to notice a cycle
        self.holders: dict[int, Holder] = {}
        self.modules: dict[str, types.ModuleType] = {}
        self.names: set[str] = set()  # every name that any visited code mentions
        self.module_names: set[str] = set()  # those that may be read of a library's module that nothing gets hold of
        self.kept_names: set[str] = set()  # those whose values some code keeps, as `a.b.c` keeps c and not b
        self.handles: Counter[int] = Counter()  # for each value, the ways to get hold of it but as an attribute
        self.aliases: defaultdict[int, set[str]] = defaultdict(set)  # for each value, the attributes that give it
        self.reads_by_value = self.names_type = False  # some code compares or prints objects; calls `type`
        self.reads_any_name = False  # the user's code reads attributes that it does not mention
        self.postponed: list[Callable[[], None]] = []
        self.home: str | None = None  # the package of the first function, which is the user's wherever it lies
        self.room = _MOST_LIBRARY_FUNCTIONS
        self.is_cut_short = False  # it had no room for all that it should guard
        self.in_own_record = self.in_cached_function = False
        self.only_in_caches: set[int] = set()  # the functions that so far only cached ones reach
        self.unseen_reads = 0

    def run(self, value: Any) -> str | None:
        """The digest, if there is one."""
        self.visit(value)
        try:
            self.visit_attributes()
            inherited = {name for it in self.holders.values() if isinstance(it.value, type) for name in it.done}
            for holder in self.holders.values():
                holder.watch_additions(self.names, inherited, self.reads_any_name, self.guards)
        except Exception:  # whatever a user's object raises when it is inspected
            self.note_unguarded("an attribute that cannot be inspected")
        if not self.has_digest:
            return None
        guards, self.guards, self.is_guarding, self.room = self.guards, Guards(), False, _MOST_FOR_A_DIGEST
        try:
            self.visit_attributes()
        except Exception:
            return None
        finally:
            self.guards = guards
        return self.digest.hexdigest()

    def emit(self, *parts: Any) -> None:
        self.digest.update(ascii(parts).encode())

    def forfeit_digest(self) -> None:
        self.has_digest = False
        if not self.is_guarding:
            raise _NoDigest

    def note_unguarded(self, what: str) -> None:
        self.unseen_reads += 1
        if self.is_guarding and not self.in_cached_function:
            self.unguarded = self.unguarded or what
        self.forfeit_digest()

    def postpone(self, visit: Callable[..., None], *arguments: Any) -> None:
        self.postponed.append(functools.partial(visit, *arguments))

    def is_library(self, module: Any) -> bool:
        is_others = trusted.is_installed(module) or is_trusted(module) or is_outside_world(module)
        return is_others and package_of(module) != self.home

    def is_third_party(self, value: Any) -> bool:
        module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        return self.is_library(module) and not is_trusted(module) and package_of(module) != "nbkern"

    def visit_all(self, label: str, values: Iterable[Any]) -> None:
        self.emit(label)
        for value in values:
            self.visit(value)
        self.emit("end")

    @abc.abstractmethod
    def visit(self, value: Any) -> None:
        """Adds a value of any kind to the digest, and guards what can change in it."""

    def visit_in_passing(self, value: Any) -> None:
        """The code may only take an attribute of it."""
        self.handles[id(value)] -= 1
        self.visit(value)

    def is_handled(self, value: Any) -> bool:
        """Whether some code may get hold of the value itself, as its own methods do."""
        if self.handles[id(value)] > 0 or not self.kept_names.isdisjoint(self.aliases[id(value)]):
            return True
        bases = (self.holders[id(base)] for base in type(value).__mro__ if id(base) in self.holders)
        members = (vars(base.value).get(name) for base in bases for name in base.done)
        return any(hasattr(it, "__get__") and not isinstance(it, types.MemberDescriptorType) for it in members)

    def is_new(self, value: Any) -> bool:
        if id(value) in self.definitions:
            self.emit("again", self.definitions[id(value)][0])
            return False
        self.definitions[id(value)] = len(self.definitions), value
        return True

    def is_new_function(self, function: Any) -> bool:
        """What is harmless behind a cache must be looked at again if the code can also call it directly."""
        if self.is_new(function):
            if self.in_cached_function:
                self.only_in_caches.add(id(function))
            return True
        if self.in_cached_function or id(function) not in self.only_in_caches:
            return False
        self.only_in_caches.remove(id(function))
        return True

    def visit_class(self, kind: type, is_called: bool = False) -> None:
        if name := trusted.trusted_name(kind):
            self.emit("known", name)
            return
        if is_outside_world(kind.__module__):
            self.forfeit_digest()
        elif self.is_new(kind):
            self.note_holder(holder := Holder.of_class(kind, self.is_library(kind.__module__)))
            self.emit("class", kind.__qualname__, [name for name in vars(kind) if name in holder.names])
            for other in (type(kind), *kind.__bases__):
                self.visit_class(other)
            if dataclasses.is_dataclass(kind):
                self.emit(repr(vars(kind).get("__dataclass_params__")))
                self.postpone(self.visit_all, "fields", [(it.name, it.metadata) for it in dataclasses.fields(kind)])
            if kind.__module__ in sys.modules:
                scope = vars(sys.modules[kind.__module__])
                self.postpone(self.visit_annotations, vars(kind).get("__annotations__", {}), scope)
        for base in kind.__mro__ if is_called else ():
            if id(base) in self.holders:
                self.holders[id(base)].allow_construction()

    def visit_function(self, function: Any) -> None:
        code, module, guards = function.__code__, function.__globals__.get("__name__"), self.guards
        is_made_by_trusted = is_trusted(module) and not code.co_filename.startswith("<")
        if self.home is None and not is_made_by_trusted and not is_outside_world(module):
            self.home = package_of(module)
        if self.is_guarding and package_of(module) == "nbkern" != self.home and not is_made_by_trusted:
            self.postpone(self.visit_function, function)  # the package's host code, which no kernel runs
            return
        is_library = self.is_library(module)
        self.room -= is_library and not is_made_by_trusted
        if is_library and self.room < 0:
            self.is_cut_short = self.is_guarding
            self.note_unguarded(f"over {_MOST_LIBRARY_FUNCTIONS} functions of libraries such as {package_of(module)}")
            return
        self.emit("function", function.__name__)
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        for name in defaults:
            values = guards.read_attribute(function, name)
            if function is not self.entry:
                self.visit_all(name, [values])
            elif isinstance(values, dict):
                guards.watch_items(values)
        self.note_holder(Holder(function, set(vars(function)), is_library))
        if is_made_by_trusted or is_outside_world(module):
            self.emit(module, code.co_qualname, code.co_firstlineno)
            self.visit_all("closure", (guards.read(_contents, cell) for cell in function.__closure__ or ()))
            if not is_made_by_trusted:
                self.forfeit_digest()
                self.visit(os.environ if function is os.getenv else None)
            return
        if self.is_guarding:
            self.functions.append(function)
        self.visit(guards.read_attribute(function, "__code__"))
        self.postpone(self.visit_annotations, function.__annotations__, function.__globals__)
        self.visit_reads(function, is_users=not is_library)
        self.visit_all("overloads", overloads := _overloads(function))
        if self.is_guarding and overloads:
            self.compiled_once.append(function)

    def visit_annotations(self, annotations: dict[str, Any], scope: dict[str, Any]) -> None:
        """An annotation can give an operand its role, and one left as text reads globals when it is resolved."""
        words = [word for text in annotations.values() if isinstance(text, str) for word in re.findall(r"\w+", text)]
        self.names.update(words)
        self.module_names.update(words)
        self.visit_all("annotations", (annotations, *(scope[word] for word in words if word in scope)))

    def visit_code(self, code: types.CodeType) -> None:
        self.emit(sys.implementation.cache_tag, os.path.basename(code.co_filename), code.co_qualname)
        self.emit(code.co_code, code.co_exceptiontable, code.co_firstlineno, code.co_linetable, code.co_flags)
        self.emit(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
        self.emit(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        self.visit_all("constants", code.co_consts)

    def visit_reads(self, function: Any, is_users: bool) -> None:
        mentioned = {name for code in codes_in(function.__code__) for name in code.co_names}
        attributes, reads = set(attributes_in(function.__code__)), dict.fromkeys(reads_of(function.__code__))
        self.names.update(name for name, _ in attributes)
        self.kept_names.update(name for name, is_kept in attributes if is_kept)
        if is_users or any(isinstance(read, Import) for read in reads):
            self.module_names.update(name for name, _ in attributes)
        self.names_type |= "type" in mentioned
        self.reads_by_value |= reads_by_value(function.__code__)
        if is_users and (readers := mentioned.intersection(trusted.FILE_READERS)):
            self.note_unguarded(f"a file, with {min(readers)}")
        self.reads_any_name |= is_users and not UNNAMED_READS.isdisjoint(mentioned)
        for read in reads:
            skips_libraries = self.trusts_caches and self.in_cached_function
            if isinstance(read, Import):
                if skips_libraries:
                    self.note_unguarded("an import")
                else:
                    self.note_import(read, function.__globals__)
                continue
            value = named = self.read_variable(function, read)
            for name in read.attributes:
                named = vars(named).get(name) if isinstance(named, types.ModuleType) else named
            if is_users and trusted.reads_unseen(named):
                self.note_unguarded(f"what {'.'.join((read.name, *read.attributes))} gives")
            if skips_libraries and self.is_third_party(value):
                self.note_unguarded("a library")
                continue
            if self.is_guarding:
                self.variables.append(value)
            if isinstance(value, types.ModuleType):
                self.module_names.update(read.attributes)
            (self.visit_in_passing if read.attributes else self.visit)(value)

    def read_variable(self, function: Any, variable: Variable) -> Any:
        """Of a dictionary that is indexed by a constant, only that item."""
        if variable.is_global:
            value = self.guards.read_item(function.__globals__, variable.name)
            if value is MISSING:
                value = function.__builtins__.get(variable.name, MISSING)
                if getattr(value, "__module__", None) != "builtins":
                    self.guards.read_item(function.__builtins__, variable.name)
        else:
            cell = function.__closure__[function.__code__.co_freevars.index(variable.name)]
            value = self.guards.read(_contents, cell)
        for key in variable.keys:
            if type(value) is not dict:
                break
            value = self.guards.read_item(value, key)
        return value

    def note_import(self, read: Import, scope: dict[str, Any]) -> None:
        try:
            name = resolve_name(read.name, scope.get("__package__"))
            if name == "nbkern" and read.members and all(map(is_own_package, read.members)):
                return
            if self.is_library(scope.get("__name__")) and name not in sys.modules:
                self.forfeit_digest()  # one that it may never need
            elif not is_trusted(name) or name == "numpy":
                self.note_module(__import__(name, fromlist=read.members))
                self.note_module(sys.modules[name])
        except ImportError:
            self.forfeit_digest()

    def note_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        if self.modules.setdefault(name, module) is not module or is_outside_world(name):
            self.forfeit_digest()
        if module in _SETTINGS:
            self.note_holder(Holder(module, set(_SETTINGS[module]), True))
        elif not is_trusted(name) and not is_outside_world(name):
            self.note_holder(Holder(module, set(), self.is_library(name)))

    def note_holder(self, holder: Holder) -> None:
        self.holders.setdefault(id(holder.value), holder)

    def visit_attributes(self) -> None:
        """Each visit can bring more names and more holders."""
        while True:
            pending = [(at, it, name) for at, it in enumerate(self.holders.values()) for name in self.pending_of(it)]
            for at, holder, name in pending:
                value = holder.read(name, self.guards)
                if holder.keeps_attributes_in(name, value):
                    self.note_holder(Holder(value, set(value), is_library=False))
                else:
                    self.emit(at, name)
                    self.aliases[id(value)].add(name)
                    (self.visit if holder.gives_away(name, self.reads_any_name) else self.visit_in_passing)(value)
                if self.is_guarding and isinstance(holder.value, type | types.ModuleType):
                    self.variables.append(value)
            if not pending and (self.is_guarding or not self.postponed):
                break
            while self.postponed and not self.is_guarding:
                self.postponed.pop()()
        for name in self.modules:
            if not self.names.isdisjoint(trusted.IMPURE.get(name, ()) if is_trusted(name) else REFLECTION):
                self.forfeit_digest()

    def pending_of(self, holder: Holder) -> list[str]:
        value, names = holder.value, self.names
        if self.is_cut_short and holder.is_library:
            return []
        if isinstance(value, types.ModuleType) and value not in _SETTINGS:
            if package_of(value.__name__) == "nbkern" and self.is_guarding:
                return []
            if holder.is_library and not self.is_handled(value):
                names = self.module_names
            is_lazy = "__getattr__" in vars(value) and not (holder.is_library and self.is_guarding)
            lazy = names - holder.names if is_lazy else ()
            holder.names = {*holder.names, *vars(value), *(name for name in lazy if hasattr(value, name))}
            holder.done.update(dir(types.ModuleType))
            holder.done.update(filter(is_own_package, holder.names) if value.__name__ == "nbkern" else ())
        elif not self.is_guarding:
            return sorted(holder.names - holder.done)
        elif not isinstance(value, type):
            if not holder.is_whole and self.is_handled(value):
                holder.allow_reading_by_value(self.reads_by_value)
        elif self.names_type or not names.isdisjoint(("__class__", "replace")):
            holder.allow_construction()
        return holder.pending(names, self.reads_any_name and self.is_guarding)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not yet filled
        return MISSING


def _overloads(function: Any) -> list[Any]:
    """Numba compiles these in the function's place, and only its registries know them."""
    found = []
    for name in ("numba.core.typing.templates", "numba.cuda.typing.templates"):
        for registered, kind in sys.modules[name].builtin_registry.globals if name in sys.modules else ():
            if registered is function:
                found += [getattr(template, "_overload_func", object()) for template in kind.templates]
    return found
