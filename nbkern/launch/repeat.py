"""What is kept of a call so that it can be made again on other arrays, of the same sizes or of others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from nbkern.launch.call import Call
from nbkern.launch.loaded import Loaded, with_launchers
from nbkern.launch.plans import Numbers, Plan, Plans, numbers_of
from nbkern.runtime.device import Device
from nbkern.runtime.operands.base import Allocator
from nbkern.runtime.streams import stream_handle

_NO_SCRATCH = contextlib.nullcontext(0)
# A trace's plans take turns at its launchers, and each turn encodes tensor maps. One that stays in use gets its own.
_SHARED_USES = 64


class _Setup(NamedTuple):
    """What is the same at every size."""

    device: Device
    current_stream: Callable[[], int]
    allocate: Allocator
    mark_written: Callable[[Any], None]
    written: tuple[int, ...]  # among the arrays
    meeting: list[tuple[int, int, int]]  # the plan's neighbours whose spans met, and their distance
    scratch: Callable[[Device, int, int], AbstractContextManager[int]]
    plans: Plans


class Repeat:
    """It holds no array and no memory."""

    __slots__ = ("_plan", "_setup", "_shared_uses", "scalars", "settings", "sizes")

    def __init__(self, setup: _Setup, plan: Plan, settings: tuple[Any, ...], sizes: Numbers, scalars: Numbers) -> None:
        self._setup, self._plan, self._shared_uses = setup, plan, plan.is_bound and _SHARED_USES
        self.settings, self.sizes, self.scalars = settings, sizes, scalars

    @classmethod
    def of(cls, call: Call, plan: Plan) -> Repeat | None:
        """None for a call that needs more than launches: transfers, ordering between streams, or debug's checks."""
        home, operands = call.home, [*call.inputs, call.out] if call.out else call.inputs
        if home is None or call.options.debug or call.stream != (current_stream := home.stream_source())():
            return None
        addresses = [it.address for it in operands if isinstance(it, type(home))]
        if len(addresses) < len(operands):
            return None
        written = tuple(at for at, operand in enumerate(operands) if operand in call.written)
        lent = current_stream, home.allocator(call.device, call.stream), home.mark_written
        setup = _Setup(call.device, *lent, written, _meeting(plan, addresses), home.scratch, Plans.of(call))
        numbers, scalars = numbers_of(call.request), tuple(value for _, value in call.request.scalars)
        return cls(setup, plan, call.settings, numbers[: len(numbers) - len(scalars)], scalars)

    @property
    def has_interleaved_outputs(self) -> bool:
        """Whether their elements meet was checked for these sizes alone."""
        return any({first, second} <= set(self._setup.written) for first, second, _ in self._setup.meeting)

    def bound_to(self, sizes: Numbers, scalars: Numbers) -> Repeat | None:
        plan = self._setup.plans.bind(sizes + scalars)
        return plan and Repeat(self._setup, plan, self.settings, sizes, scalars)

    def attempt(self, arrays: Sequence[Any], out: Any, addresses: list[int], stream: Any) -> list[Any] | None:
        """The results, or None, with nothing done, where this call differs in a way that its key cannot show."""
        device, current_stream, allocate, mark_written, written, meeting, _, _ = self._setup
        current = current_stream()
        if stream is not None and stream_handle(stream) != current:
            return None
        if written and _meeting(self._plan, addresses) != meeting:
            return None
        entered = device.enter()
        try:
            if self._shared_uses:
                self._count_use()
            launches, results, scratch, _, _ = self._plan
            made, results = ([], results) if out is None else ([out], results[1:])
            for new in results:
                array, address = allocate(new)
                made.append(array)
                addresses.append(address)
            for at in written:
                mark_written(arrays[at])
            if scratch:
                self._launch_with_scratch(launches, scratch, addresses, current)
            else:
                for launch, packed in launches:
                    launch(packed, addresses, current)
        finally:
            if entered:
                device.leave()
        return made

    def _count_use(self) -> None:
        self._shared_uses = uses = max(self._shared_uses - 1, 0)
        if not uses:
            own = with_launchers((packed for _, packed in self._plan.launches), self._setup.device)
            self._plan = self._plan._replace(launches=own)

    def _launch_with_scratch(self, launches: Loaded, sizes: Sequence[int], addresses: list[int], stream: int) -> None:
        """Recursion nests the blocks in a fraction of the time that an ExitStack takes."""
        with self._setup.scratch(self._setup.device, sizes[0], stream) if sizes[0] else _NO_SCRATCH as address:
            addresses.append(address)
            if len(sizes) > 1:
                self._launch_with_scratch(launches, sizes[1:], addresses, stream)
            else:
                for launch, packed in launches:
                    launch(packed, addresses, stream)


def _meeting(plan: Plan, addresses: list[int]) -> list[tuple[int, int, int]]:
    found = []
    for first, second, start, stop in plan.neighbours:  # a comprehension is slower
        if start <= addresses[second] - addresses[first] < stop:
            found.append((first, second, addresses[second] - addresses[first]))
    return found
