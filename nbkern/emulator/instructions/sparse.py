"""The metadata of a 2:4 sparse product, which says the term that each of `a`'s values stands at."""

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions.decoding import Instruction
from nbkern.emulator.instructions.fragments import Factor


def selector(it: Instruction, index: int, form: Factor) -> int:
    """In 16 bits, which two lanes of a quad give the metadata."""
    if form.storage.itemsize > 2 or it.constant(index) not in range(form.storage.itemsize):
        raise ValueError("it models 8 and 16 bits, whose sparsity selector is 0, or in 16 bits 1")
    return it.constant(index)


def terms_of(metadata: np.ndarray, form: Factor, selected: int) -> np.ndarray:
    """By warp, row and value, from each thread's word."""
    # By warp, group, half of the terms, and half of the rows.
    parts: np.ndarray = np.ascontiguousarray(metadata, np.uint32).reshape(-1, 8, 2, 2)
    if form.storage.itemsize == 2:
        parts = np.ascontiguousarray(parts[:, :, selected, :, None]).view(np.uint16)
    places = parts.transpose(0, 3, 1, 2)[..., None] >> np.arange(0, 8 * parts.itemsize, 2, dtype=np.uint8) & 3
    places = places.reshape(len(parts), 16, -1).astype(np.intp)
    if (places[..., ::2] >= places[..., 1::2]).any():
        raise Fault("operand", "A sparse product's metadata must name two places of each four, the lower first.")
    return places + np.arange(places.shape[-1]) // 2 * 4


def product(a: np.ndarray, terms: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each warp. A term that `a` does not keep is not read, so it may be NaN in `b`."""
    if not np.isfinite(b).all():
        own = np.broadcast_to(b, (len(a), *b.shape[-2:]))[np.arange(len(a))[:, None, None], terms]
        return (a[..., None] * own).sum(2)
    dense = np.zeros((*a.shape[:-1], b.shape[-2]))
    np.put_along_axis(dense, terms, a, -1)
    return dense @ b
