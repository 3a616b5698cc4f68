"""What one bulk copy moves of global memory: a box of a tensor, or in im2col mode a run of pixels."""

from __future__ import annotations

import math

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.floats import FORMATS
from nbkern.emulator.instructions.swizzle import CHUNK, swizzled
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.spaces import allocation_of, misaligned, shared_offset
from nbkern.emulator.tensor_map import TiledTensor
from nbkern.plan.im2col import CORNER_BITS

BOX_ALIGNMENT = 128  # in shared memory


class Box:
    """A box of a tensor, as bytes, outermost axis first."""

    def __init__(
        self, crew: Crew, lane: int, tensor: TiledTensor, corner: list[int], writes: bool, alignment: int
    ) -> None:
        self.swizzle, self.alignment, self._rounds_to_tf32 = tensor.swizzle, alignment, tensor.rounds_to_tf32
        scales = (tensor.itemsize,) + (1,) * (len(corner) - 1)
        starts, lengths, sizes = (
            [n * scale for n, scale in zip(axes, scales, strict=True)][::-1]
            for axes in (corner, tensor.box, tensor.sizes)
        )
        if writes:  # as seen on an H200: a store clips its rows only at a whole chunk
            sizes[-1] += -sizes[-1] % CHUNK
        strides = (*tensor.strides[:0:-1], 1)
        self.shape, self.nbytes = lengths, math.prod(lengths)
        lows = [max(start, 0) for start in starts]
        inside = [
            max(min(start + length, size) - low, 0)
            for start, length, size, low in zip(starts, lengths, sizes, lows, strict=True)
        ]
        self._inside = tuple(
            slice(low - start, low - start + n) for low, start, n in zip(lows, starts, inside, strict=True)
        )
        self._memory: np.ndarray = np.empty(inside, np.uint8)
        if all(inside):
            first = tensor.address + sum(low * stride for low, stride in zip(lows, strides, strict=True))
            span = 1 + sum((n - 1) * stride for n, stride in zip(inside, strides, strict=True))
            allocation = allocation_of(crew, first, span, writes, lane)
            self._memory = np.ndarray(inside, np.uint8, allocation.view(first - allocation.base, span), 0, strides)
        crew.grid.bytes_moved += self.nbytes

    def read(self) -> np.ndarray:
        content = np.zeros(self.shape, np.uint8)
        self._fill(content)
        if self._rounds_to_tf32:
            words, values = content.view(np.uint32), content.view(np.float32)
            np.copyto(words, FORMATS["tf32"].encode(values.astype(np.float64)), where=np.isfinite(values))
        return content.reshape(-1, CHUNK)

    def _fill(self, content: np.ndarray) -> None:
        if self._memory.size:
            content[self._inside] = self._memory

    def write(self, chunks: np.ndarray) -> None:
        if self._memory.size:
            self._memory[...] = chunks.reshape(self.shape)[self._inside]

    def offsets_at(self, crew: Crew, address: int, in_cluster: bool, lane: int) -> np.ndarray:
        """Where its chunks lie in the cluster's shared memory."""
        if address % self.alignment:
            raise misaligned("this copy's shared memory", address, self.alignment, lane)
        start = shared_offset(crew, address, self.nbytes, in_cluster, lane)
        return swizzled(np.arange(start, start + self.nbytes, CHUNK), self.swizzle)


class PixelBox(Box):
    """Some channels of each pixel in a run."""

    def __init__(self, crew: Crew, lane: int, tensor: TiledTensor, corner: list[int], offsets: list[int]) -> None:
        self.swizzle, self.alignment, self._rounds_to_tf32 = tensor.swizzle, BOX_ALIGNMENT, tensor.rounds_to_tf32
        self.shape = [tensor.box[1], tensor.box[0] * tensor.itemsize]
        self.nbytes = math.prod(self.shape)
        if max(offsets) >> CORNER_BITS[len(offsets)]:
            raise Fault(
                "operand", f"The im2col offsets {offsets} need over {CORNER_BITS[len(offsets)]} bits.", lane=lane
            )
        places = _walked(tensor, corner, lane) + np.array([*offsets, 0])
        rows = np.flatnonzero(((places >= 0) & (places < tensor.sizes[1:])).all(axis=1))
        low, end = (tensor.itemsize * at for at in (max(corner[0], 0), min(corner[0] + tensor.box[0], tensor.sizes[0])))
        self._lines: np.ndarray | None = None
        if len(rows) and low < end:
            starts = places[rows] @ np.array(tensor.strides[1:]) + (tensor.address + low)
            first, count, start = int(starts.min()), int(np.ptp(starts)) + 1, low - corner[0] * tensor.itemsize
            span = count - 1 + end - low
            allocation = allocation_of(crew, first, span, False, lane)
            self._lines = np.ndarray(
                (count, end - low), np.uint8, allocation.view(first - allocation.base, span), 0, (1, 1)
            )
            self._rows, self._starts, self._columns = rows, starts - first, slice(start, start + end - low)
        crew.grid.bytes_moved += self.nbytes

    def _fill(self, content: np.ndarray) -> None:
        if self._lines is not None:
            content[self._rows, self._columns] = self._lines[self._starts]


def _walked(tensor: TiledTensor, corner: list[int], lane: int) -> np.ndarray:
    """The coordinates of each pixel. At the end of the bounding box an axis starts again, and the next takes a step."""
    assert tensor.walk is not None
    taken, places = np.arange(tensor.box[1]), []
    for start, size, lower, upper, step in zip(corner[1:], tensor.sizes[1:], *tensor.walk, strict=False):
        if not lower <= start < size + upper:
            raise Fault(
                "bounds", f"Out of bounds: the im2col copy at {corner} starts outside its bounding box.", lane=lane
            )
        further = taken - len(range(start, size + upper, step))
        laps, again = np.divmod(further, len(range(lower, size + upper, step)))
        places.append(np.where(further < 0, start + taken * step, lower + again * step))
        taken = np.where(further < 0, 0, laps + 1)
    return np.stack([*places, corner[-1] + taken], axis=1)
