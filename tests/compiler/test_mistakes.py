"""What cannot be compiled rightly is refused, in a few lines that start with the author's own."""

import functools
import itertools
import math
import re
import runpy
from dataclasses import dataclass

import pytest
from numba import cuda
from support.kernels import ONE_WARP, Array, assert_refused

from nbkern.compiler import Cell, Kernel, Parameter, compile_kernel, device_function, numba_type, select, when
from nbkern.emulator import Memory, Module
from nbkern.errors import CompileError, KernelFault
from nbkern.plan.card import H100
from nbkern.plan.dtypes import float32, float64, int32, int64, uint32, uint64

PARAMETERS = {
    "i": Parameter(int32),
    "u": Parameter(uint32),
    "wide": Parameter(int64),
    "huge": Parameter(uint64),
    "x": Parameter(float32),
    "double": Parameter(float64),
    "out": Array(int32),
}
INT32, FLOAT32 = numba_type(int32), numba_type(float32)
A, B, REAL = Cell("a"), Cell("b"), Cell("real", float32)
A_LIST = [1, 2]
_counter = itertools.count()


@dataclass(frozen=True)
class Methods:
    def branch(self, value):
        return 1 if value > 0 else 2

    def both(self, value):
        return value > 0 and value < 5

    def least(self, value):
        return min(value, 5)

    def exponential(self, value):
        return math.exp(value)

    def repeat(self, value):
        return sum(range(value))

    def count(self, value):
        return value + next(_counter)

    def remember(self):
        return _remembered()

    def escape(self, value):
        with when(value > 0):
            inside = value + 1
        return inside

    def choose(self, flag):
        return select(-1 - flag, 1, 2)  # what Python makes of ~flag


@functools.cache
def _remembered():
    return A.read()


@dataclass
class Mutable:
    value: int


@dataclass(frozen=True)
class Hidden:
    scale = 1

    def __post_init__(self):
        object.__setattr__(self, "scale", 2)


@device_function
def recursive(n):
    return recursive(n - 1) if n else 0


@device_function
def misspelt(n):
    return n + not_defined  # noqa: F821


METHODS, HIDDEN = Methods(), Hidden()

MISTAKES = {
    "METHODS.branch(i)": "no truth value.*in branch: return 1 if value > 0 else 2",
    "METHODS.both(i)": "no truth value",
    "METHODS.least(i)": "no truth value",
    "METHODS.exponential(x)": "make this a device_function",
    "METHODS.repeat(i)": "cannot be an index or a count",
    "out.put(0, METHODS.count(i))": "must keep no state",
    "out.put(0, METHODS.remember())": "outlived",
    "METHODS.escape(i)": "outlived",
    "METHODS.choose(True)": "must be a bool",
    "METHODS.missing(i)": "no attribute 'missing'",
    "METHODS.branch()": "missing 1 required",
    "Mutable(i)": "must be a frozen dataclass",
    "out.put(0, HIDDEN.scale)": "scale must be a field",
    "out.put(0, A_LIST[0])": "a list can change",
    "out.put(0, x)": "float32 where int32 is needed",
    "out.put(0, wide)": "int64 where int32 is needed",
    "out.put(0, 2**32)": "4294967296 does not fit",
    "A.write(wide)": "int64 where int32 is needed",
    "A.write(u)": "uint32 where int32 is needed",
    "A.write(0.5)": "0.5 does not fit int32",
    "REAL.write(i)": "int32 where float32 is needed",
    "REAL.write(double)": "float64 where float32 is needed",
    "REAL.write((0.5 if i else 2.0) * double)": "float64 where float32 is needed",
    "(A if i else B).write(1)": "Cannot unify Cell and Cell",
    "cuda.local.array(2, INT32)[0] = wide": "array of int32 cannot take int64",
    "cuda.local.array(2, INT32)[i] = x": "array of int32 cannot take float32",
    "cuda.local.array(2, INT32)[i] = 2**31": "array of int32 cannot take 2147483648",
    "cuda.local.array(2, FLOAT32)[i] = double": "array of float32 cannot take float64",
    "i + 2**31": "does not fit int32",
    "u + -1": "does not fit uint32",
    "huge + 2**64": "too large",
    "x * 1e300": "does not fit float32",
    "REAL.write(x if i else 1e300)": "does not fit float32|Cannot unify",
    "A.write((huge if i else -1) > 0)": "Cannot unify",
    "huge + i": "no integer type holds both",
    "i << 32": "cannot be shifted by 32",
    "i // 0": "division by zero",
    "x & 1": "takes integers",
    "for _ in range(x): pass": "range takes integers",
    "for _ in range(0, i, 0): pass": "step is zero",
    "for _ in range(u, -1, -1): pass": "does not fit uint32",
    "recursive(i)": "calls itself",
    "misspelt(i)": "in misspelt: return n \\+ not_defined.*not_defined",
    "out.put(0, unknown)": "'unknown' is not defined",
    "METHODS.branch(*(1,))": r"cannot pass \*arguments",
    "import os": "IMPORT_NAME",
    "with when(i > 0): pass": "with",
    "return i": "cannot return a value",
}


@pytest.mark.parametrize(("statement", "reason"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_is_reported_at_its_line(tmp_path, statement, reason):
    assert_refused(tmp_path, statement, reason, {**globals(), "cuda": cuda}, PARAMETERS)


def test_parameters_must_match_the_body():
    with pytest.raises(CompileError, match=r"takes \['a'\], but \['b'\] are described"):
        compile_kernel(Kernel(lambda a: None, ONE_WARP, {"b": Parameter(int32)}), "sm_90a")


@pytest.mark.parametrize(("name", "symbol"), [("größe", "gr__e"), ("_", "kernel")])
def test_a_fault_is_quoted_whatever_the_names_of_kernel_and_folder(tmp_path, name, symbol):
    path = tmp_path / "josé" / "authors.py"
    path.parent.mkdir()
    path.write_text(f"def {name}(i):\n    assert i > 0\n", encoding="utf-8")
    kernel = Kernel(runpy.run_path(str(path))[name], ONE_WARP, {"i": Parameter(int32)})
    image = compile_kernel(kernel, "sm_90a")
    assert image.name == symbol and f".entry {symbol}(" in image.ptx
    with pytest.raises(KernelFault, match=re.escape(f"at {path}:2: assert i > 0")):
        Module(image.ptx).launch(Memory(), bytes(16), blocks=1, threads=32, shared_bytes=0, card=H100)


def test_gpu_code_cannot_be_called_from_the_host():
    with pytest.raises(TypeError, match="can only be called from a kernel"):
        A.read()
