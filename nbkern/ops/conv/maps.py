"""What a convolution reads and writes. Every view is (images, *axes, channels), and may be broadcast."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.gemm.conv.plan import RANK
from nbkern.ops.arrays import clear
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.copies import rearrange
from nbkern.ops.gemm import epilogues
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands import Change
from nbkern.plan.dtypes import DType, sum_dtype
from nbkern.plan.im2col import lies_in_chunks
from nbkern.plan.strided import is_plain
from nbkern.plan.view import View


@dataclass(frozen=True)
class Source:
    x: View
    prologue: Fused | None = None

    def map_views(self, change: Change) -> Source:
        return Source(change(self.x), self.prologue and self.prologue.map_views(change))

    @property
    def views(self) -> list[View]:
        return [self.x, *(self.prologue.views if self.prologue else ())]

    @property
    def is_by_channel(self) -> bool:
        """Its prologue's operands, if it has any, are the same for all pixels."""
        return not any(any(view.strides[:-1]) for view in self.views[1:])

    def transformed(self, program: ProgramBuilder, dtype: DType) -> Source:
        """Without a prologue. If it had one, its result lies channels-last in scratch."""
        if self.prologue is None:
            return self
        program.reasons.append("The prologue runs first, on its own.")
        x = self.x if self.x.dtype.kind == "float" and is_plain(self.x) else in_chunks(program, self.x, dtype)
        made = program.matrices(x.shape, dtype)
        epilogues.apply_by_rows(
            program, x, replace(self.prologue, outputs=(made,)), sum_dtype(dtype), "run the prologue"
        )
        return Source(made)

    def in_chunks(self, program: ProgramBuilder, dtype: DType) -> Source:
        """Where a copy is needed, the prologue's pass makes it."""
        if lies_in_chunks(self.x, dtype):
            return self
        return self.transformed(program, dtype) if self.prologue else Source(in_chunks(program, self.x, dtype))


@dataclass(frozen=True)
class Outputs:
    c: View  # the first stored result; with none, it is only a shape
    epilogue: Fused | None = None

    def map_views(self, change: Change) -> Outputs:
        return Outputs(change(self.c), self.epilogue and self.epilogue.map_views(change))

    @property
    def stored(self) -> tuple[View, ...]:
        return self.epilogue.stored if self.epilogue else (self.c,)

    @property
    def operands(self) -> list[View]:
        return [it for it in self.epilogue.operands if isinstance(it, View)] if self.epilogue else []

    @property
    def reduces(self) -> bool:
        return bool(self.epilogue and self.epilogue.reduced)

    def sum_no_terms(self, program: ProgramBuilder, dtype: DType) -> None:
        """It must not reduce."""
        if self.epilogue is None:
            clear(program, self.c, "write zeros, as a sum of no terms is")
        else:
            nothing = self.c.as_type(sum_dtype(dtype))
            epilogues.apply_by_rows(program, nothing, self.epilogue, nothing.dtype, "run the epilogue on zeros", False)


def as_volumes(view: View, first: int = 1) -> View:
    """With all the axes that an image can have, from that position on."""
    while len(view.shape) <= first + RANK:
        view = view.with_axis(first)
    return view


def in_chunks(program: ProgramBuilder, view: View, dtype: DType) -> View:
    if lies_in_chunks(view, dtype):
        return view
    made = program.matrices(view.shape, dtype)
    rearrange(program, view, made, f"repack images as channels-last {dtype}")
    return made
