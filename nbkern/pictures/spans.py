"""From the emulator's events to what each role and each stage is doing between them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nbkern.emulator.machine.recording import Event, Recording, Stage
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.names import Names

EMPTY, FILLING, FULL, READING = "empty", "being filled", "full", "being read"


class Span(NamedTuple):
    """Of steps. Each step is an event that changes some lane."""

    start: int
    stop: int
    state: Hashable


class Waiting(NamedTuple):
    stage: Stage
    end: str | None  # what the stage must become


@dataclass(frozen=True)
class Lanes:
    roles: dict[str, list[Span]]  # whose states are a `Waiting`, or None
    stages: dict[Stage, list[Span]]
    steps: int


def lanes_of(recording: Recording) -> Lanes:
    names = recording.names
    with_mbarriers = {barrier.pipeline for barrier in names.mbarriers}
    warp_sets = _warp_sets(names, {warp for event in recording.events for warp in event.warps})
    stages = {(it.pipeline, it.stage): EMPTY for it in names.regions if it.pipeline and it.stage is not None}
    waits: dict[int, Waiting] = {}  # by warp, the earliest first
    lanes: dict[Hashable, list[Span]] = {label: [Span(0, 0, None)] for label in warp_sets}
    lanes |= {stage: [Span(0, 0, EMPTY)] for stage in stages}
    step = 0
    for event in _with_releases(recording.events, with_mbarriers):
        if event.stage in stages:
            stages[event.stage] = _after(event, stages[event.stage], event.stage[0] in with_mbarriers)
        if event.kind == "wait":
            waits |= dict.fromkeys(event.warps, Waiting(event.stage, event.end))
        elif event.kind == "open":
            waits = {warp: wait for warp, wait in waits.items() if wait != (event.stage, event.end)}
        now: dict[Hashable, Hashable] = {event.stage: stages[event.stage]} if event.stage in stages else {}
        now |= {
            label: next((it for warp, it in waits.items() if warp in warps), None) for label, warps in warp_sets.items()
        }
        if changes := {lane: state for lane, state in now.items() if state != lanes[lane][-1].state}:
            step += 1
            for lane, state in changes.items():
                lanes[lane][-1:] = lanes[lane][-1]._replace(stop=step), Span(step, step, state)
    for spans in lanes.values():
        spans[-1] = spans[-1]._replace(stop=step + 1)
    return Lanes({label: lanes[label] for label in warp_sets}, {stage: lanes[stage] for stage in stages}, step + 1)


def _after(event: Event, state: str, has_mbarriers: bool) -> str:
    if event.kind == "open":
        return FULL if event.end == "full" else EMPTY
    if event.kind == "write" and (state == EMPTY or not has_mbarriers):
        return FILLING
    is_taken = (event.kind, event.end) == (("pass", "full") if has_mbarriers else ("read", None))
    return READING if is_taken and state == FULL else state


def _with_releases(events: list[Event], with_mbarriers: set[str]) -> Iterator[Event]:
    """Nothing releases a cp.async stage. It is empty from the last read before it is written again."""
    last_reads = set()
    following: dict[Stage, str] = {}
    for index, event in reversed(list(enumerate(events))):
        if event.stage[0] not in with_mbarriers and event.kind in ("read", "write"):
            if event.kind == "read" and following.get(event.stage) != "read":
                last_reads.add(index)
            following[event.stage] = event.kind
    for index, event in enumerate(events):
        yield event
        if index in last_reads:
            yield Event("open", event.stage, "empty")


def _warp_sets(names: Names, seen: set[int]) -> dict[str, range]:
    """The warps of each role that meets a pipeline. Warpgroups that wait on mbarriers go their own ways."""
    warp_sets = {}
    for role in names.roles:
        warps = range(role.first_thread // WARP, (role.first_thread + role.threads) // WARP)
        size = WARPGROUP if names.mbarriers else len(warps)
        groups = [warps[first : first + size] for first in range(0, len(warps), size)]
        for group in (group for group in groups if seen & {*group}):
            warp_sets[role.name if len(groups) == 1 else f"{role.name}, warps {group[0]}-{group[-1]}"] = group
    return warp_sets
