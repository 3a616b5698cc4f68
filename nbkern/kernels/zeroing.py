"""Fills contiguous memory with zeros, for the kernels that do so only where the device finds it needed."""

from nbkern.tile import convert, device_function, int64, uint8, uint32
from nbkern.tile.experimental import CHUNK, elements


@device_function
def zero(start: int, size: int, thread: int, threads: int) -> None:
    """`start` is aligned to a chunk."""
    chunks = size // CHUNK
    for chunk in range(convert(thread, int64), chunks, threads):
        elements.store(start + chunk * CHUNK, uint32, (0, 0, 0, 0))
    elements.store(start + chunks * CHUNK + thread, uint8, (0,), thread < size % CHUNK)
