"""Running a PanelPlan. During one step's kernels, the next one's inputs go up and the last one's result comes down."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbkern.launch.loaded import Loaded, load
from nbkern.launch.panels.plan import PanelPlan
from nbkern.launch.panels.split import Array, Lengths, PanelSplit
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program
from nbkern.runtime.device import Device
from nbkern.runtime.interrupts import Interrupts
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.staging import Staging
from nbkern.runtime.workers import Job

PROGRESS_DELAY = 1.0  # seconds


class LoadedPanels:
    """Needs the device to be current. Every kernel of every step is compiled and loaded before the first runs."""

    def __init__(self, plan: PanelPlan, device: Device, debug: bool) -> None:
        device.check_affordable(list(plan.work()))
        self.plan, self.device = plan, device
        programs = (program for step in plan.steps.values() for program in step.programs)
        self._launchers = {id(program): load(program.launches, device, debug) for program in programs}

    def launchers(self, program: Program) -> Loaded:
        return self._launchers[id(program)]


@dataclass
class _Slot:
    address: int
    jobs: list[Job]  # that fill or empty it


class _Panels:
    """One array's panels: where each lies on the device and, for a host array, the slots that they take in turn."""

    def __init__(self, split: PanelSplit, array: Array, operand: HostOperand | DeviceOperand, slots: list[int]) -> None:
        self._split, self._array, self._operand = split, array, operand
        self._slots = itertools.cycle([_Slot(address, []) for address in slots])
        self._place: list[int] | None = None
        self.slot = _Slot(0, [])

    def turn_to(self, step: Lengths) -> bool:
        """Makes `slot` the place of this step's panel. Returns whether that is a host panel other than the last."""
        offset = sum(step[name] * stride for name, stride in self._array.strides.items())
        if isinstance(self._operand, DeviceOperand):
            self.slot = _Slot(self._operand.address + offset, [])
        elif (place := [step[name] for name in self._array.strides]) != self._place:
            self.slot, self._place = next(self._slots), place
            return True
        return False

    def on_host(self, step: Lengths) -> tuple[Any, Layout]:
        """A view of the step's panel, and its layout in a slot."""
        assert isinstance(self._operand, HostOperand)
        lengths = self._split.lengths_at(step)
        index = (slice(step[name], step[name] + lengths[name]) if name else slice(None) for name in self._array.names)
        return self._operand.values[(*index, Ellipsis)], self._split.layout(self._array, lengths)


class PanelRun:
    """Making one takes all the device memory that it needs, from `borrow`, and does nothing else."""

    def __init__(
        self,
        loaded: LoadedPanels,
        operands: Sequence[HostOperand | DeviceOperand],
        further: Sequence[HostOperand | DeviceOperand],
        borrow: Callable[[int], int],
        stream: int,
        interrupts: Interrupts,
    ) -> None:
        self._loaded, self._stream, self._interrupts = loaded, stream, interrupts
        plan, self._split = loaded.plan, loaded.plan.split
        *self._inputs, self._result = (
            _Panels(plan.split, array, operand, list(map(borrow, plan.split.slots(array))))
            for array, operand in zip(plan.split.arrays, operands, strict=True)
        )
        self._further = [
            (borrow(layout.span[1]) if isinstance(result, HostOperand) else result.address, result, layout)
            for result, layout in zip(further, plan.results[1:], strict=True)
        ]
        self._total, self._part, self._scratch = map(borrow, (plan.sum_bytes, plan.sum_bytes, plan.scratch_bytes))

    def run(self, staging: Staging, title: str) -> None:
        device, steps = self._loaded.device, self._split.steps()
        device.synchronize(self._stream)  # the slots' memory may have served earlier work on it
        step: Lengths | None = next(steps)
        assert step is not None
        self._start_uploads(staging, step)
        running: tuple[object, Lengths, _Slot] | None = None
        with _progress(self._loaded.plan, title) as advance:
            while step is not None:
                self._result.turn_to(step)
                for panels in (*self._inputs, self._result):
                    staging.wait(panels.slot.jobs)
                    panels.slot.jobs = []
                self._interrupts.allowing(self._launch, step)
                earlier, running = running, (device.record(self._stream), step, self._result.slot)
                if earlier:
                    self._collect(staging, *earlier)  # which also frees the slots that the next step's inputs take
                    advance()
                if (step := next(steps, None)) is not None:
                    self._start_uploads(staging, step)
            if running and self._split.arrays[-1].on_host:
                self._collect(staging, *running)
            for address, result, layout in self._further:
                if isinstance(result, HostOperand):
                    staging.download(address, result.values, layout)
            staging.wait()

    def _start_uploads(self, staging: Staging, step: Lengths) -> None:
        for panels in self._inputs:
            if panels.turn_to(step):
                panels.slot.jobs = staging.upload(panels.slot.address, *panels.on_host(step))

    def _launch(self, step: Lengths) -> None:
        programs = self._loaded.plan.steps[tuple(self._split.lengths_at(step).values())]
        inputs, result = [panels.slot.address for panels in self._inputs], self._result.slot.address
        if programs.add is None or programs.finish is None:
            self._queue(programs.main, *inputs, result, *(address for address, *_ in self._further))
        elif not any(step[name] for name in self._split.summed):
            self._queue(programs.main, *inputs, self._total)
        else:
            self._queue(programs.main, *inputs, self._part)
            self._queue(programs.add, self._part, self._total)
            if self._completes_result(step):
                self._queue(programs.finish, self._total, result)

    def _queue(self, program: Program, *arrays: int) -> None:
        addresses = [*arrays, *(self._scratch + offset for offset in program.scratch_offsets[:-1])]
        for launch, packed in self._loaded.launchers(program):
            launch(packed, addresses, self._stream)

    def _collect(self, staging: Staging, event: object, step: Lengths, slot: _Slot) -> None:
        self._loaded.device.wait_on_host(event)
        if self._split.arrays[-1].on_host and self._completes_result(step):
            slot.jobs = staging.download(slot.address, *self._result.on_host(step))

    def _completes_result(self, step: Lengths) -> bool:
        return all(step[name] + self._split.lengths[name] >= self._split.extents[name] for name in self._split.summed)


@contextlib.contextmanager
def _progress(plan: PanelPlan, title: str) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each step. It draws only on a terminal."""
    if not plan.split.counts:
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=title, total=plan.split.step_count, unit="panel", delay=PROGRESS_DELAY, leave=False, disable=None
    ) as bar:
        yield bar.update
