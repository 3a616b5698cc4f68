"""A call from start to end, for arrays of any kind: plan, allocate, upload, launch, download.

Every refusal comes before the first allocation, and every allocation before the first upload or launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nbkern.launch import tuning
from nbkern.launch.cache import Build
from nbkern.launch.call import AnyOperand, Call, ScratchError
from nbkern.launch.plans import Plan
from nbkern.launch.recorded_call import record
from nbkern.launch.report import Planned, Report, build_panels_report, build_report
from nbkern.launch.staged_call import StagedCall
from nbkern.runtime import transfers
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.options import MemoryLimitError


class Checked(BaseException):
    """Stops a call that its planner has accepted."""


def perform(call: Call) -> tuple[Any, Plan | None]:
    """What the call returns, and its plan, unless it was staged, rehearsed, recorded or provisional."""
    if call.request.memory_limit != 0:
        try:
            return _perform(call)
        except (MemoryLimitError, ScratchError) as error:
            call.is_provisional = isinstance(error, ScratchError)  # the next call may find room
        call.request = replace(call.request, memory_limit=0)  # it may fit without the scratch that only speeds it up
    return _perform(call)


def _perform(call: Call) -> tuple[Any, Plan | None]:
    if call.options.check_only:
        call.operation.planner(call.request)
        raise Checked
    if call.options.plan_only:
        raise Planned(_report(call))
    with call.device.current(), ExitStack() as held:
        if call.home:
            held.enter_context(call.home.allocating_on(call.stream))
        plan = None
        if call.options.note_kernel:
            results = _rehearse(call, call.options.note_kernel, held)
        elif call.options.recording:
            results = record(call, call.options.recording)
        else:
            results, plan = _run(call, held)
    arrays = [it.as_new_result() if it is not call.out and isinstance(it, HostOperand) else it.array for it in results]
    return (arrays[0] if len(arrays) == 1 else tuple(arrays) or None), plan


def _run(call: Call, held: ExitStack) -> tuple[list[AnyOperand], Plan | None]:
    if is_capturing := call.device.is_capturing(call.stream):
        call.check_capturable()
    if is_capturing or not StagedCall.suits(call):
        plan = tuning.find_plan(call, is_capturing)
        layouts = [new.layout for new in plan.results]
        call.check_memory(layouts, plan.scratch)
        if is_capturing or not StagedCall.suits(call, layouts):
            results = call.make_results(layouts)
            _execute(call, plan, results, held, is_capturing)
            return results, None if call.is_provisional else plan
    return StagedCall(call).run(), None


def _rehearse(call: Call, note: Callable[[Build], None], held: ExitStack) -> list[AnyOperand]:
    """The caller goes on with the results, and may index with them, so new ones are zeros."""
    programs = [program := call.operation.planner(call.request)]
    if StagedCall.suits(call, program.results):
        programs = [it for step in StagedCall(call).foresee().steps.values() for it in step.programs]
    else:
        call.check_memory(program.results, program.scratch)
        programs += tuning.candidates(call)
    for launch in (launch for it in programs for launch in it.launches):
        note(Build(launch.kernel, call.device.card.target, call.options.debug))
    results = call.make_results(program.results)
    for new in results[bool(call.out) :]:
        if isinstance(new, HostOperand):
            new.values[...] = 0
        elif new.layout.size:
            held.enter_context(new.used_on(call.device, call.stream, writes=True))
            call.device.clear(new.address, new.layout.span[1], call.stream)
    return results


def _report(call: Call) -> Report:
    program = call.operation.planner(call.request)
    if StagedCall.suits(call, program.results):
        return build_panels_report(call, StagedCall(call).foresee())
    program = tuning.foresee(call, program)
    call.check_memory(program.results, program.scratch)
    return build_report(call, program)


def _execute(call: Call, plan: Plan, results: Sequence[AnyOperand], held: ExitStack, is_capturing: bool) -> None:
    device, stream = call.device, call.stream
    layouts = (*call.request.inputs, *(new.layout for new in plan.results))
    addresses, uploads, downloads = [], [], []
    for operand, layout in zip((*call.inputs, *results), layouts, strict=True):
        if isinstance(operand, DeviceOperand):
            addresses.append(operand.address)
        elif is_capturing and layout.size:
            content = transfers.packed_bytes(operand.values, layout)
            addresses.append(device.allocate_for_graph(content.size, content))
        else:
            addresses.append(call.borrow(held, layout.span[1]))
            if operand not in results or (operand is call.out and call.operation.updates_out):
                uploads.append((addresses[-1], operand.values, layout))
            if operand in results or operand in call.updated:
                downloads.append((addresses[-1], operand.values, layout))
    try:
        addresses += (call.borrow(held, size) for size in plan.scratch)
    except MemoryError as error:
        raise ScratchError(*error.args) from None

    if not is_capturing:  # a capture cannot wait for work outside it; whoever replays the graph orders that
        call.order_with_frameworks(held, results)
    for address, values, layout in uploads:
        transfers.upload(device, address, values, layout, stream)
    for operand in call.written:
        operand.mark_written(operand.array)
    for launch, packed in plan.launches:
        launch(packed, addresses, stream)
    for address, values, layout in downloads:
        transfers.download(device, address, values, layout, stream)
