"""CUDA graphs, made by capturing a stream."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from nbkern.runtime.driver import check, failure
from nbkern.runtime.streams import LEGACY_STREAM

_launch_graph = cu.cuGraphLaunch
_turn = threading.Condition()
_under_way: set[StreamCapture] = set()


@contextlib.contextmanager
def between_captures(waits: bool) -> Iterator[bool]:
    """Keeps nbkern's own captures out of the block, since a call about a whole context would spoil them.

    Without `waits` it never blocks, as the garbage collector must not, and gives False if now is not the time.
    """
    if not _turn.acquire(blocking=waits):
        yield False
        return
    try:
        yield _turn.wait_for(lambda: not _under_way) if waits else not _under_way
    finally:
        _turn.release()


class StreamCapture:
    """A block in which the stream's work is noted and not run. It forbids no other call, in any thread."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self.graph: Any = None

    def __enter__(self) -> StreamCapture:
        with _turn:
            check(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            _under_way.add(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with _turn:
            try:
                status, self.graph = cu.cuStreamEndCapture(self._stream)
            finally:
                _under_way.remove(self)
                _turn.notify_all()
        if status and not kind:
            raise failure(status)

    def count_nodes(self) -> int:
        status, _, count = cu.cuGraphGetNodes(self.graph, 0)
        return int(check((status, count)))

    def __del__(self, destroy: Any = cu.cuGraphDestroy) -> None:
        if self.graph is not None:
            destroy(self.graph)


class GpuGraph:
    def __init__(self, queue: Callable[[int], None], stream: int) -> None:
        with StreamCapture(stream) as captured:
            queue(stream)
        self._handle = check(cu.cuGraphInstantiate(captured.graph, 0))

    def launch(self, stream: int) -> None:
        (status,) = _launch_graph(self._handle, stream or LEGACY_STREAM)
        if status:
            raise failure(status)

    def __del__(self, destroy: Any = cu.cuGraphExecDestroy) -> None:
        if hasattr(self, "_handle"):
            destroy(self._handle)  # the driver lets a replay that is under way finish
