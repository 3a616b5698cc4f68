"""Where a task runs, and where it leaves its result."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

from nbkern.ops.arrays import concatenate, empty
from nbkern.plan.dtypes import DType
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.moving import beside, to_device, to_host
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand
from nbkern.runtime.options import Overrides, current_overrides, overriding

MOST_PARKED = 32

_parked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# One task's transfers can overlap another's kernels. More would only fill the GPU, however many threads Dask has.
_turns = threading.BoundedSemaphore(2)


def task(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes the present `options` along. The environment is the worker's own."""
    chosen = current_overrides()._asdict().items()
    options = {name: value for name, value in chosen if value is not Overrides._field_defaults[name]}
    return functools.partial(_run, options, function)


def _run(options: Mapping[str, Any], function: Callable[..., Any], *chunks: Any, **unused: Any) -> Any:
    arrays = {f"chunk {at}": it for at, it in enumerate(flatten(chunks, container=(list, tuple)))}
    with _turns, overriding(**options), beside(**arrays):
        return function(*chunks)


def is_on_device(array: Any) -> bool:
    return isinstance(adopt(array, "a chunk"), DeviceOperand)


def on_device(array: Any) -> Any:
    return array if is_on_device(array) else to_device(array)


def parked(sums: Any) -> Any:
    """Until a later task takes them. The order is Dask's, so too many may wait, and the rest do so on the host."""
    if len(_parked) >= MOST_PARKED:
        return to_host(sums)
    _parked[id(sums)] = sums
    return sums


def joined(pieces: Sequence[Any], axis: int | None = None) -> Any:
    """On the device, where a copy costs far less than on the host."""
    pieces = [*map(on_device, pieces)]
    return pieces[0] if len(pieces) == 1 else concatenate(pieces, axis)


@dataclass(frozen=True)
class Home:
    """A result's chunks are of the kind of the first Dask operand whose own are on a device, or else NumPy's."""

    model: Any

    @classmethod
    def of(cls, arrays: Iterable[Any]) -> Home:
        return cls(next((it._meta for it in arrays if isinstance(it, da.Array) and is_on_device(it._meta)), None))

    @property
    def deliver(self) -> Callable[[Any], Any]:
        return _to_numpy if self.model is None else to_device if isinstance(self.model, DeviceArray) else _to_cupy

    def holding(self, blocks: da.Array, dtype: DType) -> da.Array:
        """The same graph, with the `meta` of what `deliver` gives."""
        shape = (0,) * blocks.ndim
        if self.model is None:
            meta: Any = np.zeros(shape, dtype.numpy)
        else:
            with overriding(device="auto"), beside(chunk=self.model):  # a client with no GPU has it on the emulator
                meta = self.deliver(empty(shape, dtype.numpy))
        return da.Array(blocks.dask, blocks.name, blocks.chunks, meta=meta)


def _to_numpy(array: Any) -> Any:
    return to_host(array)[()]


def _to_cupy(array: Any) -> Any:
    import cupy

    if not array.size:
        return cupy.empty(array.shape, array.dtype)
    return array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
