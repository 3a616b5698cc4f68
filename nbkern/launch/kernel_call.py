"""A launch of a user's kernel, which writes any of its arrays in place and makes no new one.

Its program's buffers are the arrays, an unused result, a word for each number, and the scratch. A number's bits
travel in its buffer's address, so a new value needs no new plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from nbkern.launch.full_call import AnyOperand, FullCall, refuse_unwritable, share_memory
from nbkern.launch.memo import Memo
from nbkern.launch.operation import Operation
from nbkern.launch.repeat import Launches, glance
from nbkern.launch.report import Report
from nbkern.plan.layout import Layout
from nbkern.runtime.geometry import elements_meet, meeting_distances
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.options import options_key
from nbkern.runtime.streams import stream_handle


def run(operation: Operation, arrays: Sequence[Any], settings: tuple[Any, ...], words: list[int], stream: Any) -> None:
    """The planner gets one more setting, which lists the arrays that are only read, yet overlap one that is written."""
    key: Hashable
    try:
        parts = [operation, settings, options_key()]
        addresses = glance(parts, arrays)
        repeat = _repeats.get(key := tuple(parts))
    except Exception:
        key = repeat = None
    if repeat is None or not repeat.attempt(arrays, [*addresses, 0, *words], stream):
        call = _KernelCall(operation, arrays, settings, words, stream)
        call.run()
        if key is not None and not call.overwritten and (repeat := _KernelRepeat.of(call)):
            _repeats.put(key, repeat)


class _KernelCall(FullCall):
    def __init__(
        self, operation: Operation, arrays: Sequence[Any], settings: tuple[Any, ...], words: list[int], stream: Any
    ) -> None:
        super().__init__(operation, operation.input_names, tuple(arrays), None, settings, stream)
        self.words, written = (0, *words), self.updated_inputs
        for operand in self.inputs:
            if isinstance(operand, HostOperand) and operand.is_literal:
                raise TypeError(f"{operand.name} is a {type(operand.array).__name__}; it must be an array.")
            if operand in written:
                refuse_unwritable(operand)
        for first, second in itertools.combinations(written, 2):
            if _share_elements(first, second):
                raise ValueError(f"{first.name} and {second.name} are both written, so they must not share memory.")
        self.overwritten = tuple(
            at
            for at, operand in enumerate(self.inputs)
            if operand not in written and any(share_memory(output, operand) for output in written)
        )
        self.request = replace(self.request, settings=(*settings, self.overwritten))

    def make_results(self, layouts: Sequence[Layout]) -> list[AnyOperand]:
        return []

    def _report(self) -> Report:
        first, *others = (self.request.inputs[at] for at in self.operation.updated_inputs)
        return replace(super()._report(), result=first, further=tuple(others))


def _share_elements(first: AnyOperand, second: AnyOperand) -> bool:
    if isinstance(first, HostOperand) and isinstance(second, HostOperand):
        return elements_meet(first.layout, second.layout, second.values.ctypes.data - first.values.ctypes.data)
    if isinstance(first, DeviceOperand) and isinstance(second, DeviceOperand):
        return elements_meet(first.layout, second.layout, second.address - first.address)
    return False


class _KernelRepeat(Launches):
    def __init__(self, call: FullCall, home: DeviceOperand) -> None:
        super().__init__(call, home)
        self._written = call.operation.updated_inputs
        spans = [layout.span for layout in call.request.inputs]
        addresses = [operand.address for operand in call.inputs if isinstance(operand, DeviceOperand)]
        # Outputs may interleave, so the distance that this call has checked stays allowed.
        self._meeting_distances = [
            (first, second, meeting_distances(spans[first], spans[second]), addresses[second] - addresses[first])
            for first, second in itertools.combinations(range(len(spans)), 2)
            if first in self._written or second in self._written
        ]

    def attempt(self, arrays: Sequence[Any], addresses: list[int], stream: Any) -> bool:
        """False, with nothing done, where this launch differs in a way that its key cannot show."""
        current = self._current_stream()
        if stream is not None and stream_handle(stream) != current:
            return False
        for first, second, distances, checked in self._meeting_distances:
            if (distance := addresses[second] - addresses[first]) != checked and distance in distances:
                return False
        entered = self._device.enter()
        try:
            for at in self._written:
                self._mark_written(arrays[at])
            self._launch_with_scratch(self._scratch_sizes, addresses, current)
        finally:
            if entered:
                self._device.leave()
        return True


_repeats: Memo[_KernelRepeat] = Memo(1024)
