"""What NumPy's own functions do when they are given a DeviceArray."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkern.ops.arrays.contractions import einsum, tensordot
from nbkern.ops.arrays.copies import concatenate
from nbkern.ops.arrays.formulas import FORMULAS
from nbkern.ops.arrays.reductions import KINDS, reduce
from nbkern.ops.arrays.ufuncs import apply
from nbkern.ops.gemm import matmul
from nbkern.runtime.arithmetic import refuse
from nbkern.runtime.device_array import DeviceArray


def array_ufunc(ufunc: Any, method: str, values: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    outs = keywords.pop("out", (None,))
    if method != "__call__" or (ufunc not in FORMULAS and ufunc is not np.matmul):
        refuse(f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__"))
    if unknown := keywords.keys() - ({"dtype"} if ufunc is np.matmul else {"dtype", "casting"}):
        refuse(f"numpy.{ufunc.__name__} with {min(unknown)}=")
    if any(it is not None for it in outs[1:]):
        refuse(f"numpy.{ufunc.__name__} with an out for its second result")
    if ufunc is np.matmul:
        return matmul(values[0], values[1], outs[0], **keywords)
    # NumPy's scalars compare themselves as 0-d arrays, which would be uploaded.
    return apply(
        ufunc, [it[()] if type(it) is np.ndarray and not it.ndim else it for it in values], outs[0], **keywords
    )


def _reduction(
    name: str, a: Any, axis: Any = None, *others: Any, out: Any = None, keepdims: Any = False, **more: Any
) -> Any:
    if others or any(value is not None for value in more.values()):
        refuse(f"numpy.{name} with more than axis, out= and keepdims=")
    return reduce(name, a, axis, out, keepdims)


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        refuse("numpy.where without x and y")
    return apply(np.where, (condition, *choices))


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if not (np.ndim(a) and np.ndim(b)):  # here NumPy gives Python's numbers their default types
        return apply(np.multiply, [np.array(it)[()] if type(it) in (int, float) else it for it in (a, b)], out)
    if np.ndim(a) == 1 or np.ndim(b) <= 2:
        return matmul(a, b, out)
    rows = (np.asarray(a) if isinstance(a, list | tuple) else a)[(..., *[None] * (np.ndim(b) - 1), slice(None))]
    product = matmul(rows, b, None if out is None else out[..., None, :])
    return product[..., 0, :] if out is None else out


def _einsum(*arguments: Any, out: Any = None, dtype: Any = None, optimize: Any = None, **more: Any) -> Any:
    """The order is always optimized."""
    if more:
        refuse(f"numpy.einsum with {min(more)}=")
    return einsum(*arguments, out=out, dtype=dtype)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): functools.partial(_reduction, name) for name in KINDS},
    np.amax: functools.partial(_reduction, "max"),
    np.amin: functools.partial(_reduction, "min"),
    np.where: _where,
    np.concatenate: concatenate,
    np.dot: _dot,
    np.einsum: _einsum,
    np.tensordot: tensordot,
    np.copy: lambda a: a.copy(),
    np.astype: DeviceArray.astype,
    np.transpose: lambda a, axes=None: a.transpose(axes),
}
