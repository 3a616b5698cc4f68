"""The plans of calls that differ only in their numbers: sizes, strides and scalars.

The first few are planned one by one. Once some have differed in the same sizes, the planner is traced with those as
variables. A later call is then bound by the trace's arithmetic, or takes another branch, which is traced in turn.
"""

from __future__ import annotations

import collections
import itertools
import operator
import struct
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbkern.launch.call import Call
from nbkern.launch.loaded import Loaded, compile_and_pack, load, with_launchers
from nbkern.launch.memo import Memo, recall
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.traced import Trace, decided
from nbkern.runtime.geometry import meeting_distances, overlaps_itself
from nbkern.runtime.operands.base import NewArray

Numbers = tuple[Any, ...]  # each array's shape and strides, `out` last, and then the scalars

_REMEMBERED, _REMEMBERED_LISTS = 128, 8  # plans that were made one by one
_MOST_VARIATIONS = 16
_MOST_BRANCHES = 256  # of one trace; a planner that needs more has pinned a size
_MOST_TRACES = 2048  # in all; beyond that, tracing starts afresh
_UNBOUND = ValueError, ArithmeticError, struct.error  # from a trace's arithmetic; the planner refuses or catches them


class Plan(NamedTuple):
    launches: Loaded
    results: tuple[NewArray, ...]
    scratch: tuple[int, ...]
    scratch_offsets: tuple[int, ...]
    # For two buffers of which one is written: their numbers, and the range of distances at which their spans meet.
    neighbours: tuple[tuple[int, int, int, int], ...]
    is_bound: bool = False  # by a trace, whose other plans have the same launchers


@dataclass
class _Branch:
    """One way through the planner. Where a guard has another outcome, another branch goes on from there."""

    bind: Callable[[Numbers], Any]
    steps: tuple[str, ...]  # their sources alone, which the garbage collector need not walk
    others: dict[Hashable, _Branch] = field(default_factory=dict)


class _Variation(NamedTuple):
    places: tuple[int, ...]  # of the sizes that vary
    fixed: Callable[[Numbers], Hashable]  # picks the others
    roots: dict[Hashable, _Branch]  # by their values


class Plans:
    @classmethod
    def of(cls, call: Call) -> Plans:
        request = call.request
        forms = tuple((len(it.shape), it.dtype, it.alignment, it.byte_swapped) for it in _layouts(request))
        key = call.operation, call.device, call.options.debug, request.card, request.arch, request.names, forms
        kinds = tuple((name, kind_of(value)) for name, value in request.scalars)
        overlaps = request.out_overlaps_input, request.at_out, request.overwritten
        key += (overlaps, request.memory_limit, kinds, call.settings, call.tuning)  # type: ignore[assignment]
        return recall(_plans, key, call.settings, lambda: cls(call))

    def __init__(self, call: Call) -> None:
        self._operation, self._device, self._debug = call.operation, call.device, call.options.debug
        self._sizes = sum(2 * len(layout.shape) for layout in _layouts(call.request))
        self._planned: Memo[Plan] = Memo(_REMEMBERED_LISTS if call.operation.takes_lists else _REMEMBERED)
        self._variations: list[_Variation] = []  # those with the fewest places first
        self._is_traceable, self._tuning = not call.operation.takes_lists, call.tuning

    def find(self, request: Request) -> Plan:
        """Needs the device to be current."""
        numbers = numbers_of(request)
        if plan := self.bind(numbers):
            return plan
        if self._tuning:
            request = replace(request, tuning=self._tuning)
        program = self._operation.planner(request)
        plan = self._plan_of(request, program, load(program.launches, self._device, self._debug))
        if self._is_traceable and _tracing.acquire(blocking=False):
            try:
                self._learn(request, numbers, program, plan)
            finally:
                _tracing.release()
        self._planned.put(numbers, plan)
        return plan

    def bind(self, numbers: Numbers) -> Plan | None:
        """None if the planner must be asked."""
        if plan := self._planned.get(numbers):
            return plan
        for _, fixed, roots in self._variations:
            if branch := roots.get(fixed(numbers)):
                try:
                    while branch and type(found := branch.bind(numbers)) is tuple:
                        branch = branch.others.get(found)
                except _UNBOUND:
                    return None
                return found if branch else None
        return None

    def _learn(self, request: Request, numbers: Numbers, program: Program, plan: Plan) -> None:
        if (variation := self._variation_for(numbers)) is None:
            return
        siblings, place, shared = variation.roots, variation.fixed(numbers), tuple[str, ...]()
        while branch := siblings.get(place):
            try:
                found = branch.bind(numbers)
            except _UNBOUND:
                return
            if type(found) is not tuple or len(branch.others) >= _MOST_BRANCHES:
                return
            siblings, place, shared = branch.others, found, branch.steps[: found[0] + 1]
        trace, places = Trace(), (*variation.places, *range(self._sizes, len(numbers)))
        variables = (trace.variable(at, it) if at in places else it for at, it in enumerate(numbers))
        try:
            bind = trace.compiled(self._traced(trace, _with_numbers(request, variables), program, plan), len(shared))
            steps = tuple(sys.intern(step.source) for step in trace.steps)
            if steps[: len(shared)] != shared or _without_launchers(bind(numbers)) != _without_launchers(plan):
                raise TypeError("the planner is not a function of its request alone")
        except Exception as error:  # a user's planner may do with a size what no trace can follow
            self._give_up(error)
            return
        siblings[place] = _Branch(bind, steps)
        _traced.append(self)
        if len(_traced) > _MOST_TRACES:
            while _traced:
                _traced.pop()._variations = []

    def _give_up(self, reason: Exception) -> None:
        self._is_traceable = False

    def _variation_for(self, numbers: Numbers) -> _Variation | None:
        """The narrowest that has traces for these numbers, or in which two earlier calls differed from this one."""
        sizes = range(self._sizes)
        seen = collections.Counter(
            tuple(itertools.compress(sizes, map(operator.ne, numbers, other))) for other in self._planned
        )
        known = {variation.places: variation for variation in self._variations}
        choices = [places for places, (_, fixed, roots) in known.items() if fixed(numbers) in roots]
        choices += [places for places, count in seen.items() if count > 1]
        if not choices:
            return None
        places = min(choices, key=len)
        if places not in known and len(known) >= _MOST_VARIATIONS:
            places = tuple(sizes)
        if places not in known:
            fixed = [place for place in sizes if place not in places]
            known[places] = _Variation(places, operator.itemgetter(*fixed) if fixed else len, {})
            self._variations = sorted(known.values(), key=lambda it: len(it.places))
        return known[places]

    def _traced(self, trace: Trace, request: Request, program: Program, plan: Plan) -> Plan:
        """`program` and `plan` are those of the same request with plain numbers."""
        device, debug = self._device, self._debug
        launchers = with_launchers((packed for _, packed in plan.launches), device, debug)
        with trace.recording():
            traced = self._operation.planner(request)
            hash(kernels := tuple(it.kernel for it in traced.launches))  # pins the numbers in them
            if kernels != tuple(it.kernel for it in program.launches):
                raise TypeError("the planner has chosen other kernels")
            if device.ordinal is None:
                decided(device.check_affordable, [launch.work for launch in traced.launches])
            launches = tuple(
                (launcher, compile_and_pack(launch, device, debug, packed.image))
                for launch, (launcher, packed) in zip(traced.launches, launchers, strict=True)
            )
            for at in self._written(request):
                overlaps_itself(_layouts(request)[at])  # for its guards
            return self._plan_of(request, traced, launches)._replace(is_bound=True)

    def _written(self, request: Request) -> list[int]:
        updated = [at for at, name in enumerate(request.names) if name in self._operation.updates]
        return updated + [len(request.inputs)] * bool(request.out)

    def _plan_of(self, request: Request, program: Program, launches: Loaded) -> Plan:
        layouts, written = _layouts(request), self._written(request)
        neighbours = tuple(
            (first, second, *meeting_distances(layouts[first], layouts[second]))
            for first, second in itertools.combinations(range(0 if self._operation.takes_lists else len(layouts)), 2)
            if first in written or second in written
        )
        results = tuple(map(NewArray.of, program.results))
        return Plan(launches, results, program.scratch, program.scratch_offsets, neighbours)


def kind_of(scalar: float) -> type | str:
    """What of a scalar is no variable: 1, 1.0 and True compare equal and mean different things, as do 0.0 and -0.0."""
    return type(scalar) if scalar else repr(scalar)


def numbers_of(request: Request) -> Numbers:
    sizes = (size for layout in _layouts(request) for size in (*layout.shape, *layout.strides))
    return (*sizes, *(value for _, value in request.scalars))


def _with_numbers(request: Request, numbers: Iterable[Any]) -> Request:
    rest = iter(list(numbers))

    def resized(layout: Layout) -> Layout:
        shape, strides = (tuple(itertools.islice(rest, len(layout.shape))) for _ in range(2))
        return replace(layout, shape=shape, strides=strides)

    inputs, out = tuple(map(resized, request.inputs)), request.out and resized(request.out)
    return replace(request, inputs=inputs, out=out, scalars=tuple((name, next(rest)) for name, _ in request.scalars))


def _layouts(request: Request) -> tuple[Layout, ...]:
    return (*request.inputs, request.out) if request.out else request.inputs


def _without_launchers(plan: Plan) -> Plan:
    return plan._replace(launches=tuple(packed for _, packed in plan.launches), is_bound=False)  # type: ignore[misc]


_plans: Memo[tuple[tuple[Any, ...], Plans]] = Memo(1024)
_traced: list[Plans] = []  # once for each of its traces
_tracing = threading.Lock()
