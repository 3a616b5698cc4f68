"""An operand's scales: their checks, and their change to the grid that a kernel reads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.passes.plan import Balance
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.ops.scale_blocks import read_block, scales_shape
from nbkern.plan.arithmetic import ceil_div, divisors
from nbkern.plan.dtypes import float32
from nbkern.plan.layout import broadcasts
from nbkern.plan.program import Work
from nbkern.plan.strided import is_plain, strided
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View


@dataclass(frozen=True)
class Scales:
    """Of `a` or of `b.T`: matrices of `lines` x `terms`, in which `span` x `depth` elements share a scale."""

    name: str
    values: View | float  # (*batch, blocks down, blocks across)
    lines: int
    terms: int
    span: int
    depth: int

    @classmethod
    def of(cls, side: str, given: View | float, block: Any, matrices: View) -> Scales:
        """`side` is "a" or "b", and `matrices` are that operand with the product's batch axes."""
        name, batch, lengths = f"scale_{side}", matrices.shape[:-2], matrices.shape[-2:]
        shape = given.shape if isinstance(given, View) else ()
        if isinstance(given, View) and (given.dtype.kind != "float" or given.dtype.is_fp8):
            raise TypeError(f"{name} has dtype {given.dtype}; it must be a float of 16 bits or more.")
        if block is None:
            sizes = _sizes_without_block(side, shape, matrices.shape)
        else:
            sizes = _sizes_of_block(side, block, shape, matrices.shape)
        if isinstance(given, View):
            given = given.broadcast_to((*batch, *(1, 1, *shape)[-2:])) if len(shape) > 1 else _single(given, batch)
            given = given if side == "a" else given.mT
        order = 1 if side == "a" else -1
        return cls(name, given, *lengths[::order], *sizes[::order])

    @property
    def changes_along_k(self) -> bool:
        return self.depth < self.terms

    def on_grid(self, program: ProgramBuilder, span: int, depth: int) -> View:
        """As float32, with a scale for each `span` x `depth` elements, which must lie within one block."""
        assert isinstance(self.values, View)
        values, wanted = self.values, (ceil_div(self.lines, span), ceil_div(self.terms, depth))
        *batch, down, across = values.shape
        times = self.span // span if down > 1 else 1, self.depth // depth if across > 1 else 1
        if times != (1, 1) or values.dtype != float32 or not is_plain(values):
            values = _repeated(program, values.without_broadcast_batch(), times, f"spread {self.name} as {float32}")
        kept = (min(length, most) for length, most in zip(values.shape[-2:], wanted, strict=True))
        return values.restrided((*values.shape[:-2], *kept), values.strides).broadcast_to((*batch, *wanted))

    def balanced(self, program: ProgramBuilder) -> tuple[Scales, Scales]:
        """Two factors: scales under which no sum overflows, and powers of two that stay the same along K."""
        grid = self.on_grid(program, self.span, self.depth)
        given = grid.without_broadcast_batch()
        rests, powers = (program.contiguous((*given.shape[:-1], width), float32) for width in (given.shape[-1], 1))
        with program.over_batches([given, rests, powers], len(given.shape) - 2, BATCH_AXES) as views:
            lines = views[0].shape[:-1]
            arguments = dict(zip(("scales", "rests", "powers"), map(strided, views), strict=True))
            sizes = {"shape": divisors(lines, BATCH_AXES), "lines": math.prod(lines)}
            blocks, work = ceil_div(math.prod(lines), Balance.WARPS), Work(bytes_moved=2 * rests.layout.span[1])
            program.launch("gemm.passes.balance", Balance(), blocks, arguments | sizes, f"balance {self.name}", work)
        rests, powers = (view.broadcast_to((*grid.shape[:-1], view.shape[-1])) for view in (rests, powers))
        return replace(self, values=rests), replace(self, values=powers, depth=self.terms)


def _single(scale: View, batch: tuple[int, ...]) -> View:
    return scale.restrided((), ()).broadcast_to((*batch, 1, 1))


def _sizes_without_block(side: str, shape: tuple[int, ...], operand: tuple[int, ...]) -> tuple[int, int]:
    *batch, rows, columns = operand
    by_line = (rows, 1) if side == "a" else (1, columns)
    if shape not in ((), (1,)) and not (len(shape) > 1 and broadcasts(shape, (*batch, *by_line))):
        raise ValueError(
            f"scale_{side} has shape {shape}; with no block_{side} it must be a scalar or {by_line}, "
            f"perhaps after batch axes. For a scale for each block, pass block_{side}=(rows, columns)."
        )
    down, across = (1, 1, *shape)[-2:]
    return 1 if down > 1 else rows, 1 if across > 1 else columns


def _sizes_of_block(side: str, block: Any, shape: tuple[int, ...], operand: tuple[int, ...]) -> tuple[int, int]:
    block = read_block(block, f"block_{side}")
    wanted = scales_shape(operand[-2:], block)
    if shape[-2:] != wanted or not broadcasts(shape[:-2], operand[:-2]):
        raise ValueError(
            f"scale_{side} has shape {shape}; blocks of {block} in {side}'s {operand[-2]} x {operand[-1]} need "
            f"{wanted}, perhaps after batch axes that broadcast to {operand[:-2]}."
        )
    rows, columns = (size or length for size, length in zip(block, operand[-2:], strict=True))
    return rows, columns


def _repeated(program: ProgramBuilder, values: View, times: tuple[int, int], purpose: str) -> View:
    *batch, down, across = values.shape
    source = values.with_axis(-2).with_axis(-1).broadcast_to((*batch, down, times[0], across, times[1]))
    made = program.contiguous(source.shape, float32)
    copy(program, source, made, purpose)
    return made.restrided((*batch, down * times[0], across * times[1]), (*made.strides[:-4], *made.strides[-3::2]))
