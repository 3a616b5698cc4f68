"""The `a` or the `b` of a product: a dense matrix here, and in the files beside this the kinds that differ from one.

An operand holds its arrays, its prologue and the scales that change along K, so these go wherever it is transposed,
merged or repacked. On the kernel's `a`, a prologue runs in registers. The tensor cores read `b` from shared memory, so
there the warps rewrite each stage in place, which suits only a narrow tile. So transformed weights are swapped into
`a`, and both operands can be transformed at once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from nbkern.kernels.gemm.plan import K_MAJOR, Gemm, Load, Side
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm import epilogues
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.repack import closer_major, repacked
from nbkern.plan.dtypes import BYTES, DType, float32, stored_dtype, sum_dtype, tfloat32
from nbkern.plan.strided import has_vectors, indexed_argument, is_plain, strided
from nbkern.plan.tiles import Major, aligned_major
from nbkern.plan.view import View

if TYPE_CHECKING:
    from nbkern.ops.gemm.dispatch import Method
    from nbkern.ops.gemm.problem import Problem

Change = Callable[[View], View]


class Fitted(NamedTuple):
    """How a path's kernels would take an operand. It holds no size, so that many shapes share what follows from it."""

    kind: type[Operand]
    load: Load
    repacks: bool


@dataclass(frozen=True)
class Operand:
    matrix: View
    transform: Fused | None = None  # that each element passes through on its way to the tensor cores
    scales: View | None = None  # that change along K, with the matrix's batch axes

    is_k_major: ClassVar[bool] = False  # its loader needs K to be the contiguous axis
    can_swap: ClassVar[bool] = True  # its loader serves either side
    must_swap: ClassVar[bool] = False  # it is the user's `b`, and its loader serves only the kernel's `a`
    is_strided: ClassVar[bool] = True  # its matrix's strides reach its elements, so any kernel can read a part of it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def dtype(self) -> DType:
        return self.matrix.dtype

    @property
    def matrices(self) -> tuple[View, ...]:
        """Each makes a sum of its own, and the epilogue gets them all."""
        return (self.matrix,)

    @property
    def singles(self) -> tuple[Operand, ...]:
        """An operand for each of its matrices."""
        return (self,)

    @property
    def row_indices(self) -> View | None:
        return None

    @property
    def rereads(self) -> int:
        """About how often its matrix holds each of the elements that lie in memory."""
        return 1

    @property
    def T(self) -> Self:
        return self.map_views(lambda view: view.mT)

    def map_matrices(self, change: Change) -> Self:
        return replace(self, matrix=change(self.matrix))

    def map_views(self, change: Change) -> Self:
        """Of all that has the product's batch axes."""
        changed = self.map_matrices(change)
        if not (self.transform or self.scales):
            return changed
        transform = self.transform and self.transform.map_views(change)
        return replace(changed, transform=transform, scales=self.scales and change(self.scales))

    def suits_tensor_cores(self, dtype: DType) -> bool:
        """Whether its loader can give it to them, in a product of this type."""
        return True

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        keeps_type = dtype in BYTES and path != "portable"  # one instruction takes two 8-bit types
        taken = self.dtype if keeps_type and self.dtype in BYTES else dtype
        source = float32 if self.transform and self.dtype == float32 else taken  # a transform reads it unrounded
        # Only 16-bit operands can be transposed.
        cannot_turn = keeps_type or (path == "sm90" and dtype == tfloat32) or source != taken
        needed = K_MAJOR[side] if self.is_k_major or cannot_turn else None
        if path == "portable":
            major, repacks = needed or closer_major(self.matrix), self.dtype != dtype or not is_plain(self.matrix)
        else:
            major = _chunked_major(self.matrix, source, needed) or needed or closer_major(self.matrix)
            repacks = not all(_chunked_major(it, source, major) for it in self.matrices)
        transform = self._transform_by_line(side)
        load = Load(taken, major, transform=transform.as_prologue(source) if transform else None)
        return Fitted(type(self), self.completed(load), repacks)

    def completed(self, load: Load) -> Load:
        """With what this kind's loader does otherwise."""
        return load

    def has_vectors(self, fitted: Fitted, count: int) -> bool:
        """Along its major axis, once it is repacked."""
        lines = self.matrix if fitted.load.major == "row" else self.matrix.mT
        return lines.shape[-1] % count == 0 if fitted.repacks else has_vectors(lines, count)

    @staticmethod
    def check(kernel: Gemm) -> None:
        """Raises a ValueError that says why, if this kind's loader cannot fill the kernel's tiles."""

    @staticmethod
    def spills(kernel: HopperGemm, side: Side) -> bool:
        """Whether its loader lacks the registers in that kernel, which is then not offered."""
        return False

    def simplified(self, program: ProgramBuilder, problem: Problem, method: Method, can_fuse: bool) -> Problem | None:
        """If no kernel should take this kind as that problem's `b`: what is left to do, after launches of its own.

        `can_fuse` says whether the product gets tiles on the tensor cores, in 16 bits.
        """
        return None

    def transformed(self, program: ProgramBuilder, dtype: DType, name: str) -> Self:
        """In scratch, by a pass of its own."""
        program.reasons.append(
            "The prologue runs first, on its own: this product's kernel cannot hold it, or would be slower."
        )

        def run(matrix: View) -> View:
            assert self.transform is not None
            made = program.matrices(matrix.shape, dtype)
            if matrix.dtype.kind != "float" or not is_plain(matrix):
                matrix = repacked(program, matrix, dtype, closer_major(matrix), f"repack {name} as {dtype}")
            epilogues.apply(
                program, matrix, replace(self.transform, outputs=(made,)), sum_dtype(dtype), "run the prologue"
            )
            return made

        return replace(self.map_matrices(run), transform=None)

    def repacked(self, program: ProgramBuilder, load: Load, name: str) -> Self:
        dtype = stored_dtype(load.source_dtype)
        purpose = f"repack {name} as aligned {dtype}"
        return self.map_matrices(lambda matrix: repacked(program, matrix, dtype, load.major, purpose))

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        """The launch argument for its loader."""
        return self.matrix_argument(self.matrix, kernel, side)

    def matrix_argument(self, matrix: View, kernel: Gemm, side: Side) -> dict[str, Any]:
        by_tma = isinstance(kernel, HopperGemm) and kernel.access(side, len(self.matrices))
        return by_tma.argument(matrix) if by_tma else strided(matrix)

    def repair_argument(self, side: Side) -> dict[str, Any]:
        return indexed_argument(self.matrix, self.row_indices) if side == "a" else strided(self.matrix)

    def transform_argument(self, kernel: Gemm, side: Side) -> dict[str, Any] | None:
        transform, terms = self._transform_by_line(side), self.shape[-1 if side == "a" else -2]
        return {"function": transform.argument(), "terms": terms} if transform else None

    def _transform_by_line(self, side: Side) -> Fused | None:
        """With K along the rows of its operands."""
        return self.transform.T if self.transform and side == "b" else self.transform

    def scales_argument(self, side: Side) -> dict[str, Any] | None:
        return strided(self.scales if side == "a" else self.scales.mT) if self.scales else None


def _chunked_major(matrix: View, dtype: DType, needed: Major | None) -> Major | None:
    """The major axis with which it can be copied in 16-byte chunks as it lies."""
    return aligned_major(matrix, needed) if matrix.dtype == stored_dtype(dtype) else None
