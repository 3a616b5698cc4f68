"""What is kept of a call so that it can be made again on other arrays of the same layouts."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, Self

from nbkern.launch.full_call import FullCall
from nbkern.runtime.geometry import meeting_distances
from nbkern.runtime.operands.base import GLANCES, DeviceOperand
from nbkern.runtime.streams import stream_handle

_NO_SCRATCH = contextlib.nullcontext(0)


def glance(key: list[Hashable], arrays: Sequence[Any]) -> list[int]:
    """Adds to the key all that a plan depends on of the arrays, and gives their addresses.

    It raises for a host array, a tensor with no strides, and all else that the adapters must look at.
    """
    addresses = []
    for array in arrays:
        signature, address = GLANCES[type(array)](array)
        key.append(signature)
        addresses.append(address)
    return addresses


class Launches:
    """It holds no array and no memory."""

    @classmethod
    def of(cls, call: FullCall) -> Self | None:
        """None for a call that needs more than launches: transfers, ordering between streams, or debug's checks."""
        home = call.home
        if home is None or call.options.debug or call.options.note_kernel:
            return None
        if any(type(operand) is not type(home) for operand in call.operands):
            return None
        return cls(call, home) if call.stream == home.stream_source()() else None

    def __init__(self, call: FullCall, home: DeviceOperand) -> None:
        self._device, self._launchers = call.device, call.plan.launchers
        self._current_stream, self._mark_written = home.stream_source(), home.mark_written
        self._scratch, self._scratch_sizes = home.scratch, call.plan.program.scratch

    def _launch_with_scratch(self, sizes: Sequence[int], addresses: list[int], stream: int) -> None:
        """Recursion nests the blocks in a fraction of the time that an ExitStack takes."""
        if not sizes:
            for launch in self._launchers:
                launch(addresses, stream)
            return
        with self._scratch(self._device, sizes[0], stream) if sizes[0] else _NO_SCRATCH as address:
            addresses.append(address)
            self._launch_with_scratch(sizes[1:], addresses, stream)


class Repeat(Launches):
    """Of an operation, which makes its results or fills `out`."""

    def __init__(self, call: FullCall, home: DeviceOperand) -> None:
        super().__init__(call, home)
        program = call.plan.program
        self.settings = call.settings
        self._allocate = home.allocator(program.result, call.device, call.stream)
        self._allocate_further = [home.allocator(layout, call.device, call.stream) for layout in program.further]
        self._needs_memory = bool(program.scratch or program.further)
        self._meeting_distances = [
            (at, distances.start, distances.stop)
            for at, distances in enumerate(meeting_distances(x.span, program.result.span) for x in call.request.inputs)
        ]
        self._out_overlaps_input = call.request.out_overlaps_input

    def attempt(self, addresses: list[int], out: Any, stream: Any) -> Any:
        """The result, or None, with nothing done, where this call differs in a way that its key cannot show."""
        current = self._current_stream()
        if stream is not None and stream_handle(stream) != current:
            return None
        if out is not None and self._overlaps(addresses) != self._out_overlaps_input:
            return None
        device = self._device
        entered = device.enter()
        try:
            if out is None:
                out, address = self._allocate()
                addresses.append(address)
            else:
                self._mark_written(out)
            if self._needs_memory:
                out = self._launch_with_memory(addresses, out, current)
            else:
                for launch in self._launchers:
                    launch(addresses, current)
        finally:
            if entered:
                device.leave()
        return out

    def _overlaps(self, addresses: list[int]) -> bool:
        out_address = addresses[-1]
        for at, start, stop in self._meeting_distances:  # noqa: SIM110  (any() is slower)
            if start <= out_address - addresses[at] < stop:
                return True
        return False

    def _launch_with_memory(self, addresses: list[int], out: Any, stream: int) -> Any:
        results = [out]
        for allocate in self._allocate_further:
            array, address = allocate()
            results.append(array)
            addresses.append(address)
        self._launch_with_scratch(self._scratch_sizes, addresses, stream)
        return tuple(results) if self._allocate_further else out
