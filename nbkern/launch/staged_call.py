"""A call whose host arrays are large, or may not fit: it goes through the staging threads, whole or in panels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from nbkern.launch.call import AnyOperand, Call, ScratchError
from nbkern.launch.memo import Memo, recall
from nbkern.launch.panels.plan import PanelPlan, Situation, plan_panels
from nbkern.launch.panels.run import LoadedPanels, PanelRun
from nbkern.plan.layout import Layout
from nbkern.runtime import staging
from nbkern.runtime.interrupts import Interrupts
from nbkern.runtime.operands.base import HostOperand
from nbkern.runtime.operands.numpy_arrays import may_overlap
from nbkern.runtime.transfers import copy_bits

_USABLE = 0.8  # of the free memory, when the operands do not fit

_plans: Memo[tuple[tuple[Any, ...], LoadedPanels]] = Memo(256)


class StagedCall:
    @staticmethod
    def suits(call: Call, results: Sequence[Layout] = ()) -> bool:
        """Small operands can have a large result, which is known only once the call is planned."""
        if call.updated or (call.operation.updates_out and isinstance(call.out, HostOperand)):
            return False  # staging moves each array one way only
        sizes = [operand.values.nbytes for operand in call.operands if isinstance(operand, HostOperand)]
        if not call.home:
            sizes += (result.size * result.dtype.itemsize for result in results)
        return bool(sizes) and (max(sizes) >= staging.STAGED_BYTES or call.options.memory_limit is not None)

    def __init__(self, call: Call) -> None:
        self._call, out = call, call.out
        on_host = [isinstance(operand, HostOperand) for operand in call.inputs]
        on_host.append(isinstance(out, HostOperand) if out else not call.home)
        overlaps = isinstance(out, HostOperand) and any(
            may_overlap(out.values, operand.values) for operand in call.inputs if isinstance(operand, HostOperand)
        )
        self._situation = Situation(tuple(on_host), overlaps, call.options.memory_limit)

    def foresee(self) -> PanelPlan:
        """The plan that a run would take, as far as the memory now free tells."""
        plan = plan_panels(self._call.operation, self._call.request, self._situation)
        with self._call.device.current():
            free = self._call.device.free_bytes()
        return plan if free is None or plan.device_bytes <= free else self._smaller(plan, free - plan.kept_bytes)

    def run(self) -> list[AnyOperand]:
        call = self._call
        key = (call.operation, call.device, call.options.debug, call.request, self._situation)
        loaded = recall(_plans, key, (*call.settings, call.request.scalars), self._load)
        with Interrupts() as interrupts:
            results = call.make_results(loaded.plan.results)
            while not self._attempt(loaded, results, interrupts):
                call.device.synchronize(call.stream)  # what the attempt took is free only then
                loaded = interrupts.allowing(self._load, self._smaller(loaded.plan, call.device.free_bytes()))
        return results

    def _load(self, plan: PanelPlan | None = None) -> LoadedPanels:
        call = self._call
        plan = plan or plan_panels(call.operation, call.request, self._situation)
        return LoadedPanels(plan, call.device, call.options.debug)

    def _smaller(self, plan: PanelPlan, free: int | None) -> PanelPlan:
        """At most half the size, because a framework's allocator may have a limit of its own."""
        budget = (plan.device_bytes - plan.kept_bytes) // 2
        budget = budget if free is None else min(budget, int(free * _USABLE))
        if budget >= staging.STAGED_BYTES:
            situation = replace(self._situation, budget=budget + plan.kept_bytes)
            with suppress(MemoryError):
                return plan_panels(self._call.operation, self._call.request, situation)
        raise ScratchError(f"{self._call.device} has no room for this call, even in panels.")

    def _attempt(self, loaded: LoadedPanels, results: list[AnyOperand], interrupts: Interrupts) -> bool:
        """Returns False, with nothing done, if the device has no room."""
        result, *further = results
        call, target = self._call, result
        if self._situation.out_overlaps_on_host and loaded.plan.split.counts:  # a panel would overwrite a later's input
            target = HostOperand.empty(loaded.plan.results[0])
        with ExitStack() as held:
            try:
                borrow = functools.partial(call.borrow, held)
                panels = PanelRun(loaded, (*call.inputs, target), further, borrow, call.stream, interrupts)
            except MemoryError:
                return False
            call.order_with_frameworks(held, (target, *further))
            transfers = held.enter_context(staging.Staging(call.device, interrupts))
            if isinstance(target, HostOperand) and target is not call.out:
                transfers.touch(target.values)
            if call.out:
                call.out.mark_written(call.out.array)
            panels.run(transfers, call.operation.name)
        if isinstance(target, HostOperand) and isinstance(result, HostOperand) and target is not result:
            copy_bits(result.values, target.values)
        return True
