"""Turns a Numba kernel into a cubin. The only package that extends numba-cuda or emits LLVM.

A kernel's own statements are compiled by Numba. The plain functions and frozen dataclasses (records) that it uses run
at compile time on symbolic `Value`s and emit code: their Python loops unroll and their constants fold.
"""

from nbkern.compiler import approximations  # noqa: F401 - it gives nbkern.fast its instructions
from nbkern.compiler.binder import PtxFile, bind, load_ptx
from nbkern.compiler.bridge import numba_type
from nbkern.compiler.control import capability, debugging, source_line, unrolled, when
from nbkern.compiler.entry import Kernel, compile_kernel
from nbkern.compiler.functions import device_function, plain_function
from nbkern.compiler.integers import bounded
from nbkern.compiler.parameter_tables import ParameterTable
from nbkern.compiler.storage import Cell, Parameter, hang_report, invariant, shared_memory
from nbkern.compiler.values import Scalar, Value, convert, maximum, minimum, pick, reinterpret, select, undefined

__all__ = [
    "Cell",
    "Kernel",
    "Parameter",
    "ParameterTable",
    "PtxFile",
    "Scalar",
    "Value",
    "bind",
    "bounded",
    "capability",
    "compile_kernel",
    "convert",
    "debugging",
    "device_function",
    "hang_report",
    "invariant",
    "load_ptx",
    "maximum",
    "minimum",
    "numba_type",
    "pick",
    "plain_function",
    "reinterpret",
    "select",
    "shared_memory",
    "source_line",
    "undefined",
    "unrolled",
    "when",
]
