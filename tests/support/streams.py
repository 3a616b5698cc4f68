"""Streams and graphs straight from the driver, for tests on a GPU."""

import contextlib

from cuda.bindings import driver as cu

from nbkern.runtime.devices import open_gpu
from nbkern.runtime.driver import check
from nbkern.runtime.streams import stream_handle

_BALLAST_BYTES = 2**29


@contextlib.contextmanager
def new_stream(blocking=False):
    """Gives a handle. A non-blocking stream has no implicit order with the default one to hide a missing wait."""
    with open_gpu().current():
        handle = check(cu.cuStreamCreate(0 if blocking else cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            yield int(handle)
        finally:
            check(cu.cuStreamDestroy(handle))


def keep_busy(stream):
    """Queues tens of milliseconds of work, so that whatever fails to wait for the stream runs too early."""
    gpu, handle = open_gpu(), stream_handle(stream)
    with gpu.current(), gpu.scratch(_BALLAST_BYTES, handle) as ballast:
        for value in range(250):
            check(cu.cuMemsetD8Async(ballast, value, _BALLAST_BYTES, handle))


def is_busy(stream):
    with open_gpu().current():
        return cu.cuStreamQuery(stream_handle(stream))[0] == cu.CUresult.CUDA_ERROR_NOT_READY


@contextlib.contextmanager
def capture(stream):
    """Captures the block in the strictest mode. Gives a function that, afterwards, replays it and waits."""
    graphs = []

    def replay():
        check(cu.cuGraphLaunch(graphs[0], stream))
        check(cu.cuStreamSynchronize(stream))

    check(cu.cuCtxSynchronize())
    check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        yield replay
    finally:
        graphs.append(check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream)), 0)))
