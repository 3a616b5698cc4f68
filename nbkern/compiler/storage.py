"""Where run-time values come from: the kernel's parameters, a thread's cells and the block's shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from nbkern.compiler.promotion import LLVM
from nbkern.compiler.tracing import compilation, trace, tracing
from nbkern.compiler.values import Scalar, Value, undefined, widened
from nbkern.plan import dtypes
from nbkern.plan.dtypes import DType, int32, int64
from nbkern.plan.image import POINTER, TENSOR_MAP

# One stack frame holds all cells and is handed to device functions. After inlining LLVM turns it into registers.
MAX_CELLS = 32
FRAME = ir.ArrayType(ir.IntType(64), MAX_CELLS)
SHARED_ALIGNMENT = 1024  # the period of the widest swizzle
_SHARED_SPACE = 3


class Parameter:
    """Stands in a kernel's parameter for a value that each launch gives: a dtype, POINTER or TENSOR_MAP.

    With a `length` it is a column of a `ParameterTable`, and its value is that column's address.
    """

    def __init__(self, kind: DType | str, length: int = 0) -> None:
        self.kind, self.length = kind.name if isinstance(kind, DType) else kind, length
        self.dtype = int64 if length or kind in (POINTER, TENSOR_MAP) else dtypes.BY_NAME[self.kind]
        if self.dtype not in LLVM:
            raise TypeError(f"a kernel's parameter cannot be {self.dtype}")


@dataclass(frozen=True)
class Cell:
    """A thread's mutable variable, zero when the kernel starts.

    A cell is its name and nothing else. So it is not made anew by a loop or a branch, two of them cannot be swapped
    (that is a compile error), and it always lives in a register.
    """

    name: str
    dtype: DType = int32

    def read(self) -> Value:
        slot = self._slot()
        return undefined(self.dtype) if slot is None else Value(self.dtype, trace().builder.load(slot))

    def write(self, value: Scalar) -> None:
        slot, stored = self._slot(), widened(value, self.dtype)
        if slot is not None:
            trace().builder.store(stored, slot)

    def _slot(self) -> ir.Value | None:
        state, cells = trace(), compilation().cells
        state.log.append(self.name)
        if cells.setdefault(self, len(cells)) >= MAX_CELLS:
            raise ValueError(f"a kernel can have {MAX_CELLS} cells, and {self.name!r} is one more")
        if state.lowering is None:
            return None
        slot = state.builder.gep(state.lowering.call_conv.frame, [LLVM[int32](0), LLVM[int32](cells[self])])
        return state.builder.bitcast(slot, LLVM[self.dtype].as_pointer())


hang_report = Cell("address of the hang report", int64)  # filled on entry, when debugging


def invariant(function: Callable[[], Value]) -> Callable[[], Value]:
    """An int32 that each thread computes once, on entering the kernel, wherever it is asked for."""
    cell = Cell(f"{function.__qualname__} {id(function)}")  # closures share a name

    @functools.wraps(function)
    def read() -> Value:
        invariants = compilation().invariants
        if cell not in invariants:
            with tracing():  # a dry run, which puts those that it uses ahead of it
                cell.write(function())
            invariants[cell] = function
        return cell.read()

    return read


def shared_memory() -> Value:
    """The address of the block's dynamic shared memory."""
    code = trace().builder
    array = code.module.globals.get("dynamic_shared")
    if array is None:
        array = ir.GlobalVariable(code.module, ir.ArrayType(ir.IntType(8), 0), "dynamic_shared", _SHARED_SPACE)
        array.linkage, array.align = "external", SHARED_ALIGNMENT
    return Value(int32, code.ptrtoint(array, LLVM[int32]))
