"""`nbkern.empty` and `nbkern.zeros`. They are operations, so that a graph that holds one clears its array each time."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays.mapping import clear
from nbkern.ops.arrays.walks import check_size
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.arithmetic import is_integer
from nbkern.plan.dtypes import uint8
from nbkern.plan.layout import MAX_AXES, Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device_array import DeviceArray, array_in
from nbkern.runtime.devices import choose_device
from nbkern.runtime.dtypes import as_dtype
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import DEFAULT_STREAM


def empty(shape: Any, dtype: Any = np.float32, *, stream: Any = None) -> DeviceArray:
    """A new C-contiguous `DeviceArray` whose elements are not initialised.

    Args:
        shape: An integer or a tuple of them, with 2⁴⁰ elements at most.
        dtype: A NumPy, ml_dtypes or PyTorch type, or its name.
        stream: As for `nbkern.matmul`.
    """
    return run(_EMPTY, (_model(shape, dtype),), stream=stream)


def zeros(shape: Any, dtype: Any = np.float32, *, stream: Any = None) -> DeviceArray:
    """A new C-contiguous `DeviceArray` of zeros. The arguments are as for `nbkern.empty`."""
    return run(_ZEROS, (_model(shape, dtype),), stream=stream)


def _model(shape: Any, dtype: Any) -> DeviceArray:
    """An array with no memory, which gives the result its place, shape and type."""
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    if not all(type(length) is int or is_integer(length) for length in lengths):
        raise TypeError(f"shape is {shape!r}; it must be an integer or a tuple of them.")
    if len(lengths) > MAX_AXES or min(lengths, default=0) < 0:
        raise ValueError(f"shape is {shape!r}; it can have up to {MAX_AXES} lengths, and none below 0.")
    layout = Layout(tuple(map(int, lengths)), (0,) * len(lengths), as_dtype(dtype, "dtype"))
    device, _ = choose_device(current_options(), {})
    return array_in(Allocation(device, 0, DEFAULT_STREAM), layout, 0)


def _builder(request: Request) -> ProgramBuilder:
    check_size(request.inputs[0].shape)
    return ProgramBuilder(request, request.inputs[0])


def _plan_zeros(request: Request) -> Program:
    program = _builder(request)
    size = program.result.layout.size * program.result.dtype.itemsize
    memory = View(program.result.pointer, Layout.contiguous((size,), uint8))  # so that one kernel serves all dtypes
    clear(program, memory, "write zeros")
    return program.finish("portable")


_EMPTY = Operation("empty", ("the new array",), lambda request: _builder(request).finish("portable"))
_ZEROS = Operation("zeros", ("the new array",), _plan_zeros)
