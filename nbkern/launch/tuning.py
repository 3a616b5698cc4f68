"""`options(tune=True)`: plans a call once for each candidate of a contest, and times those programs.

They read the call's own inputs, since the time may depend on their values, and write only to stand-ins.

A contest takes about 0.1 s, or five runs of each candidate if that is longer, each with a cold L2. A winner is kept for
one model of card, `sms` and the kernel's own key. A stale or damaged one is timed again. If a known winner's scratch is
over `memory_limit`, the call is untuned; if the GPU has no room to time, the process keeps the model's choice.
"""

from __future__ import annotations

import functools
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from nbkern.launch import cache
from nbkern.launch.cache import Build
from nbkern.launch.cache.winners import Untimed, Winners
from nbkern.launch.call import AnyOperand, Call
from nbkern.launch.loaded import Loaded, load
from nbkern.launch.plans import Plan, Plans
from nbkern.launch.staged_call import StagedCall
from nbkern.plan.layout import Layout
from nbkern.plan.program import ALIGNMENT, Program
from nbkern.plan.tuning import Contest
from nbkern.runtime import transfers
from nbkern.runtime.operands.base import DeviceOperand, HostOperand

_CLEARLY_FASTER = 0.97  # of the heuristic's time
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.1, 4, 24  # for one contest
_L2_MULTIPLE = 2  # written between two timings

Work = Callable[[int], None]  # it queues itself on a stream

_timing = threading.RLock()  # two threads would slow each other's candidates


def find_plan(call: Call, is_capturing: bool) -> Plan:
    """The untuned one, where a contest can be neither looked up nor timed, or its winner needs too much memory."""
    if _tunes(call):
        call.tuning = winners = Winners(call.request.card)
        while True:
            try:
                plan = Plans.of(call).find(call.request)
            except Untimed:
                if not (is_capturing or call.options.debug) and _settle_next(call, winners):
                    continue
            else:
                if _keeps_to_limit(call, [new.layout for new in plan.results], plan.scratch):
                    return plan
            break
        # The same call may be timed later, unless its own options stand in the way.
        call.tuning, call.is_provisional = None, is_capturing or call.options.memory_limit is None
    return Plans.of(call).find(call.request)


def foresee(call: Call, untuned: Program) -> Program:
    """With the winners that are known."""
    if not _tunes(call):
        return untuned
    program, _ = _survey(call)
    return program if _keeps_to_limit(call, program.results, program.scratch) else untuned


def candidates(call: Call) -> Iterator[Program]:
    """What the call would time or, once that is done, run."""
    if _tunes(call):
        program, untimed = _survey(call)
        yield program
        for contest in untimed:
            yield from _programs(call, contest).values()


def _tunes(call: Call) -> bool:
    return call.options.tune and call.device.has_clock


class _Survey:
    """A `Tuning` that notes the contests with no winner, for plans that are not kept."""

    def __init__(self, winners: Winners, supposed: Mapping[Contest, int]) -> None:
        self._winners, self._supposed = winners, supposed
        self.untimed: dict[Contest, None] = {}

    def winner(self, contest: Contest) -> int | None:
        if (place := self._supposed.get(contest)) is None and (place := self._winners.find(contest)) is None:
            self.untimed[contest] = None
        return place


def _survey(call: Call, supposed: Mapping[Contest, int] | None = None) -> tuple[Program, list[Contest]]:
    survey = _Survey(Winners(call.request.card), supposed or {})
    return call.operation.planner(replace(call.request, tuning=survey)), list(survey.untimed)


def _programs(call: Call, contest: Contest) -> dict[int, Program]:
    """By the candidates' places, less those that come to the same launches as an earlier one."""
    found = {0: _survey(call, {contest: 0})[0]}
    for place in range(1, len(contest.candidates)):
        with suppress(ValueError):  # it would take more blocks than a launch has
            program, _ = _survey(call, {contest: place})
            if all(program.launches != other.launches for other in found.values()):
                found[place] = program
    return found


def _settle_next(call: Call, winners: Winners) -> bool:
    """Whether the call's first untimed contest now has a winner. Another thread may have seen to that."""
    with _timing:
        program, untimed = _survey(call)
        return not untimed or (not StagedCall.suits(call, program.results) and _settle(call, winners, untimed[0]))


def _settle(call: Call, winners: Winners, contest: Contest) -> bool:
    programs = _programs(call, contest)
    results = programs[0].results
    if len(programs) == 1:
        winners.settle(contest, 0)
        return True
    scratch, spoiler = max(it.scratch_offsets[-1] for it in programs.values()), _L2_MULTIPLE * call.device.card.l2_bytes
    written = [*results, *(operand.layout for operand in call.updated)]
    if not _keeps_to_limit(call, (), [scratch, spoiler, *map(_room_for, written)]):
        return False
    _compile(call, list(programs.values()))
    with ExitStack() as held:
        try:
            addresses = _addresses(call, results, held)
            start, spoiled = call.borrow(held, scratch), call.borrow(held, spoiler)
        except MemoryError:  # to try again at each call would cost more than tuning gains
            winners.settle(contest, 0, is_lasting=False)
            return True
        works: list[Work] = [
            functools.partial(
                _queue, load(it.launches, call.device, False), addresses + [start + at for at in it.scratch_offsets]
            )
            for it in programs.values()
        ]
        times = _take_turns(call, works, functools.partial(call.device.clear, spoiled, spoiler))
    winners.settle(contest, list(programs)[_fastest(times)])
    return True


def _keeps_to_limit(call: Call, results: Sequence[Layout], scratch: Sequence[int]) -> bool:
    try:
        call.check_memory(results, scratch)
    except MemoryError:
        return False
    return True


def _compile(call: Call, programs: Sequence[Program]) -> None:
    builds = {Build(launch.kernel, call.device.card.target, False) for it in programs for launch in it.launches}
    if missing := {key: build for build in builds if (key := cache.key_if_missing(*build))}:
        from nbkern.launch.cache.workers import compile_side_by_side  # slow to import

        list(compile_side_by_side(missing))


def _room_for(layout: Layout) -> int:
    return layout.span[1] - layout.span[0] + ALIGNMENT


def _addresses(call: Call, results: Sequence[Layout], held: ExitStack) -> list[int]:
    """Of the inputs and results. A stand-in is aligned as its array is, and holds its values if they are read."""

    def stand_in(layout: Layout, operand: AnyOperand | None) -> int:
        address = call.borrow(held, _room_for(layout)) - layout.span[0]
        return address + ((operand.address if isinstance(operand, DeviceOperand) else 0) - address) % ALIGNMENT

    device, stream, addresses = call.device, call.stream, []
    call.order_with_frameworks(held, ())
    for operand, layout in zip(call.inputs, call.request.inputs, strict=True):
        first, end = layout.span
        if isinstance(operand, HostOperand):
            addresses.append(call.borrow(held, end))
            transfers.upload(device, addresses[-1], operand.values, layout, stream)
        elif operand in call.updated and layout.size:
            addresses.append(stand_in(layout, operand))
            device.copy(addresses[-1] + first, operand.address + first, end - first, stream)
        else:
            addresses.append(operand.address)
    return addresses + [stand_in(layout, None if place else call.out) for place, layout in enumerate(results)]


def _queue(launches: Loaded, addresses: list[int], stream: int) -> None:
    for launch, packed in launches:
        launch(packed, addresses, stream)


def _take_turns(call: Call, works: Sequence[Work], spoil_l2: Work) -> list[list[float]]:
    """Each one's seconds in each round. Each round starts at another, so that a changing clock favours none."""

    def timed(rounds: int) -> list[list[float]]:
        order = [(first + step) % len(works) for first in range(rounds) for step in range(len(works))]
        seconds = call.device.time([works[at] for at in order], spoil_l2, call.stream)
        return [[it for at, it in zip(order, seconds, strict=True) if at == wanted] for wanted in range(len(works))]

    warm_up = sum(it for (it,) in timed(1))
    return timed(max(_FEWEST_ROUNDS, round(_SECONDS / max(warm_up, _SECONDS / _MOST_ROUNDS))))


def _fastest(times: Sequence[Sequence[float]]) -> int:
    """The first, unless another is clearly faster at the median, and faster in three rounds of four."""
    clear_winners = [
        place
        for place, its in enumerate(times)
        if statistics.median(its) < _CLEARLY_FASTER * statistics.median(times[0])
        and 4 * sum(one < first for one, first in zip(its, times[0], strict=True)) >= 3 * len(its)
    ]
    return min(clear_winners, key=lambda place: statistics.median(times[place]), default=0)
