"""A call from start to end, for arrays of any kind: plan, allocate, upload, launch, download.

Every refusal comes before the first allocation, and every allocation before the first upload or launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from nbkern.launch.cache import Build
from nbkern.launch.call import AnyOperand, Call
from nbkern.launch.loaded import refuse_debug_capture
from nbkern.launch.plans import Plan, Plans
from nbkern.launch.report import Planned, Report, build_panels_report, build_report
from nbkern.launch.staged_call import StagedCall
from nbkern.plan.layout import Layout
from nbkern.runtime import transfers
from nbkern.runtime.operands.base import DeviceOperand, HostOperand


def perform(call: Call) -> tuple[Any, Plan | None]:
    """What the call returns, and its plan, unless it was staged or only rehearsed."""
    if call.options.plan_only:
        raise Planned(_report(call))
    with call.device.current(), ExitStack() as held:
        if call.home:
            held.enter_context(call.home.allocating_on(call.stream))
        note = call.options.note_kernel
        results, plan = (_rehearse(call, note, held), None) if note else _run(call, held)
    arrays = [it.as_new_result() if it is not call.out and isinstance(it, HostOperand) else it.array for it in results]
    return (arrays[0] if len(arrays) == 1 else tuple(arrays) or None), plan


def _run(call: Call, held: ExitStack) -> tuple[list[AnyOperand], Plan | None]:
    is_capturing = call.device.is_capturing(call.stream)
    refuse_debug_capture(call.options.debug, is_capturing)
    if is_capturing or not StagedCall.suits(call):
        plan = Plans.of(call).find(call.request)
        layouts = [new.layout for new in plan.results]
        if is_capturing:
            _refuse_host_arrays(call)
        _check_memory(call, layouts, plan.scratch)
        if is_capturing or not StagedCall.suits(call, layouts):
            results = call.make_results(layouts)
            _execute(call, plan, results, held, is_capturing)
            return results, plan
    return StagedCall(call).run(), None


def _rehearse(call: Call, note: Callable[[Build], None], held: ExitStack) -> list[AnyOperand]:
    """The caller goes on with the results, and may index with them, so new ones are zeros."""
    programs = [program := call.operation.planner(call.request)]
    if StagedCall.suits(call, program.results):
        programs = [it for step in StagedCall(call).foresee().steps.values() for it in step.programs]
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
    _check_memory(call, program.results, program.scratch)
    return build_report(call, program)


def _check_memory(call: Call, results: Sequence[Layout], scratch: Sequence[int]) -> None:
    if call.options.memory_limit is not None:
        copies = [operand.layout for operand in call.inputs if isinstance(operand, HostOperand)]
        new_results = results[isinstance(call.out, DeviceOperand) :]
        call.options.check_memory(sum(scratch) + sum(layout.span[1] for layout in (*copies, *new_results)))


def _refuse_host_arrays(call: Call) -> None:
    for operand in call.operands:
        if isinstance(operand, HostOperand) and not (operand.is_literal and call.home):
            raise ValueError(
                f"{operand.name} is on the host, and a CUDA graph that is being captured cannot use it; "
                "move it to the GPU before the capture."
            )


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
    addresses += (call.borrow(held, size) for size in plan.scratch)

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
