"""What is kept of a call so that it can be made again on other arrays, of the same sizes or of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from nbkern.launch.call import Call
from nbkern.launch.loaded import with_launchers
from nbkern.launch.memo import Sightings
from nbkern.launch.plans import Numbers, Plan, Plans, numbers_of
from nbkern.runtime.device import Device
from nbkern.runtime.operands.base import Allocator
from nbkern.runtime.operands.packed import PackedOperand
from nbkern.runtime.streams import stream_handle

# A trace's plans take turns at its launchers, and each turn encodes tensor maps. One that stays in use gets its own.
_SHARED_USES = 64

_lists_seen = Sightings(1024)


class _Setup(NamedTuple):
    """What is the same at every size."""

    device: Device
    current_stream: Callable[[], int]
    allocate: Allocator
    lend: Callable[[Device, int, int], AbstractContextManager[int]]
    mark_written: Callable[[Any], None]
    written: tuple[int, ...]  # among the arrays
    meeting: list[tuple[int, int, int]]  # the plan's neighbours whose spans met, and their distance
    plans: Plans
    refuses_capture: bool


class Repeat:
    """It holds no array and no memory."""

    __slots__ = ("_latest", "_setup", "_shared_uses", "_sizes", "settings")

    def __init__(self, setup: _Setup, settings: tuple[Any, ...], sizes: Numbers, scalars: Numbers, plan: Plan) -> None:
        self._setup, self.settings, self._sizes = setup, settings, sizes
        self._latest, self._shared_uses = (scalars, plan), plan.is_bound and _SHARED_USES

    @classmethod
    def of(cls, call: Call, plan: Plan) -> Repeat | None:
        """None for a call that needs more than launches: transfers, ordering between streams, or debug's checks."""
        home, operands = call.home, [*call.inputs, call.out] if call.out else call.inputs
        if home is None or call.options.debug or call.stream != (current_stream := home.stream_source())():
            return None
        if call.options.memory_limit is not None and call.request.scalars:  # other scalars may need other scratch
            return None
        if call.operation.takes_lists and (call.written or not _lists_seen.sees_again(numbers_of(call.request))):
            return None  # its plan has no neighbours to watch, and is large
        addresses = [it.address for it in operands if isinstance(it, type(home) | PackedOperand)]
        if len(addresses) < len(operands):
            return None
        written = tuple(at for at, operand in enumerate(operands) if operand in call.written)
        lent = current_stream, home.allocator(call.device, call.stream), home.scratch, home.mark_written
        refuses_capture = bool(call.operation.capture_refusal)
        setup = _Setup(call.device, *lent, written, _meeting(plan, addresses), Plans.of(call), refuses_capture)
        numbers, count = numbers_of(call.request), sum(2 * len(it.layout.shape) for it in operands)
        return cls(setup, call.settings, numbers[:count], numbers[count:], plan)

    @property
    def has_interleaved_outputs(self) -> bool:
        """Whether their elements meet was checked for these sizes alone."""
        return any({first, second} <= set(self._setup.written) for first, second, _ in self._setup.meeting)

    def resized(self, sizes: Numbers, scalars: Numbers) -> Repeat | None:
        plan = self._setup.plans.bind(sizes + scalars)
        return plan and Repeat(self._setup, self.settings, sizes, scalars, plan)

    def attempt(
        self, arrays: Sequence[Any], addresses: list[int], scalars: Numbers, out: Any, stream: Any
    ) -> list[Any] | None:
        """The results, or None, with nothing done, where this call differs in a way that its key cannot show."""
        device, current_stream, allocate, lend, mark_written, written, meeting, plans, refuses_capture = self._setup
        latest, plan = self._latest
        if scalars != latest:
            if (bound := plans.bind(self._sizes + scalars)) is None:
                return None
            _, plan = self._latest = scalars, bound
            self._shared_uses = plan.is_bound and _SHARED_USES
        current = current_stream()
        if (stream is not None and stream_handle(stream) != current) or (
            written and _meeting(plan, addresses) != meeting
        ):
            return None
        entered = device.enter()
        try:
            if refuses_capture and device.is_capturing(current):
                return None
            if self._shared_uses:
                self._count_use(scalars, plan)
            launches, results, _, offsets, _, _ = plan
            made = [] if out is None else [out]
            for new in results if out is None else results[1:]:
                array, address = allocate(new)
                made.append(array)
                addresses.append(address)
            for at in written:
                mark_written(arrays[at])
            if len(offsets) == 1:
                for launch, packed in launches:
                    launch(packed, addresses, current)
            else:
                start = None
                try:
                    with lend(device, offsets[-1] or 1, current) as start:  # one allocation holds all the scratch
                        for offset in offsets[:-1]:
                            addresses.append(start + offset)
                        for launch, packed in launches:
                            launch(packed, addresses, current)
                except MemoryError:
                    if start is not None:
                        raise
                    return None  # the long way may do with less
        finally:
            if entered:
                device.leave()
        return made

    def _count_use(self, scalars: Numbers, plan: Plan) -> None:
        self._shared_uses = uses = max(self._shared_uses - 1, 0)
        if not uses:
            own = with_launchers((packed for _, packed in plan.launches), self._setup.device)
            self._latest = scalars, plan._replace(launches=own, is_bound=False)


def _meeting(plan: Plan, addresses: list[int]) -> list[tuple[int, int, int]]:
    found = []
    for first, second, start, stop in plan.neighbours:  # a comprehension is slower
        if start <= addresses[second] - addresses[first] < stop:
            found.append((first, second, addresses[second] - addresses[first]))
    return found
