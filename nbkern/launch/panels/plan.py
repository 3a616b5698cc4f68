"""The programs and buffers with which a call on host arrays runs, whole or in panels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.launch.operation import Axes, Operation
from nbkern.launch.panels.split import Array, Lengths, PanelSplit, cheapest_first, finest, for_overlap
from nbkern.plan.arithmetic import round_up
from nbkern.plan.layout import Layout
from nbkern.plan.packing import Packing
from nbkern.plan.program import ALIGNMENT, Program, Request, Work
from nbkern.runtime.options import too_little_memory


@dataclass(frozen=True)
class Situation:
    """What the cut depends on, beside the request."""

    on_host: tuple[bool, ...]  # for the inputs, then the result
    out_overlaps_on_host: bool
    budget: int | None  # the most bytes of device memory to use


@dataclass(frozen=True)
class Step:
    """The programs for panels of one shape. Where a sum is cut, `main` gives a part of it."""

    times: int
    main: Program
    add: Program | None = None  # from the part, to the total
    finish: Program | None = None  # from the total, to the result

    @property
    def programs(self) -> list[Program]:
        return [program for program in (self.main, self.add, self.finish) if program]


@dataclass(frozen=True)
class PanelPlan:
    split: PanelSplit
    results: tuple[Layout, ...]  # a call that has several is not cut
    steps: dict[tuple[int, ...], Step]  # by their lengths, the full ones first
    sum_bytes: int  # for the total, and as many for the part
    kept_bytes: int  # for new results that stay on the device
    is_forced: bool = False  # by want of memory

    @property
    def scratch_bytes(self) -> int:
        return max((it.scratch_offsets[-1] for step in self.steps.values() for it in step.programs), default=0)

    @property
    def device_bytes(self) -> int:
        slots = sum(size for array in self.split.arrays for size in self.split.slots(array))
        slots += self.split.arrays[-1].on_host * sum(layout.span[1] for layout in self.results[1:])
        return slots + 2 * self.sum_bytes + self.kept_bytes + self.scratch_bytes

    def work(self) -> Iterator[Work]:
        """Of the whole call, or a little more."""
        for step in self.steps.values():
            for launch in (launch for program in step.programs for launch in program.launches):
                yield Work(**{kind: amount * step.times for kind, amount in vars(launch.work).items()})


def plan_panels(operation: Operation, request: Request, situation: Situation) -> PanelPlan:
    """Raises as the operation's planner does, or MemoryError if no cut fits the budget."""
    planner = _Planner(operation, request, situation)
    plan = planner.plan(planner.whole if situation.out_overlaps_on_host else for_overlap(planner.whole))
    budget = situation.budget
    if budget is None or plan.device_bytes <= budget:
        return plan
    needed = min(plan.device_bytes, planner.plan(finest(planner.whole)).device_bytes)
    for split in cheapest_first(planner.whole) if needed <= budget else ():
        if planner.buffers(split).device_bytes <= budget and (plan := planner.plan(split)).device_bytes <= budget:
            return replace(plan, is_forced=bool(split.counts))
    raise too_little_memory(needed, budget)


class _Planner:
    def __init__(self, operation: Operation, request: Request, situation: Situation) -> None:
        self._operation, self._request, self._budget = operation, request, situation.budget
        self._program = operation.planner(request)
        layouts = (*request.inputs, self._program.results[0])
        # A panel of `out` on the device would overwrite what a later one reads.
        may_split = not request.out_overlaps_input and len(self._program.results) == 1
        may_split &= not any(isinstance(it.dtype, Packing) for it in request.inputs)  # its scales have no strides
        self._axes: Axes | None = operation.axes(request) if operation.axes and may_split else None
        names = self._axes.names if self._axes else [(None,) * len(layout.shape) for layout in layouts]
        self.whole = PanelSplit.whole(tuple(map(Array, layouts, names, situation.on_host)))

    def buffers(self, split: PanelSplit) -> PanelPlan:
        """A plan with no programs, which is quick to make."""
        result, sum_bytes = split.arrays[-1], 0
        if self._axes and split.summed:
            sum_bytes = round_up(math.prod(result.shape(split.lengths)) * self._axes.sum_dtype.itemsize, ALIGNMENT)
        new_results = self._program.results[bool(self._request.out) :]
        kept_bytes = 0 if result.on_host else sum(layout.span[1] for layout in new_results)
        return PanelPlan(split, self._program.results, {}, sum_bytes, kept_bytes)

    def plan(self, split: PanelSplit) -> PanelPlan:
        steps = {tuple(lengths.values()): self._step(split, lengths, times) for lengths, times in split.shapes()}
        return replace(self.buffers(split), steps=steps)

    def _step(self, split: PanelSplit, lengths: Lengths, times: int) -> Step:
        if not (self._axes and split.counts):
            request = self._beside_buffers(self._request, split)
            return Step(times, self._program if request is self._request else self._operation.planner(request))
        *inputs, result = (split.layout(array, lengths) for array in split.arrays)
        request = self._beside_buffers(replace(self._request, inputs=tuple(inputs), out=result), split)
        if not split.summed:
            return Step(times, self._operation.planner(request))
        sums = Layout.contiguous(result.shape, self._axes.sum_dtype)
        return Step(
            times,
            self._operation.planner(replace(request, out=sums, settings=self._axes.part_settings)),
            self._axes.add(replace(request, inputs=(sums,), out=sums)),
            self._axes.finish(replace(request, inputs=(sums,))),
        )

    def _beside_buffers(self, request: Request, split: PanelSplit) -> Request:
        """So that scratch which a planner can do without forces no finer cut."""
        if self._budget is None or request.memory_limit == 0:
            return request
        new_results = self._program.results[bool(request.out) :]  # which the planner counts itself
        left = self._budget - self.buffers(split).device_bytes + sum(layout.span[1] for layout in new_results)
        return replace(request, memory_limit=left)
