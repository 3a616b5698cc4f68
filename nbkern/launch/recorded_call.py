"""A call inside `capture`: its launches are bound to memory that lasts as long as the graph, and none runs."""

from __future__ import annotations

import functools

from nbkern.launch.call import AnyOperand, Call
from nbkern.launch.tuning import find_plan
from nbkern.plan.layout import Layout
from nbkern.runtime import transfers
from nbkern.runtime.device import Launcher, PackedLaunch
from nbkern.runtime.device_array import array_in
from nbkern.runtime.operands.base import DeviceOperand, HostOperand, NewArray
from nbkern.runtime.operands.native import NativeOperand
from nbkern.runtime.recording import Recording


def record(call: Call, recording: Recording) -> list[AnyOperand]:
    call.check_capturable()
    plan = find_plan(call, is_capturing=True)
    layouts = [new.layout for new in plan.results]
    call.check_memory(layouts, plan.scratch)
    recording.use(call.device)

    given = [call.out] if call.out else []
    results = [*given, *(_new_result(call, recording, new) for new in plan.results[len(given) :])]
    operands = zip((*call.inputs, *results), (*call.request.inputs, *layouts), strict=True)
    addresses = [_lasting_address(call, recording, *it) for it in operands]
    *offsets, scratch_bytes = plan.scratch_offsets
    recording.scratch_bytes = max(recording.scratch_bytes, scratch_bytes)

    def step(launch: Launcher, packed: PackedLaunch, scratch: int, stream: int) -> None:
        launch(packed, addresses + [scratch + offset for offset in offsets], stream)

    recording.steps += (functools.partial(step, *it) for it in plan.launches)
    return results


def _new_result(call: Call, recording: Recording, new: NewArray) -> AnyOperand:
    if not (call.home and call.home.has_allocator):
        allocation = recording.lend(call.device, new.size)
        return NativeOperand(array_in(allocation, new.layout, allocation.address), "the result")
    result = call.new_result(new.layout)
    if isinstance(result, DeviceOperand) and new.size:
        call.device.clear(result.address, new.size, call.stream)
    return result


def _lasting_address(call: Call, recording: Recording, operand: AnyOperand, layout: Layout) -> int:
    if isinstance(operand, HostOperand):
        address = recording.new_block(call.device, layout.span[1]).address
        transfers.upload(call.device, address, operand.values, layout, call.stream)
        return address
    recording.keep(operand.memory_owner())
    if not isinstance(operand, NativeOperand):
        source = operand.stream_source()
        recording.stream_sources.setdefault((type(operand).__name__, source()), source)
    return operand.address
