"""A 2:4 sparse weight as the kernel's `a`. It is loaded as a packed one is, and the tensor cores read its values."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.operands.packed import PackedLoader, Unpacked, Unpacker
from nbkern.plan.packing import FIRST_TWO, SCALE_ROWS
from nbkern.tile import convert, int32, lane_index, uint32
from nbkern.tile.experimental import MadeOperand, Scalar, SparseTerms, SparseWarpMma, SparseWgmma, Task, sparse_depth


@dataclass(frozen=True)
class MetadataLoader(Unpacker):
    def start(self, task: Task) -> WithMetadata:
        return WithMetadata(self, task, None, 0)


@dataclass(frozen=True)
class WithMetadata(Unpacked):
    read = MadeOperand.read

    def columns(self, terms: range) -> SparseTerms:
        layout, dtype, words = self.unpacker.layout, self.unpacker.plan.dtype, self.stage.a
        strips = range(0, layout.strips * layout.strip_pitch, layout.strip_pitch)
        metadata = tuple(tuple(self._metadata(strip, it) for it in terms[:: sparse_depth(dtype)]) for strip in strips)
        return SparseTerms(words.as_type(dtype), metadata)

    def _metadata(self, strip: int, term: int) -> Scalar:
        span, lane = term // self.unpacker.plan.packing.span, lane_index()
        if self.unpacker.plan.dtype.bits == 8:
            return convert(self.entries(strip, span, lane % 2, lane // 2 % 2)(0) ^ FIRST_TWO, int32)
        upper, lower = (convert(self.entries(strip + it, span, 0, lane % 2)(0), uint32) for it in (0, SCALE_ROWS))
        return convert((upper | lower << 16) ^ FIRST_TWO, int32)


class SparseLoader(PackedLoader):
    unpacker = MetadataLoader
    wgmma = SparseWgmma
    warp_mma = SparseWarpMma
