"""A call's arguments, adopted and checked: its arrays, its device and stream, and the request for its planner."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nbkern.launch.operation import Operation
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.plan.tuning import Tuning
from nbkern.runtime.devices import choose_device, choose_with_stream
from nbkern.runtime.geometry import elements_meet, meeting_distances, overlaps_itself, uploaded_layout
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand, HostOperand, NewArray
from nbkern.runtime.operands.packed import PackedOperand
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import DEFAULT_STREAM, stream_handle

AnyOperand = HostOperand | DeviceOperand

_overlaps_itself = functools.lru_cache(1024)(overlaps_itself)  # a call's layouts hold no traced number


class ScratchError(MemoryError):
    """The device has no room for a plan with its scratch. Nothing has been written."""


class Call:
    tuning: Tuning | None = None  # that its plan is made with
    is_provisional = False  # its plan must not be repeated

    def __init__(
        self,
        operation: Operation,
        names: tuple[str, ...],
        inputs: tuple[Any, ...],
        out: Any,
        settings: tuple[Any, ...],
        scalars: Mapping[str, float],
        stream: Any,
    ) -> None:
        if len(inputs) != len(names):
            raise TypeError(f"{operation.name} takes a tuple of arrays, {names}, and got {len(inputs)}.")
        self.operation, self.settings = operation, settings
        self.options = current_options()
        self.inputs = [
            adopt(array, name, name in operation.takes_packed) for array, name in zip(inputs, names, strict=True)
        ]
        self.out = None if out is None else adopt(out, "out")
        self.operands = self.inputs if self.out is None else [self.out, *self.inputs]
        self.updated = [operand for operand in self.inputs if operand.name in operation.updates]
        self.written = self.updated if self.out is None else [self.out, *self.updated]
        self._check_arrays()

        on_device = [operand for operand in self.operands if isinstance(operand, DeviceOperand)]
        # Its framework lends the stream and the allocator.
        self.home = next((it for it in on_device if not isinstance(it, PackedOperand)), None)
        if self.options.recording:  # the replay chooses the stream, and the graph's memory is at home on this one
            self.stream = DEFAULT_STREAM
        elif stream is not None:
            self.stream = stream_handle(stream)
        else:
            self.stream = self.home.stream_source()() if self.home else DEFAULT_STREAM
        places = {it.name: it.ordinal for it in on_device if it.is_placed}
        self.device, self.device_reason = (
            choose_device(self.options, places)
            if stream is None
            else choose_with_stream(self.options, places, self.stream)
        )
        card = self.device.card
        if self.options.sms and self.options.sms < card.sms:
            self.device_reason += f"; the options plan for {self.options.sms} of its {card.sms} SMs"
            card = replace(card, sms=self.options.sms)
        met = [operand for operand in self.inputs if spans_meet(self.out, operand)]
        self.request = Request(
            inputs=tuple(map(_input_on_device, self.inputs)),
            out=None if self.out is None else _out_on_device(self.out),
            out_overlaps_input=bool(met),
            at_out=tuple(it.name for it in met) if met and _start_alike(self.out, *met) else (),
            card=card,
            arch=self.options.arch,
            settings=operation.keywords(*settings) if operation.keywords else settings,
            names=names,
            scalars=tuple(scalars.items()),
            memory_limit=self.options.memory_limit,
            overwritten=self._overwritten() if self.updated else (),
        )
        if operation.check_values:
            on_host = {operand.name: operand.values for operand in self.inputs if isinstance(operand, HostOperand)}
            operation.check_values(self.request, on_host)

    def _overwritten(self) -> tuple[str, ...]:
        updated = {it.name for it in self.updated}
        met = {it.name for pair in _neighbours(self.inputs, updated) if spans_meet(*pair) for it in pair} - updated
        return tuple(it.name for it in self.inputs if it.name in met)

    def _check_arrays(self) -> None:
        for operand in self.written if self.operation.takes_literals else self.operands:
            if isinstance(operand, HostOperand) and operand.is_literal:
                raise TypeError(f"{operand.name} is a {type(operand.array).__name__}; it must be an array.")
        for operand in self.written:
            if operand.is_read_only:
                alternative = ", or leave it out to get a new one" * (operand is self.out)
                raise ValueError(f"{operand.name} is read-only; pass a writable array{alternative}.")
            if _overlaps_itself(operand.layout):
                raise ValueError(
                    f"{operand.name} has shape {operand.layout.shape} and strides {operand.layout.strides} (bytes), so "
                    "some of its elements share memory; pass an array whose elements are distinct."
                )
        if len(self.written) < 2:
            return
        for first, second in _neighbours(self.written, {it.name for it in self.written}):
            if _share_elements(first, second):
                raise ValueError(f"{first.name} and {second.name} are both written, so they must not share memory.")

    def check_memory(self, results: Sequence[Layout], scratch: Sequence[int]) -> None:
        if self.options.memory_limit is not None:
            copies = [operand.layout for operand in self.inputs if isinstance(operand, HostOperand)]
            new_results = results[isinstance(self.out, DeviceOperand) :]
            self.options.check_memory(sum(scratch) + sum(layout.span[1] for layout in (*copies, *new_results)))

    def check_capturable(self) -> None:
        if self.operation.capture_refusal:
            raise ValueError(self.operation.capture_refusal)
        if self.options.debug:
            raise ValueError(
                "debug=True waits for each kernel, which a CUDA graph cannot capture; turn it off to capture."
            )
        for operand in self.operands:
            if isinstance(operand, HostOperand) and not (operand.is_literal and self.home):
                raise ValueError(
                    f"{operand.name} is on the host, and a CUDA graph that is being captured cannot use it; "
                    "move it to the GPU before the capture."
                )

    def make_results(self, layouts: Sequence[Layout]) -> list[AnyOperand]:
        """All of one kind. The first is `out`, if there is one."""
        given = [self.out] if self.out else []
        return [*given, *map(self.new_result, layouts[len(given) :])]

    def borrow(self, held: ExitStack, size: int) -> int:
        """Device memory, until `held` closes."""
        lend = self.home.scratch if self.home else DeviceOperand.scratch
        return held.enter_context(lend(self.device, size, self.stream)) if size else 0

    def order_with_frameworks(self, held: ExitStack, results: Sequence[AnyOperand]) -> None:
        written = (*self.updated, *results)
        for operand in (*self.inputs, *results):
            if isinstance(operand, DeviceOperand):
                held.enter_context(operand.used_on(self.device, self.stream, writes=operand in written))

    def new_result(self, layout: Layout) -> AnyOperand:
        if isinstance(self.out, HostOperand):
            return self.out.empty(layout)
        if self.home:
            array, _ = self.home.allocator(self.device, self.stream)(NewArray.of(layout))
            return adopt(array, "the result")
        kinds = [type(operand) for operand in self.inputs if isinstance(operand, HostOperand)]
        return next((kind for kind in kinds if kind is not HostOperand), HostOperand).empty(layout)


def spans_meet(first: AnyOperand | None, second: AnyOperand) -> bool:
    """Those of host arrays never do: each has a copy of its own on the device."""
    if not (isinstance(first, DeviceOperand) and isinstance(second, DeviceOperand)):
        return False
    return second.address - first.address in range(*meeting_distances(first.layout, second.layout))


def _start_alike(*on_device: Any) -> bool:
    return len({operand.address for operand in on_device}) == 1


def _neighbours(operands: Sequence[AnyOperand], written: set[str]) -> Iterator[tuple[AnyOperand, AnyOperand]]:
    """The pairs whose addresses overlap and of which one is written, found in one sweep by address."""
    spans = []
    for at, operand in enumerate(operands):
        address = operand.values.ctypes.data if isinstance(operand, HostOperand) else operand.address
        spans.append((*(address + offset for offset in operand.layout.span), at))
    ends: tuple[dict[int, int], ...] = {}, {}  # of the spans that may still be open: those read, and those written
    for start, end, at in sorted(spans):
        is_written = operands[at].name in written
        for others in ends[not is_written :]:
            for other, stop in list(others.items()):
                if stop <= start:
                    del others[other]
                else:
                    yield operands[min(at, other)], operands[max(at, other)]
        ends[is_written][at] = end


def _share_elements(first: AnyOperand, second: AnyOperand) -> bool:
    if isinstance(first, HostOperand) and isinstance(second, HostOperand):
        return elements_meet(first.layout, second.layout, second.values.ctypes.data - first.values.ctypes.data)
    if isinstance(first, DeviceOperand) and isinstance(second, DeviceOperand):
        return elements_meet(first.layout, second.layout, second.address - first.address)
    return False


def _input_on_device(operand: AnyOperand) -> Layout:
    return uploaded_layout(operand.layout) if isinstance(operand, HostOperand) else operand.layout


def _out_on_device(out: AnyOperand) -> Layout:
    return Layout.contiguous(out.layout.shape, out.layout.dtype) if isinstance(out, HostOperand) else out.layout
