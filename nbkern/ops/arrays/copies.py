"""Assignment, conversion, indexing by an array and concatenation: the elementwise kernel with no function."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from nbkern.launch.entry import Operation, is_number, run
from nbkern.ops.arrays.arguments import Argument, promoted
from nbkern.ops.arrays.mapping import Rows, Term, as_bits, convert, launch_map, readable, writable_results
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.dtypes import LARGEST, bfloat16
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import Program, Request
from nbkern.plan.traced import gcd
from nbkern.plan.view import View
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.dtypes import as_dtype
from nbkern.runtime.moving import upload_into
from nbkern.runtime.operands.dask_arrays import refuse_dask


def assign(target: DeviceArray, value: Any) -> None:
    """`target[...] = value`."""
    dtype = target._layout.dtype
    if isinstance(value, DeviceArray):
        if (value._address, value._signature) == (target._address, target._signature):  # as after `x[1:] += 1`
            return
    elif type(value) is np.ndarray:
        if upload_into(target, value):
            return
    elif is_number(value) and dtype.kind != "complex":
        element = np.empty(1, dtype.numpy)
        if dtype.is_fp8:  # it saturates, as the kernels' conversions do
            value = np.clip(float(value), -LARGEST[dtype], LARGEST[dtype])
        element[0] = value  # with NumPy's rounding and refusals
        run(_FILL, (), target, operands={"bits": element.view(dtype.unsigned.numpy).item()})
        return
    elif isinstance(value, list | tuple):
        refuse_dask(value, "the value")
        converted = np.array(value, dtype.numpy)  # likewise
        # ml_dtypes does not round and saturate as the kernel does.
        if not (dtype.is_fp8 or dtype is bfloat16) and upload_into(target, converted):
            return
        if dtype.is_integer and converted.size:
            # A graph can freeze a list, but it would be read as floats if it held one, or an integer beyond int64.
            value = converted if int(converted.max()) >= 2**63 else converted.tolist()
    run(_CONVERT, (value,), target, (dtype,))


def astype(x: Any, dtype: Any, stream: Any = None) -> Any:
    return run(_CONVERT, (x,), None, (dtype,), stream)


def take(x: Any, indices: Any, stream: Any = None) -> Any:
    """`x[indices]`."""
    return run(_TAKE, (x, indices), stream=stream)


def concatenate(
    arrays: Iterable[Any], axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    named = {f"arrays[{at}]": [None] if array is None else array for at, array in enumerate(arrays)}
    if not named:
        raise ValueError("concatenate needs at least one array.")
    return run(_CONCATENATE, (), out, (axis, dtype, casting), None, named)


def _plan_fill(request: Request) -> Program:
    program = ProgramBuilder(request, request.out)
    with writable_results(program, request) as (target,):
        launch_map(program, None, [Term(request.scalars[0][1], target.dtype.unsigned)], [as_bits(target)], "fill")
    return program.finish("portable")


def _plan_convert(request: Request) -> Program:
    shape = (request.out or request.inputs[0]).shape
    program = ProgramBuilder(request, Layout.contiguous(shape, as_dtype(request.settings[0], "dtype")))
    (source,) = program.inputs
    extra = max(len(source.shape) - len(shape), 0)
    if math.prod(source.shape[:extra]) != 1 or not broadcasts(source.shape[extra:], shape):
        raise ValueError(f"A value of shape {source.shape} does not broadcast to the shape {shape} that it is to fill.")
    with writable_results(program, request) as (target,):
        convert(program, source.restrided(source.shape[extra:], source.strides[extra:]), target, "copy")
    return program.finish("portable")


def _check_indices(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    x, indices = request.inputs
    if not indices.dtype.is_integer and (indices.size or indices.dtype.kind == "bool"):  # an empty list is float64
        advice = " For a mask, use numpy.where." * (indices.dtype.kind == "bool")
        raise TypeError(f"The indices are {indices.dtype}; a DeviceArray takes arrays of integers.{advice}")
    if "indices" in on_host and indices.size:
        for index in int(on_host["indices"].min()), int(on_host["indices"].max()):
            if not -x.shape[0] <= index < x.shape[0]:
                raise IndexError(f"index {index} is out of bounds for axis 0 with size {x.shape[0]}")


def _plan_take(request: Request) -> Program:
    x, indices = request.inputs
    shape = (*indices.shape, *x.shape[1:])
    program = ProgramBuilder(request, Layout.contiguous(shape, x.dtype))
    table, picks = readable(program, program.inputs[0]), program.inputs[1]
    picks = picks.restrided((*picks.shape, *[1] * (len(x.shape) - 1)), (*picks.strides, *[0] * (len(x.shape) - 1)))
    rows, alignment = Rows(x.shape[0], table.strides[0]), gcd(table.layout.alignment, table.strides[0])
    row = replace(table.layout, shape=x.shape[1:], strides=table.strides[1:])
    row = replace(row, alignment=alignment if x.shape[0] > 1 else table.layout.alignment)
    with writable_results(program, request) as (result,):
        for source, target in zip(View(table.pointer, row).parts(), result.parts(), strict=True):
            if source and target:
                launch_map(
                    program, None, [Term(picks, picks.dtype), as_bits(source)], [as_bits(target)], "gather", rows
                )
    return program.finish("portable")


def _plan_concatenate(request: Request) -> Program:
    axis, wanted, casting = request.settings
    if request.out and wanted is not None:
        raise TypeError("concatenate takes out or dtype, not both.")
    dtype = request.out.dtype if request.out else None if wanted is None else as_dtype(wanted, "dtype")
    dtype = dtype or promoted([Argument(name, it, None, it.dtype) for name, it in request.named.items()])
    shapes = [(it.size,) if axis is None else it.shape for it in request.inputs]
    at = normalize_axis_index(axis or 0, len(shapes[0]))
    for (name, layout), shape in zip(request.named.items(), shapes, strict=True):
        if len(shape) != len(shapes[0]) or shape[:at] + shape[at + 1 :] != shapes[0][:at] + shapes[0][at + 1 :]:
            raise ValueError(f"{name} has shape {shape} and the first {shapes[0]}; they may differ only in axis {at}.")
        if not np.can_cast(layout.dtype.numpy, dtype.numpy, casting):
            raise TypeError(f"{name} is {layout.dtype}, which casting={casting!r} does not convert to {dtype}.")
    whole = (*shapes[0][:at], sum(shape[at] for shape in shapes), *shapes[0][at + 1 :])
    program, start = ProgramBuilder(request, Layout.contiguous(whole, dtype)), 0
    with writable_results(program, request) as (result,):
        for name, source, shape in zip(request.names, program.inputs, shapes, strict=True):
            target, start = result.along(at, start, shape[at]), start + shape[at]
            if axis is None:
                steps = (math.prod(source.shape[axis + 1 :]) for axis in range(len(source.shape)))
                target = target.restrided(source.shape, [step * target.strides[0] for step in steps])
            convert(program, source, target, f"copy {name}")
    return program.finish("portable")


_FILL, _CONVERT = Operation("fill", (), _plan_fill), Operation("convert", ("the value",), _plan_convert)
_TAKE = Operation("take", ("x", "indices"), _plan_take, check_values=_check_indices)
_CONCATENATE = Operation("concatenate", (), _plan_concatenate)
