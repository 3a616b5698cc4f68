"""Tensor maps: the 128 bytes that tell TMA about an array. The encoding is the emulator's own."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass

from nbkern.plan.dtypes import tfloat32
from nbkern.plan.im2col import CORNER_BITS, MAX_TMA_STRIDE
from nbkern.plan.image import TENSOR_MAP_BYTES
from nbkern.plan.program import PixelWalk, TensorMap

MAX_RANK = 5
MAX_BOX = 256
MAX_PIXELS = 1024
_MAGIC = b"tiledmap"
_FORMAT = struct.Struct("<8sQBBB??5Q5Q5H6h3B")


@dataclass(frozen=True)
class TiledTensor:
    """A decoded tensor map, innermost axis first."""

    address: int
    itemsize: int
    swizzle: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for every axis
    box: tuple[int, ...]
    rounds_to_tf32: bool = False  # as it loads
    walk: PixelWalk | None = None


def encode_tensor_map(tensor_map: TensorMap, address: int) -> bytes:
    """`address` is that of element (0, ..., 0). Raises ValueError where the driver would refuse."""
    problem = _problem(tensor_map, address)
    if problem:
        raise ValueError(f"invalid tensor map: {problem}")
    rank, itemsize = len(tensor_map.sizes), tensor_map.dtype.itemsize
    axes = (
        n for it in (tensor_map.sizes, (itemsize, *tensor_map.strides), tensor_map.box) for n in _padded(it, MAX_RANK)
    )
    walk = (n for it in tensor_map.walk or ((), (), ()) for n in _padded(it, MAX_RANK - 2))
    head = (_MAGIC, address, rank, itemsize, tensor_map.swizzle, tensor_map.dtype == tfloat32, bool(tensor_map.walk))
    return _FORMAT.pack(*head, *axes, *walk).ljust(TENSOR_MAP_BYTES, b"\0")


@functools.lru_cache(maxsize=256)
def decode_tensor_map(encoded: bytes) -> TiledTensor | None:
    magic, address, rank, itemsize, swizzle, rounds, walks, *axes = _FORMAT.unpack_from(encoded)
    if magic != _MAGIC:
        return None
    sizes, strides, box = (tuple(axes[first : first + rank]) for first in range(0, 3 * MAX_RANK, MAX_RANK))
    walk = PixelWalk(*(tuple(axes[at : at + rank - 2]) for at in range(3 * MAX_RANK, len(axes), MAX_RANK - 2)))
    return TiledTensor(
        address, itemsize, swizzle, sizes, strides, box[:2] if walks else box, rounds, walk if walks else None
    )


def _padded(numbers: tuple[int, ...], length: int) -> tuple[int, ...]:
    return (*numbers, *[0] * (length - len(numbers)))


def _problem(tensor_map: TensorMap, address: int) -> str | None:
    sizes, strides, box, swizzle = tensor_map.sizes, tensor_map.strides, tensor_map.box, tensor_map.swizzle
    if not 1 <= len(sizes) <= MAX_RANK:
        return f"it has {len(sizes)} axes, and TMA takes 1 to {MAX_RANK}"
    if tensor_map.walk and (problem := _walk_problem(tensor_map.walk, sizes, box)):
        return problem
    if (len(box) != len(sizes) and not tensor_map.walk) or len(strides) != len(sizes) - 1:
        return f"{len(sizes)} axes need {len(sizes)} box sizes and {len(sizes) - 1} strides, not {box} and {strides}"
    if tensor_map.dtype.itemsize > 8:
        return f"TMA has no element type as wide as {tensor_map.dtype}"
    if address <= 0 or address % 16:
        return f"its address {address:#x} is not a positive multiple of 16"
    if not all(1 <= size <= 2**32 for size in sizes):
        return f"its sizes {sizes} are not all from 1 to 2**32"
    if not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides):
        return f"its strides {strides} are not all multiples of 16 bytes from 0 to under 2**40"
    if not all(1 <= size <= MAX_BOX for size in box[: 1 if tensor_map.walk else None]):
        return f"its box sizes {box} are not all from 1 to {MAX_BOX}"
    row = box[0] * tensor_map.dtype.itemsize
    if row % 16:
        return f"a row of its box has {row} bytes, which is not a multiple of 16"
    if swizzle not in (0, 32, 64, 128):
        return f"its swizzle is {swizzle}, not 0, 32, 64 or 128"
    if swizzle and row > swizzle:
        return f"a row of its box has {row} bytes, more than its {swizzle}-byte swizzle"
    return None


def _walk_problem(walk: PixelWalk, sizes: tuple[int, ...], box: tuple[int, ...]) -> str | None:
    if len(sizes) - 2 not in CORNER_BITS or {len(it) for it in walk} != {len(sizes) - 2} or len(box) != 2:
        return f"im2col mode takes 3 to {MAX_RANK} axes, a walk along all but two, and a box of channels and pixels"
    half = 1 << CORNER_BITS[len(sizes) - 2] - 1
    if not all(-half <= corner < half for corner in walk.lower + walk.upper):
        return f"its corners {walk.lower} and {walk.upper} are not all from {-half} to {half - 1}"
    if not all(size + upper > lower for lower, upper, size in zip(walk.lower, walk.upper, sizes[1:], strict=False)):
        return "its bounding box is empty"
    if not all(1 <= step <= MAX_TMA_STRIDE for step in walk.steps):
        return f"its steps {walk.steps} are not all from 1 to {MAX_TMA_STRIDE}"
    return None if 1 <= box[1] <= MAX_PIXELS else f"its box has {box[1]} pixels, and {MAX_PIXELS} is the most"
