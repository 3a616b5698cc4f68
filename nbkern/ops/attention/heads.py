"""Numbers that belong to a head, an FP8 cache's scales and sinks: the host's half of `kernels/attention/heads.py`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy, made_plain
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Request
from nbkern.plan.view import View

SCALES = "k_scale", "v_scale"
PerHead = View | float

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def check_scales(request: Request, cache: DType, key_heads: int) -> None:
    inputs, scalars = request.named, dict(request.scalars)
    for name in SCALES:
        if (name in inputs or name in scalars) and not cache.is_fp8:
            raise ValueError(f"{name} is for a cache of FP8, and this one has dtype {cache}; leave it out.")
        if name in scalars and (isinstance(scalars[name], bool) or not _SMALLEST <= scalars[name] <= _LARGEST):
            raise ValueError(f"{name} is {scalars[name]!r}; it must be positive, and finite in float32.")
        if name in inputs:
            _check_array(name, inputs[name], [(), (key_heads,)], f"a number, or one for each key head, ({key_heads},)")


def check_host_scales(on_host: Mapping[str, NDArray[Any]]) -> None:
    for name in on_host.keys() & SCALES:
        values = on_host[name].astype(np.float64).ravel()
        if len(wrong := values[~((values >= _SMALLEST) & (values <= _LARGEST))]):
            raise ValueError(f"{name} holds {wrong[0]}; each must be positive, and finite in float32.")


def check_sinks(sinks: Layout, heads: int) -> None:
    _check_array("sinks", sinks, [(heads,)], f"one for each query head, ({heads},)")


def _check_array(name: str, array: Layout, shapes: list[tuple[int, ...]], wanted: str) -> None:
    if array.dtype.kind != "float" or array.dtype.bits < 16:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be a float of 16 bits or more.")
    if array.shape not in shapes:
        raise ValueError(f"{name} has shape {array.shape}; it must be {wanted}.")


def scale_of(program: ProgramBuilder, request: Request, name: str, key_heads: int) -> PerHead:
    if (given := program.named.get(name)) is None:
        return dict(request.scalars).get(name, 1.0)
    if given.dtype != float32:
        copy(program, given, given := program.contiguous(given.shape, float32), f"repack {name} as float32")
    return made_plain(program, given, name).broadcast_to((key_heads,))


def per_head_argument(given: PerHead | None) -> dict[str, Any] | None:
    """The launch argument for a `PerHead`."""
    if isinstance(given, View):
        return {"pointer": given.pointer, "stride": given.strides[0], "count": given.shape[0], "number": 0.0}
    return None if given is None else {"pointer": NOWHERE, "stride": 0, "count": 0, "number": given}
