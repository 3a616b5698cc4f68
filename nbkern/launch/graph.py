"""`nbkern.capture`. It records bound launches and runs none, so it needs no warm-up and works on the emulator."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device import Device
from nbkern.runtime.devices import check_stream, choose_device
from nbkern.runtime.opaque import opaque
from nbkern.runtime.operands import refusing_frameworks_work
from nbkern.runtime.options import current_options, current_overrides, overriding
from nbkern.runtime.recording import Recording, Step
from nbkern.runtime.streams import DEFAULT_STREAM, stream_handle

Result = TypeVar("Result")


def capture(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Graph[Result]:
    """Records the nbkern calls that `function(*args, **kwargs)` makes in this thread. See `docs/graphs.md`.

    The function is called once. Its nbkern calls are checked, compiled and recorded, and none of them runs. A `stream=`
    inside it is ignored. It may call other graphs.

    Returns:
        An `nbkern.Graph`. One that is captured inside `nbkern.precompile` is empty, and refuses to run.

    Raises:
        ValueError: For host arrays, `to_device`, reading a value on the host, a random draw whose seed and offset are
            all Python numbers, `debug=True`, calls on two devices, or PyTorch's or CuPy's own operations. Nothing has
            then changed.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; write capture(step, x), with no call.")
    recording = Recording()
    try:
        with refusing_frameworks_work(), overriding(recording=recording):
            result = function(*args, **kwargs)
    finally:
        recording.close()
    graph: Graph[Result] = object.__new__(Graph)
    graph._build(recording, result)
    return graph


class Graph(Generic[Result]):
    """The calls that `nbkern.capture` has recorded. `graph(stream=None)` replays them, and does not wait.

    A replay runs on the arrays' present contents. It returns what the function returned: the same arrays, overwritten
    each time. It may be part of another capture, nbkern's or a framework's.

    By default it runs on the current stream of the first other framework among its arrays, or else on the default
    stream. It waits for all of those streams, and they wait for it.

    The graph keeps its arrays alive, and frees its own when it is dropped. A `DeviceArray` that the function drops
    gives its memory to a later one of that size. Other frameworks' results each keep theirs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A Graph is made by nbkern.capture(function, *args).")

    def _build(self, recording: Recording, result: Result) -> None:
        self._result, self._recording = result, recording
        self._device = device = recording.device or choose_device(current_options(), {})[0]
        self._sources = list(recording.stream_sources.values())
        self._departures = -1
        self._is_rehearsed = bool(current_overrides().note_kernel)  # so its calls were noted, and not recorded
        self._lock = threading.Lock()  # the driver's graphs are not safe from threads
        with device.current():
            self._scratch = Allocation(device, recording.scratch_bytes, DEFAULT_STREAM)
            self._queue = functools.partial(_queue, recording.steps, self._scratch.address)
            self._launch = device.as_graph(self._queue) if recording.steps else self._queue

    @opaque
    def __call__(self, *, stream: Any = None) -> Result:
        """Queues the calls, on `stream` or else on the current stream of the first call's framework."""
        overrides, device = current_overrides(), self._device
        if overrides.plan_only:
            raise TypeError("explain takes one operation, and not a Graph; explain the function that was captured.")
        if overrides.note_kernel:
            return self._result
        if self._is_rehearsed:
            raise ValueError("This graph was captured inside precompile, which records no call; capture it again.")
        if overrides.recording:
            self._join(overrides.recording)
            return self._result
        streams = [source() for source in self._sources] if self._sources else [DEFAULT_STREAM]
        chosen = streams[0] if stream is None else stream_handle(stream)
        if stream is not None:
            check_stream(chosen, device, "The graph")
        entered = device.enter()
        try:
            with self._lock:
                if chosen or any(streams):
                    self._replay_among(device, chosen, {DEFAULT_STREAM, *streams})
                else:
                    self._bring_home(device)
                    self._launch(chosen)
        finally:
            if entered:
                device.leave()
        return self._result

    def __repr__(self) -> str:
        return f"<Graph of {len(self._recording.steps)} launches on {self._device}>"

    def _bring_home(self, device: Device) -> None:
        """A model has hundreds of arrays, so they are looked at only if some array has been on another stream."""
        if self._departures != (departures := device.departures):
            for allocation in self._recording.allocations:
                allocation.bring_home()
            self._departures = departures

    def _replay_among(self, device: Device, stream: int, others: set[int]) -> None:
        if device.is_capturing(stream):  # which can hold no graph's launch, nor wait for work outside it
            self._queue(stream)
            return
        self._bring_home(device)
        for other in others:
            device.order(other, stream)
        self._launch(stream)
        for other in others:
            device.order(stream, other)

    def _join(self, outer: Recording) -> None:
        outer.use(self._device)
        outer.keep(self)
        outer.allocations |= self._recording.allocations
        outer.stream_sources |= self._recording.stream_sources
        outer.steps += self._recording.steps
        outer.scratch_bytes = max(outer.scratch_bytes, self._recording.scratch_bytes)


def _queue(steps: list[Step], scratch: int, stream: int) -> None:
    for step in steps:
        step(scratch, stream)
