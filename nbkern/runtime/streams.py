"""Streams, as the driver's integer handles."""

from typing import Any

from nbkern.plan.arithmetic import is_integer

DEFAULT_STREAM = 0  # the legacy one, which all threads share
LEGACY_STREAM = 1  # the default stream's other handle, and the only one that DLPack and the CUDA Array Interface allow
PER_THREAD_STREAM = 2  # each thread's own default stream


def stream_handle(stream: Any) -> int:
    """The handle of a user's `stream=`. The default stream always comes out as DEFAULT_STREAM."""
    handle = stream if type(stream) is int else _unwrap(stream)
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream is {handle}, which is not a CUDA stream's handle.")
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle


def _unwrap(stream: Any) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "native_handle", "ptr"):  # PyTorch's and CuPy's, from before the protocol
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if is_integer(stream) or type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    raise TypeError(
        f"stream is {stream!r}; it must be a framework's stream, an object with __cuda_stream__ or an integer handle."
    )
