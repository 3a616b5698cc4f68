"""One warp's ring of stages, through which it streams its band of a weight by cp.async. It waits for no other warp."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.decoding import Scaling
from nbkern.kernels.gemm.gemv.plan import LINE, STEP_BYTES, STEP_CHUNKS, Gemv
from nbkern.tile import convert, int32, lane_index, maximum, minimum, select, sync_warp, uint8, uint16, uint32
from nbkern.tile.experimental import (
    CHUNK,
    QUAD,
    WARP,
    Parameter,
    Scalar,
    SharedSlab,
    StridedAccess,
    StridedArray,
    bind,
    elements,
)

_cp_async, _integer, _memory = bind("cp_async"), bind("integer"), bind("memory")

Words = tuple[Scalar, ...]


@dataclass(frozen=True)
class Weights:
    """A kernel parameter. Its matrices are of bytes, and a dense weight's elements stand for codes."""

    plan: Gemv
    codes: tuple[StridedArray, ...]  # of each weight
    scales: tuple[StridedArray, ...]
    rows: Scalar = Parameter(int32)
    steps: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, plan: Gemv) -> Weights:
        each = (StridedArray.describe(StridedAccess(uint8)),) * plan.weights
        return cls(plan, each, each if plan.packing else ())


@dataclass(frozen=True)
class WarpRing:
    """Rows and terms beyond the edge are zeros."""

    weights: Weights
    memory: SharedSlab
    first_row: Scalar
    rows: Scalar
    slot: Scalar  # that is read next, and then filled again

    def prefetch(self, step: Scalar) -> None:
        """Into L2, where the writes of a kernel that still runs land too."""
        for _, source, is_inside in self._chunks(step):
            _memory.prefetch(source, is_inside, level="L2")

    def load(self, step: Scalar) -> WarpRing:
        """Starts to copy that step, if there is one, and moves on a stage."""
        plan, start, exists = self.weights.plan, self._stage.address, step < self.weights.steps
        sync_warp()
        own = _cp_async.opaque(start + _offset(lane_index() // STEP_CHUNKS, lane_index() % STEP_CHUNKS))
        for offset, source, is_inside in self._chunks(step):
            _cp_async.copy_once(own + offset, source, ~is_inside, exists)
        for which, scales in enumerate(self.weights.scales):
            self._load_scales(scales, which, step, exists)
        _cp_async.commit()
        return replace(self, slot=select(self.slot == plan.stages - 1, 0, self.slot + 1))

    def wait(self) -> Stage:
        _cp_async.wait(pending=self.weights.plan.stages - 1)
        sync_warp()
        return self._stage

    def close(self) -> SharedSlab:
        """Its memory, which is then free."""
        _cp_async.wait(pending=0)
        sync_warp()
        return self.memory

    @property
    def _stage(self) -> Stage:
        return Stage(self.weights.plan, self.memory.address + self.slot * self.weights.plan.stage_bytes)

    def _chunks(self, step: Scalar) -> list[tuple[int, Scalar, Scalar]]:
        """For each that this lane copies: its offset from the first in a stage, its address, and whether it exists."""
        plan, found = self.weights.plan, []
        down, along = lane_index() // STEP_CHUNKS, step * STEP_BYTES + lane_index() % STEP_CHUNKS * CHUNK
        for first in range(0, plan.lines * LINE, WARP // STEP_CHUNKS):
            further, which = divmod(first // LINE, plan.weights)
            row, codes = further * LINE + first % LINE, self.weights.codes[which]
            source = _below(codes, _below(codes, codes.pointer + along, self.first_row + down), row)
            found.append((first * STEP_BYTES, source, row < select(along < codes.columns, self.rows - down, 0)))
        return found

    def _load_scales(self, scales: StridedArray, which: int, step: Scalar, exists: Scalar) -> None:
        plan, start = self.weights.plan, self._stage.address + self.weights.plan.code_bytes
        count, lines = plan.scale_bytes // CHUNK, plan.lines // plan.weights
        for first in range(0, lines * count, WARP):
            line, own = (first + lane_index()) // count, (first + lane_index()) % count * CHUNK
            along = step * plan.scale_bytes + own
            source = _below(scales, scales.pointer + along, minimum(self.first_row // LINE + line, scales.rows - 1))
            valid = convert(maximum(minimum(scales.columns - along, CHUNK), 0), uint32)
            offset = (line * plan.weights + which) * plan.scale_bytes + own
            _cp_async.copy(start + offset, source, valid, exists & (line < lines))


@dataclass(frozen=True)
class Stage:
    """In each turn of a step, the four lanes of a quad take neighbouring chunks of their row in each line."""

    plan: Gemv
    address: Scalar

    def chunk(self, line: int, turn: int) -> Words:
        own = _offset(lane_index() // QUAD, turn * QUAD + lane_index() % QUAD)
        words = _memory.load_shared_vector(self.address + own + line * LINE * STEP_BYTES, count=4)
        return tuple(convert(word, uint32) for word in words)

    def scaling(self, line: int, turn: int) -> Scaling:
        plan, packing, size = self.plan, self.plan.packing, self.plan.entry_bytes
        assert packing is not None
        chunks = packing.span // plan.chunk_terms
        own = (lane_index() % QUAD // chunks * LINE + lane_index() // QUAD) * size
        start = self.address + plan.code_bytes + line * plan.scale_bytes + turn * QUAD // chunks * LINE * size
        if size == 8:
            words = _memory.load_shared_vector(start + own, count=2)
        elif size == 1:
            words = (_memory.load_shared(start + (own & -4), type=uint32) >> convert(own & 3, uint32) * 8,)
        else:
            words = (convert(_memory.load_shared(start + own, type=uint16 if size == 2 else uint32), uint32),)
        return Scaling.read(packing, elements.unpack(words, packing.scale_dtype, packing.entries).__getitem__)


def _offset(row: Scalar, chunk: Scalar) -> Scalar:
    """Odd rows swap their two turns, so that neighbouring quads read different banks."""
    return (row * STEP_CHUNKS + (chunk ^ row % 2 * QUAD)) * CHUNK


def _below(matrix: StridedArray, address: Scalar, rows: Scalar) -> Scalar:
    return _integer.step_from(address, rows, convert(matrix.row_stride, int32))
