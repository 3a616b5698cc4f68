"""nbkern's own array, for data that stays on the device between calls."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from nbkern.plan.layout import Layout
from nbkern.runtime import dlpack, views
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.arithmetic import Arithmetic, operations, refuse
from nbkern.runtime.devices import place_name
from nbkern.runtime.dtypes import as_dtype, numpy_dtype
from nbkern.runtime.geometry import alignment_of
from nbkern.runtime.streams import LEGACY_STREAM, stream_handle

_DESCRIBING = (np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj)
# Downloading is poor advice for these, and no way at all in a captured step.
_SPELLINGS: dict[Any, str] = {
    np.zeros_like: "nbkern.zeros(x.shape, x.dtype)",
    np.empty_like: "nbkern.empty(x.shape, x.dtype)",
    np.ones_like: "nbkern.zeros(x.shape, x.dtype) + 1",
    np.clip: "np.minimum(np.maximum(x, low), high)",
    np.var: "((x - x.mean()) ** 2).mean()",
    np.linalg.norm: "np.sqrt((x * x).sum())",
    np.stack: "np.concatenate([x[None], y[None]])",
    np.take: "x[indices]",
    **dict.fromkeys((np.reshape, np.ravel, np.squeeze, np.expand_dims), "x.reshape(shape)"),
    **dict.fromkeys((np.swapaxes, np.moveaxis), "x.transpose(axes)"),
    np.split: "x[:n], x[n:]",
}
_BASIC_INDICES = int, slice, type(None), type(...), np.generic, float, str


class DeviceArray(Arithmetic):
    """An array on a GPU or the emulator, from `nbkern.to_device`, `nbkern.empty`, `nbkern.zeros` or an operation.

    It has NumPy's operators, ufuncs, common reductions and assignment: see `docs/elementwise.md`. Integers, slices,
    None and `...` give views, which share its memory. `np.asarray` on it raises, so download it with `nbkern.to_host`.

    On a GPU, other frameworks take it with no copy, by DLPack or the CUDA Array Interface. bfloat16 and FP8 go only by
    DLPack, since the other has no names for them.

    Its memory comes from a stream-ordered pool, which keeps at most a sixteenth of the GPU's memory unused. Up to 256
    MiB of that serves later arrays of the same sizes without asking the driver. On a GPU with no pools, such as a
    fractional vGPU, nbkern keeps freed blocks itself, up to the same share.

    As in NumPy, `==` compares values, so an array has no hash.
    """

    __slots__ = ("__weakref__", "_address", "_allocation", "_layout", "_signature")

    _allocation: Allocation
    _layout: Layout
    _address: int
    _signature: tuple[Any, ...]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A DeviceArray is made by nbkern.to_device(array).")

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes between neighbours along each axis, as in NumPy."""
        return self._layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        """The elements' type, as a NumPy dtype."""
        return numpy_dtype(self._layout)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take, not counting any gaps."""
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> DeviceArray:
        """A view with the axes reversed."""
        return self._view((self._layout.shape[::-1], self._layout.strides[::-1], 0))

    @property
    def mT(self) -> DeviceArray:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT swaps the last two axes, and this array has shape {self.shape}.")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> DeviceArray:
        """A view with its axes in this order, or by default reversed."""
        if not axes or axes[0] is None:
            return self.T
        return self._view(views.transposed(self._layout, _spelled_out(axes)))

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view with another shape. Raises ValueError where NumPy would have to copy."""
        layout = self._layout
        return self._view(views.reshaped(layout.shape, layout.strides, layout.dtype.name, *_spelled_out(shape)))

    def copy(self, *, stream: Any = None) -> DeviceArray:
        """A C-contiguous copy."""
        return operations().astype(self, self._layout.dtype, stream)

    def astype(self, dtype: Any, *, copy: bool = True, stream: Any = None) -> DeviceArray:
        """A C-contiguous copy in `dtype`. With `copy=False`, the array itself if it has that type."""
        if not copy and as_dtype(dtype, "dtype") == self._layout.dtype and not self._layout.byte_swapped:
            return self
        return operations().astype(self, dtype, stream)

    def item(self) -> Any:
        """Waits for the only element, and gives it as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"An array of shape {self.shape} is no single number or truth value; use any() or all(), or download "
                "it with nbkern.to_host(array)."
            )
        return operations().to_host(self).item()

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if not self._layout.dtype.is_integer:
            raise TypeError(f"An array of {self._layout.dtype} is no index.")
        return operator.index(self._scalar())

    def _scalar(self) -> Any:
        if self.shape:
            raise TypeError(
                f"Only a 0-d array is a Python number, and this has shape {self.shape}; use nbkern.to_host."
            )
        return self.item()

    def __getitem__(self, index: Any) -> DeviceArray:
        parts = index if type(index) is tuple else (index,)
        if not parts or isinstance(parts[0], _BASIC_INDICES):
            return self._view(views.indexed(self._layout, parts))
        return operations().take(self._view(views.indexed(self._layout, (slice(None), *parts[1:]))), parts[0])

    def __setitem__(self, index: Any, value: Any) -> None:
        operations().assign(self._view(views.indexed(self._layout, index if type(index) is tuple else (index,))), value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length.")
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        where = place_name(self._allocation.device.ordinal)
        return f"DeviceArray(shape={self.shape}, dtype={self._layout.dtype}, on {where})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        refuse("Conversion to a NumPy array")

    def __reduce__(self) -> Any:
        return operations().pickled(self)

    def __copy__(self) -> DeviceArray:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self.copy()

    def __sizeof__(self) -> int:
        """With its elements, by which Dask decides what to move and what to spill."""
        return object.__sizeof__(self) + self.nbytes

    def __dask_tokenize__(self) -> Any:
        from dask.base import normalize_token

        return "DeviceArray", normalize_token(self.__reduce__()[1])

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Some of NumPy's functions, such as `array_equal`, would take the refusal of `__array__` for an answer."""
        if function in _DESCRIBING:
            return function(*map(_stand_in, args), **{name: _stand_in(value) for name, value in kwargs.items()})
        if function not in operations().FUNCTIONS:
            refuse(f"{function.__module__}.{function.__name__}", _SPELLINGS.get(function))
        return operations().FUNCTIONS[function](*args, **kwargs)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._allocation.device.ordinal is None:
            raise AttributeError("An array on the emulator has no CUDA Array Interface; use nbkern.to_host(array).")
        if self._layout.dtype.name in dlpack.ONLY_BY_DLPACK:  # an AttributeError, so that a consumer tries another way
            raise AttributeError(
                f"The CUDA Array Interface has no name for {self._layout.dtype}; share the array by DLPack, "
                "as with from_dlpack(array)."
            )
        self._allocation.export(None)
        self._allocation.bring_home()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self._address if self.size else 0, False),
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        if (ordinal := self._allocation.device.ordinal) is None:
            raise BufferError("An array on the emulator cannot be shared by DLPack; use nbkern.to_host(array).")
        return dlpack.CUDA, ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        here = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != here):
            raise BufferError("A DeviceArray is shared in place, never copied; nbkern.to_host(array) downloads it.")
        self._allocation.export(None if stream == dlpack.NO_ORDERING else stream_handle(stream or 0))
        return dlpack.export(self._layout, self._address, here[1], self._allocation, max_version)

    def _view(self, geometry: views.Geometry) -> DeviceArray:
        shape, strides, offset = geometry
        address = self._address + offset
        layout = Layout(shape, strides, self._layout.dtype, alignment_of(address), self._layout.byte_swapped)
        return array_in(self._allocation, layout, address)


def array_in(allocation: Allocation, layout: Layout, address: int) -> DeviceArray:
    """The array whose element (0, ..., 0) is at `address`."""
    array = object.__new__(DeviceArray)
    array._allocation, array._layout, array._address = allocation, layout, address
    # Every call hashes this, and plain values hash several times faster than a Layout.
    ordinal = allocation.device.ordinal
    array._signature = (layout.shape, layout.strides, layout.dtype.name, layout.alignment, layout.byte_swapped, ordinal)
    return array


def _stand_in(value: Any) -> Any:
    """For a DeviceArray, a host array of its shape and dtype."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, DeviceArray) else value


def _spelled_out(numbers: tuple[Any, ...]) -> Any:
    """Of a method that takes them one by one, or in a sequence."""
    return numbers[0] if len(numbers) == 1 and isinstance(numbers[0], tuple | list | range | np.ndarray) else numbers
