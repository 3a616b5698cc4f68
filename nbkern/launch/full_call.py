"""A call from start to end, for arrays of any kind: check, plan, allocate, upload, launch, download."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from nbkern.launch.cache import Build
from nbkern.launch.loaded import load, refuse_debug_capture
from nbkern.launch.memo import Memo, recall
from nbkern.launch.operation import Operation
from nbkern.launch.report import Planned, Report, build_panels_report, build_report
from nbkern.launch.staged_call import StagedCall
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.runtime import transfers
from nbkern.runtime.device import Launcher
from nbkern.runtime.devices import choose_device
from nbkern.runtime.geometry import overlaps_itself, spans_meet, uploaded_layout
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import DEFAULT_STREAM, stream_handle

AnyOperand = HostOperand | DeviceOperand


@dataclass(frozen=True)
class Plan:
    program: Program
    launchers: tuple[Launcher, ...]


_plans: Memo[tuple[tuple[Any, ...], Plan]] = Memo(1024)


class FullCall:
    """Every refusal comes before the first allocation, and every allocation before the first upload or launch."""

    plan: Plan
    words: Sequence[int] = ()  # of a call that makes no results: what stands for their addresses

    def __init__(
        self,
        operation: Operation,
        names: tuple[str, ...],
        inputs: tuple[Any, ...],
        out: Any,
        settings: tuple[Any, ...],
        stream: Any,
    ) -> None:
        if len(inputs) != len(names):
            raise TypeError(f"{operation.name} takes a tuple of arrays, {names}, and got {len(inputs)}.")
        self.operation, self.settings = operation, settings
        self.options = current_options()
        self.inputs = [adopt(array, name) for array, name in zip(inputs, names, strict=True)]
        self.out = None if out is None else _adopt_out(out)
        self.updated_inputs = [self.inputs[at] for at in operation.updated_inputs]
        self.operands = self.inputs if self.out is None else [self.out, *self.inputs]

        on_device = [operand for operand in self.operands if isinstance(operand, DeviceOperand)]
        self.home = on_device[0] if on_device else None  # its framework lends the stream and the allocator
        if stream is not None:
            self.stream = stream_handle(stream)
        else:
            self.stream = self.home.stream_source()() if self.home else DEFAULT_STREAM
        self.device, self.device_reason = choose_device(self.options, {it.name: it.ordinal for it in on_device})
        card = self.device.card
        if self.options.sms and self.options.sms < card.sms:
            self.device_reason += f"; the options plan for {self.options.sms} of its {card.sms} SMs"
            card = replace(card, sms=self.options.sms)
        self.request = Request(
            inputs=tuple(map(_input_on_device, self.inputs)),
            out=None if self.out is None else _out_on_device(self.out),
            out_overlaps_input=any(share_memory(self.out, operand) for operand in self.inputs),
            card=card,
            arch=self.options.arch,
            settings=operation.keywords(*settings) if operation.keywords else settings,
            names=names,
        )
        if operation.check_values:
            on_host = {operand.name: operand.values for operand in self.inputs if isinstance(operand, HostOperand)}
            operation.check_values(self.request, on_host)

    def run(self) -> Any:
        if self.options.plan_only:
            raise Planned(self._report())
        results = self._rehearse(self.options.note_kernel) if self.options.note_kernel else self._perform()
        arrays = [
            it.as_new_result() if it is not self.out and isinstance(it, HostOperand) else it.array for it in results
        ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)

    def _perform(self) -> list[AnyOperand]:
        with self.device.current(), ExitStack() as held:
            is_capturing = self.device.is_capturing(self.stream)
            refuse_debug_capture(self.options.debug, is_capturing)
            is_staged = not is_capturing and StagedCall.suits(self)
            if not is_staged:
                self.plan = self._find_plan()
                if is_capturing:
                    self._refuse_host_arrays()
                self._check_memory(self.plan.program)
                is_staged = not is_capturing and StagedCall.suits(self, self.plan.program.results)
            if self.home:
                held.enter_context(self.home.allocating_on(self.stream))
            if is_staged:
                results = StagedCall(self).run()
            else:
                results = self.make_results(self.plan.program.results)
                self._execute(results, held, is_capturing)
        return results

    def _rehearse(self, note: Callable[[Build], None]) -> list[AnyOperand]:
        """The caller goes on with the results, and may index with them, so new ones are zeros."""
        programs = [program := self.operation.planner(self.request)]
        if StagedCall.suits(self, program.results):
            programs = [it for step in StagedCall(self).foresee().steps.values() for it in step.programs]
        for launch in (launch for it in programs for launch in it.launches):
            note(Build(launch.kernel, self.device.card.target, self.options.debug))
        with self.device.current(), ExitStack() as held:
            if self.home:
                held.enter_context(self.home.allocating_on(self.stream))
            results = self.make_results(program.results)
            for new in results[1:] if self.out else results:
                if isinstance(new, HostOperand):
                    new.values[...] = 0
                elif new.layout.size:
                    held.enter_context(new.used_on(self.device, self.stream, writes=True))
                    self.device.clear(new.address, new.layout.span[1], self.stream)
        return results

    def make_results(self, layouts: Sequence[Layout]) -> list[AnyOperand]:
        """All of one kind. The first is `out`, if there is one."""
        return [self.out or self._new_result(layouts[0]), *map(self._new_result, layouts[1:])]

    def borrow(self, held: ExitStack, size: int) -> int:
        """Device memory, until `held` closes."""
        lend = self.home.scratch if self.home else DeviceOperand.scratch
        return held.enter_context(lend(self.device, size, self.stream)) if size else 0

    def order_with_frameworks(self, held: ExitStack, results: Sequence[AnyOperand]) -> None:
        written = (*self.updated_inputs, *results)
        for operand in (*self.inputs, *results):
            if isinstance(operand, DeviceOperand):
                held.enter_context(operand.used_on(self.device, self.stream, writes=operand in written))

    def _new_result(self, layout: Layout) -> AnyOperand:
        if isinstance(self.out, HostOperand):
            return self.out.empty(layout)
        if self.home:
            array, _ = self.home.allocator(layout, self.device, self.stream)()
            return adopt(array, "the result")
        kinds = [type(operand) for operand in self.inputs if isinstance(operand, HostOperand)]
        return next((kind for kind in kinds if kind is not HostOperand), HostOperand).empty(layout)

    def _report(self) -> Report:
        program = self.operation.planner(self.request)
        if StagedCall.suits(self, program.results):
            return build_panels_report(self, StagedCall(self).foresee())
        self._check_memory(program)
        return build_report(self, program)

    def _find_plan(self) -> Plan:
        def make() -> Plan:
            program = self.operation.planner(self.request)
            return Plan(program, load(program.launches, self.device, self.options.debug))

        key = (self.operation, self.device, self.options.debug, self.request)
        return recall(_plans, key, self.request.settings, make)

    def _check_memory(self, program: Program) -> None:
        if self.options.memory_limit is not None:
            copies = (operand.layout.span[1] for operand in self.inputs if isinstance(operand, HostOperand))
            has_its_memory = isinstance(self.out, DeviceOperand)
            new_results = (layout.span[1] for layout in (program.further if has_its_memory else program.results))
            self.options.check_memory(sum(copies) + sum(program.scratch) + sum(new_results))

    def _refuse_host_arrays(self) -> None:
        for operand in self.operands:
            if isinstance(operand, HostOperand) and not (operand.is_literal and self.home):
                raise ValueError(
                    f"{operand.name} is on the host, and a CUDA graph that is being captured cannot use it; "
                    "move it to the GPU before the capture."
                )

    def _execute(self, results: Sequence[AnyOperand], held: ExitStack, is_capturing: bool) -> None:
        device, stream, program = self.device, self.stream, self.plan.program
        layouts = (*self.request.inputs, *program.results[: len(results)])
        addresses, uploads, downloads = [], [], []
        for operand, layout in zip((*self.inputs, *results), layouts, strict=True):
            if isinstance(operand, DeviceOperand):
                addresses.append(operand.address)
            elif is_capturing and layout.size:
                content = transfers.packed_bytes(operand.values, layout)
                addresses.append(device.allocate_for_graph(content.size, content))
            else:
                addresses.append(self.borrow(held, layout.span[1]))
                if operand not in results or (operand is self.out and self.operation.updates_out):
                    uploads.append((addresses[-1], operand.values, layout))
                if operand in results or operand in self.updated_inputs:
                    downloads.append((addresses[-1], operand.values, layout))
        addresses += (*self.words, *(self.borrow(held, size) for size in program.scratch))

        if not is_capturing:  # a capture cannot wait for work outside it; whoever replays the graph orders that
            self.order_with_frameworks(held, results)
        for address, values, layout in uploads:
            transfers.upload(device, address, values, layout, stream)
        for operand in (self.out,) if self.out else self.updated_inputs:
            operand.mark_written(operand.array)
        for launch in self.plan.launchers:
            launch(addresses, stream)
        for address, values, layout in downloads:
            transfers.download(device, address, values, layout, stream)


def _adopt_out(out: Any) -> AnyOperand:
    operand = adopt(out, "out")
    if isinstance(operand, HostOperand) and operand.is_literal:
        raise TypeError(f"out is a {type(out).__name__}; it must be an array.")
    refuse_unwritable(operand, ", or leave it out to get a new one")
    return operand


def refuse_unwritable(operand: AnyOperand, alternative: str = "") -> None:
    if operand.is_read_only:
        raise ValueError(f"{operand.name} is read-only; pass a writable array{alternative}.")
    if overlaps_itself(operand.layout):
        raise ValueError(
            f"{operand.name} has shape {operand.layout.shape} and strides {operand.layout.strides} (bytes), so some "
            "of its elements share memory; pass an array whose elements are distinct."
        )


def _input_on_device(operand: AnyOperand) -> Layout:
    return uploaded_layout(operand.layout) if isinstance(operand, HostOperand) else operand.layout


def _out_on_device(out: AnyOperand) -> Layout:
    return Layout.contiguous(out.layout.shape, out.layout.dtype) if isinstance(out, HostOperand) else out.layout


def share_memory(first: AnyOperand | None, second: AnyOperand) -> bool:
    """Host arrays never do: each has a copy of its own on the device."""
    if not (isinstance(first, DeviceOperand) and isinstance(second, DeviceOperand)):
        return False
    return spans_meet(first.layout.span, first.address, second.layout.span, second.address)
