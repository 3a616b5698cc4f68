"""Whose code it is: which a fingerprint may count by name, and which brings in the outside world."""

import contextlib
import importlib
import operator
import os
import sys
from typing import Any

import numpy as np

from nbkern import sources

# Libraries whose results follow from their arguments. Others (os, random, pathlib, ...) bring in the outside world.
_PURE_LIBRARIES = frozenset({
    "__future__", "_functools", "_operator", "_struct", "abc", "bisect", "builtins", "cmath", "collections",
    "contextlib", "copy", "dataclasses", "enum", "functools", "itertools", "llvmlite", "math", "ml_dtypes", "numba",
    "numba_cuda", "numbers", "numpy", "operator", "re", "reprlib", "string", "struct", "textwrap", "types", "typing",
})  # fmt: skip
IMPURE = {
    "builtins": {"__import__", "eval", "exec", "globals", "input", "open"},
    "numpy": {"fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "random"},
}
_PYTHONS_FOLDERS = os.path.dirname(os.__file__), os.path.join(sys.base_exec_prefix, sys.platlibdir)
FILE_READERS = "load_ptx", "open", "read_bytes", "read_text"


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_trusted(module: Any) -> bool:
    """Whether the rest of the key answers for this module's code."""
    if not isinstance(module, str) or module.startswith("numpy.random"):
        return False
    return sources.covers(module) or package_of(module) in _PURE_LIBRARIES


def trusted_name(value: Any) -> str | None:
    """The name under which a trusted module holds this very function, class or constant."""
    module = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    if not is_trusted(module) or module not in sys.modules:
        return None
    holder = sys.modules[module]
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if isinstance(name, str):
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(holder) is value:
                return f"{module}:{name}"
    return next((f"{module}:{name}" for name, held in list(vars(holder).items()) if held is value), None)


def is_own_package(name: str) -> bool:
    return sources.covers(f"nbkern.{name}") and (sources.PACKAGE / name).is_dir()


def is_outside_world(module: Any) -> bool:
    """Whether this is a part of Python or NumPy that is not known to be pure."""
    package = package_of(module)
    if is_trusted(module) or not (package in sys.stdlib_module_names or package == "numpy"):
        return False
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or package == "numpy" or path.startswith(_PYTHONS_FOLDERS)  # else a user's, such as profile.py


def is_impure(value: Any) -> bool:
    """Whether it is one of a trusted module's few functions that bring in the outside world."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    return value is open or (is_trusted(module) and name in IMPURE.get(str(module), ()))


def reads_unseen(value: Any) -> bool:
    """Whether it reads files, or names that no bytecode shows."""
    if value is sys.modules or value is importlib.import_module:
        return True
    return callable(value) and (is_impure(value) or getattr(value, "__name__", None) in FILE_READERS)


def is_installed(module: Any) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path
