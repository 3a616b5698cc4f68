"""A `b` that is a packed weight. Its matrix has the shape, the batch strides and the type once unpacked."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.packed import PackedLoad
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.packed.plan import THREADS, Reorder
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.operands import Fitted, Operand
from nbkern.ops.repack import as_plain
from nbkern.plan.arithmetic import ceil_div, divisors, is_power_of_two
from nbkern.plan.dtypes import DType, uint16
from nbkern.plan.layout import Layout
from nbkern.plan.packing import Packing, Part, Storage
from nbkern.plan.program import Work
from nbkern.plan.strided import strided
from nbkern.plan.tiles import BATCH_AXES, TmaAccess
from nbkern.plan.view import View

if TYPE_CHECKING:
    from nbkern.ops.gemm.dispatch import Method
    from nbkern.ops.gemm.problem import Problem


def operand_of(b: View, name: str, dtype: DType) -> Operand:
    """Packed or not. `dtype` is the product's."""
    if not isinstance(packing := b.dtype, Packing):
        return Operand(b)
    if b.strides[-2]:
        raise ValueError(f"{name} is packed along its last axis, which the product must sum over; pass its transpose.")
    dtype = packing.kept or dtype
    layout = Layout(b.shape, (*b.strides[:-2], dtype.itemsize, b.strides[-1]), dtype)
    storage = Storage(packing, b.shape[-1], b.shape[-2], b.strides[-1])
    return (Sparse if packing.kept else Packed)(
        View(b.pointer, layout), storage=storage, is_in_order=not packing.is_reordered
    )


@dataclass(frozen=True)
class Packed(Operand):
    _: KW_ONLY
    storage: Storage
    is_in_order: bool  # its terms lie as those of `a` do

    can_swap = False
    must_swap = True
    is_strided = False

    @property
    def rereads(self) -> int:
        return self.dtype.bits // self.storage.packing.format.bits

    def suits_tensor_cores(self, dtype: DType) -> bool:
        return dtype.bits == 16

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        return Fitted(Packed, PackedLoad(dtype, "row", "packed", packing=self.storage.packing), repacks=False)

    def has_vectors(self, fitted: Fitted, count: int) -> bool:
        return False

    @staticmethod
    def check(kernel: Gemm) -> None:
        tiling = kernel.tiling
        if not isinstance(kernel, PortableGemm) and (
            tiling.depth < 64 or not is_power_of_two(tiling.rows * tiling.depth)
        ):
            raise ValueError("with a packed weight, a tile's rows and depth must be powers of two, from 64")

    @staticmethod
    def spills(kernel: HopperGemm, side: Side) -> bool:
        """TMA cannot stage an epilogue's operands transposed, so threads load them."""
        operands = kernel.epilogue.operands if kernel.epilogue else ()
        return kernel.sum_registers >= 128 and any(it and it.by_row and it.by_column for it in operands)

    def simplified(self, program: ProgramBuilder, problem: Problem, method: Method, can_fuse: bool) -> Problem | None:
        """The terms of `a` are brought to the weight's order."""
        if self.is_in_order:
            return None
        a = problem.a.transformed(program, method.dtype, "a") if problem.a.transform else problem.a
        terms = self.storage.padded_terms
        source = as_plain(program, a.matrix, method.dtype, "a").without_broadcast_batch()
        made = program.matrices((*source.shape[:-1], terms), method.dtype)
        tiles = (*source.shape[:-1], ceil_div(terms, THREADS))
        arguments = {
            "source": strided(source),
            "sources": strided(self.part(self.storage.sources).with_axis(-2)),
            "target": strided(made),
            "tiles": divisors(tiles, BATCH_AXES + 1),
        }
        work = Work(bytes_moved=2 * made.layout.size * made.dtype.itemsize)
        blocks = made.layout.size // terms * tiles[-1]
        program.launch("packed.reorder", Reorder(made.dtype), blocks, arguments, "reorder a's terms by group", work)
        matrix = self.matrix.restrided((*self.shape[:-2], terms, self.shape[-1]), self.matrix.strides)
        a = replace(a, matrix=made.broadcast_to((*a.shape[:-1], terms)))
        return replace(problem, a=a, b=replace(self, matrix=matrix, is_in_order=True))

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        codes = self.part(self.storage.codes)
        if isinstance(kernel, PortableGemm):
            return {"codes": strided(codes), "scales": strided(self.part(self.storage.scales))}
        halves = Layout((*codes.shape[:-1], 2 * codes.shape[-1]), (*codes.strides[:-1], uint16.itemsize), uint16)
        return {"matrices": self.matrix_argument(View(codes.pointer, halves), kernel, side)}

    def transform_argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        scales = self.part(self.storage.scales)
        if isinstance(kernel, HopperGemm):
            return {"scales": TmaAccess(kernel.a.further_tiles(kernel.tiling)["scales"]).argument(scales)}
        return {"scales": strided(scales)}

    def part(self, part: Part) -> View:
        """Of each matrix."""
        matrix, first = self.matrix, part.of(self.matrix.pointer)
        return first.restrided((*matrix.shape[:-2], *first.shape), (*matrix.strides[:-2], *first.strides))


@dataclass(frozen=True)
class Sparse(Packed):
    """Its matrix has the type of its values."""

    def suits_tensor_cores(self, dtype: DType) -> bool:
        return dtype == self.dtype or (dtype.is_fp8 and self.dtype.is_fp8)

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        taken = dtype if path == "portable" else self.dtype
        return Fitted(Sparse, PackedLoad(taken, "row", "sparse", packing=self.storage.packing), repacks=False)

    @staticmethod
    def check(kernel: Gemm) -> None:
        Packed.check(kernel)
        if not isinstance(kernel, PortableGemm) and kernel.dtype.bytes_of(kernel.tiling.depth) < 128:
            raise ValueError("with a sparse weight, a tile is 128 bytes deep at least")
        if kernel.parts > 1:  # it would spill
            raise ValueError("with a sparse weight and promoted sums, a tile has 128 x 128 of them at most")
