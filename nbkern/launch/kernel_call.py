"""A launch of a user's kernel, which writes any of its arrays in place and makes no new one.

Its program's buffers are the arrays, an unused result, a word for each number, and the scratch. A number's bits
travel in its buffer's address, so a new value needs no new plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from nbkern.launch.full_call import AnyOperand, FullCall, refuse_unwritable, share_memory
from nbkern.launch.loaded import refuse_debug_capture
from nbkern.launch.memo import Memo
from nbkern.launch.operation import Operation
from nbkern.launch.report import Planned, Report, build_report
from nbkern.runtime import transfers
from nbkern.runtime.geometry import elements_meet, meeting_distances
from nbkern.runtime.operands.base import GLANCES, DeviceOperand, HostOperand
from nbkern.runtime.options import options_key
from nbkern.runtime.streams import stream_handle


@dataclass(frozen=True, eq=False)
class KernelOperation(Operation):
    """Its request's last setting lists the arrays that are only read, yet overlap one that is written."""

    written: tuple[int, ...] = ()


def run(
    operation: KernelOperation, arrays: Sequence[Any], settings: tuple[Any, ...], words: list[int], stream: Any
) -> None:
    key: Hashable
    addresses = []
    try:
        parts = [operation, settings, options_key()]
        for array in arrays:
            signature, address = GLANCES[type(array)](array)
            parts.append(signature)
            addresses.append(address)
        key = tuple(parts)
        repeat = _repeats.get(key)
    except Exception:  # a host array, or one that the adapters must look at
        key = repeat = None
    if repeat is None or not repeat.attempt(arrays, [*addresses, 0, *words], stream):
        call = _KernelCall(operation, arrays, settings, stream)
        call.launch(words)
        if key is not None and call.can_repeat():
            _repeats.put(key, _Repeat(call))


class _KernelCall(FullCall):
    def __init__(
        self, operation: KernelOperation, arrays: Sequence[Any], settings: tuple[Any, ...], stream: Any
    ) -> None:
        super().__init__(operation, tuple(arrays), None, settings, stream)
        self.written = {at: self.inputs[at] for at in operation.written}
        for at, operand in enumerate(self.inputs):
            if isinstance(operand, HostOperand) and operand.is_literal:
                raise TypeError(f"{operand.name} is a {type(operand.array).__name__}; it must be an array.")
            if at in self.written:
                refuse_unwritable(operand)
        for first, second in itertools.combinations(self.written.values(), 2):
            if _share_elements(first, second):
                raise ValueError(f"{first.name} and {second.name} are both written, so they must not share memory.")
        self.overwritten = tuple(
            at
            for at, operand in enumerate(self.inputs)
            if at not in self.written and any(share_memory(output, operand) for output in self.written.values())
        )
        self.request = replace(self.request, settings=(*settings, self.overwritten))

    def launch(self, words: list[int]) -> None:
        if self.options.plan_only:
            raise Planned(self._report())
        device, stream = self.device, self.stream
        with device.current(), ExitStack() as held:
            is_capturing = device.is_capturing(stream)
            refuse_debug_capture(self.options.debug, is_capturing)
            self.plan = self._find_plan()
            if is_capturing:
                self._refuse_host_arrays()
            self._check_memory(self.plan.program)
            if self.home:
                held.enter_context(self.home.allocating_on(stream))
            laid_out = list(zip(self.inputs, self.request.inputs, strict=True))
            addresses = [
                it.address if isinstance(it, DeviceOperand) else self.borrow(held, layout.span[1])
                for it, layout in laid_out
            ]
            addresses += (0, *words, *(self.borrow(held, size) for size in self.plan.program.scratch))
            if not is_capturing:
                self.order_with_frameworks(held, list(self.written.values()))
            on_host = [(at, it, layout) for at, (it, layout) in enumerate(laid_out) if isinstance(it, HostOperand)]
            for at, operand, layout in on_host:
                transfers.upload(device, addresses[at], operand.values, layout, stream)
            for output in self.written.values():
                output.mark_written(output.array)
            for start in self.plan.launchers:
                start(addresses, stream)
            for at, operand, layout in on_host:
                if at in self.written:
                    transfers.download(device, addresses[at], operand.values, layout, stream)

    def can_repeat(self) -> bool:
        """Whether it needs nothing but its launches, as for `Repeat.of`."""
        home = self.home
        is_plain = home is not None and all(type(operand) is type(home) for operand in self.inputs)
        is_plain = is_plain and not (self.options.debug or self.overwritten or self.plan.program.scratch)
        return is_plain and self.stream == home.stream_source()()  # type: ignore[union-attr]

    def _report(self) -> Report:
        program = self.operation.planner(self.request)
        self._check_memory(program)
        first, *others = (self.request.inputs[at] for at in self.written)
        return build_report(self, replace(program, result=first, further=tuple(others)))


def _share_elements(first: AnyOperand, second: AnyOperand) -> bool:
    if isinstance(first, HostOperand) and isinstance(second, HostOperand):
        return elements_meet(first.layout, second.layout, second.values.ctypes.data - first.values.ctypes.data)
    if isinstance(first, DeviceOperand) and isinstance(second, DeviceOperand):
        return elements_meet(first.layout, second.layout, second.address - first.address)
    return False


class _Repeat:
    """What is kept of a launch, to make it again on other arrays of the same layouts. It holds none of them."""

    def __init__(self, call: _KernelCall) -> None:
        assert call.home is not None
        self._device, self._launchers, self._written = call.device, call.plan.launchers, tuple(call.written)
        self._current_stream, self._mark_written = call.home.stream_source(), call.home.mark_written
        spans = [layout.span for layout in call.request.inputs]
        addresses = [operand.address for operand in call.inputs]  # type: ignore[union-attr]
        # Outputs may interleave, so the distance that this call has checked stays allowed.
        self._meeting_distances = [
            (first, second, meeting_distances(spans[first], spans[second]), addresses[second] - addresses[first])
            for first, second in itertools.combinations(range(len(spans)), 2)
            if first in call.written or second in call.written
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
            for start in self._launchers:
                start(addresses, current)
        finally:
            if entered:
                self._device.leave()
        return True


_repeats: Memo[_Repeat] = Memo(1024)
