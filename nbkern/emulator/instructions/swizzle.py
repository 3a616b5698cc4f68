"""The swizzle that TMA and wgmma share."""

import numpy as np

CHUNK = 16  # bytes that a swizzle keeps together


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """Within each `span` bytes, chunks are exchanged by the number of their 128-byte line. It acts on the address."""
    return addresses ^ (addresses >> 7 & span // CHUNK - 1) * CHUNK if span else addresses
