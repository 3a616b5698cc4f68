"""How a packed weight reaches the tensor cores: as the kernel's `a`, which alone can come from registers."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbkern.kernels.gemm.plan import Load
from nbkern.plan.dtypes import DType, uint16
from nbkern.plan.packing import SCALE_ROWS, Packing
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import CHUNK, Tile

_SHORTEST_LINE = 2 * CHUNK


@dataclass(frozen=True)
class PackedLoad(Load):
    packing: Packing = field(kw_only=True)

    @property
    def source_dtype(self) -> DType:
        return DType(f"uint{self.packing.format.bits}", self.packing.format.bits, "uint")

    @property
    def making_cost(self) -> float:
        if self.packing.kept:
            return 0.25  # for the metadata
        return 2 if self.packing.format.name == "int4" and self.packing.scale_dtype == self.dtype else 3.5

    def tile(self, rows: int, columns: int) -> Tile:
        """In the elements that ldmatrix moves."""
        return Tile(rows, self.source_dtype.bytes_of(columns) // uint16.itemsize, uint16)

    def spans_in_stage(self, depth: int) -> int:
        """A line may hold those of the neighbouring steps too."""
        packing = self.packing
        return max(
            depth // packing.span, _SHORTEST_LINE // packing.scale_dtype.bytes_of(SCALE_ROWS * packing.entries), 1
        )

    def further_tiles(self, tiling: Tiling) -> dict[str, Tile]:
        lines, length = self.packing.scale_place(tiling.rows, self.spans_in_stage(tiling.depth))
        return {"scales": Tile(lines, length, self.packing.scale_dtype)}
