"""Launching one kernel by hand, on DeviceArrays."""

from dataclasses import dataclass

from nbkern.launch.loaded import load
from nbkern.launch.packing import flatten
from nbkern.plan.program import Launch, PixelWalk, Pointer, TensorMap
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import DEFAULT_STREAM


@dataclass(frozen=True)
class TensorMapOf:
    """A tensor map over a whole array. `box` is in the array's own order of axes, so (rows, columns) for a matrix."""

    array: DeviceArray
    box: tuple[int, ...]
    swizzle: int = 0  # bytes: 0, 32, 64 or 128
    walk: PixelWalk | None = None

    def at(self, pointer):
        layout = self.array._layout
        assert layout.strides[-1] == layout.dtype.itemsize
        return TensorMap(
            pointer, layout.dtype, layout.shape[::-1], layout.strides[-2::-1], self.box[::-1], self.swizzle, self.walk
        )


def launch(spec, blocks, /, **arguments):
    """Queues the kernel on the default stream of its arrays' device, or else of the one that the options choose.

    An argument is a number, a DeviceArray (for its pointer), a TensorMapOf, or a mapping of these.
    """
    planned, arrays = dict(flatten(arguments)), {}
    for name, value in planned.items():
        if isinstance(value, TensorMapOf):
            planned[name], arrays[name] = value.at(Pointer(len(arrays))), value.array
        elif isinstance(value, DeviceArray):
            planned[name], arrays[name] = Pointer(len(arrays)), value
    options = current_options()
    device, _ = choose_device(options, {name: array._allocation.device.ordinal for name, array in arrays.items()})
    with device.current():
        ((start, packed),) = load([Launch(spec, blocks, planned, "a direct launch")], device, options.debug)
        start(packed, [array._address for array in arrays.values()], DEFAULT_STREAM)
