"""A packed weight as the kernel's `a`. Its scales come in the same stages as its codes.

A thread's own load of them would wait for memory at each step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from nbkern.kernels.decoding import Pairs, Scaling, pairs_of, weight_at
from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.packed import PackedLoad
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.gemm.prologue import Passage
from nbkern.plan.packing import SCALE_ROWS, Packing
from nbkern.tile import Fragment, SharedTile, convert, int32, lane_index, select, uint16, uint32
from nbkern.tile.experimental import (
    ATOM_COLUMNS,
    QUAD,
    DType,
    FragmentLayout,
    GlobalTiles,
    JoinedSource,
    MadeOperand,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    Task,
    TmaAccess,
    elements,
)

_CHUNK_ELEMENTS = 8  # of a tile of codes


@dataclass(frozen=True)
class PackedCodes(JoinedSource):
    """A kernel parameter."""

    matrices: Any  # GlobalTiles, or a StridedArray
    terms: int  # in one of their elements

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.matrices,)

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        empty.load(self.matrices, batch, row, _unsigned(column, self.terms))


@dataclass(frozen=True)
class Unpacker(Passage):
    """A kernel parameter, in the place of a `Prologue`."""

    scales: Any  # GlobalTiles, or a StridedArray
    plan: PackedLoad
    layout: FragmentLayout  # of the sums

    @property
    def arrays(self) -> tuple[Any, ...]:
        return (self.scales,)

    def load(self, empty: Any, task: Task, step: Scalar) -> None:
        packing, count = self.plan.packing, self.plan.spans_in_stage(task.depth)
        _, first = packing.scale_place(0, _unsigned(task.k(step), packing.span * count) * count)
        tile = empty.scales if isinstance(self.scales, GlobalTiles) else empty.scales.by_enough_threads()
        tile.load(self.scales, task.batch, _unsigned(task.row, SCALE_ROWS), first)

    def start(self, task: Task) -> Unpacked:
        return Unpacked(self, task, None, 0)


@dataclass(frozen=True)
class Unpacked(MadeOperand):
    """A tile of weights that an MMA makes as it needs them."""

    unpacker: Unpacker
    task: Task
    stage: Any
    step: Scalar

    def of(self, stage: Any, step: Scalar) -> Unpacked:
        return replace(self, stage=stage, step=step)

    def columns(self, terms: range) -> Any:
        return self.read(terms)(terms)

    def read(self, terms: range) -> Callable[[range], Any]:
        plan, layout = self.unpacker.plan, replace(self.unpacker.layout, bands_across=1)
        strips = [self._strip(it, terms) for it in range(0, layout.strips * layout.strip_pitch, layout.strip_pitch)]

        def made(part: range) -> Fragment:
            pairs = (pair_at(term, half) for pair_at in strips for term in part[::ATOM_COLUMNS] for half in (0, 1))
            return Fragment(replace(layout, warp_columns=len(part)), plan.dtype, tuple(pairs))

        return made

    def _strip(self, strip: int, terms: range) -> Callable[[int, int], Scalar]:
        packing, row = self.unpacker.plan.packing, self.unpacker.layout.warp_row()
        chunks, atoms = {it // packing.chunk_terms for it in terms}, terms[::ATOM_COLUMNS]
        squares = {  # each has the upper and the lower row's word, of two chunks
            pair: self.stage.a.square("row", row, 0, strip, 2 * pair * _CHUNK_ELEMENTS)
            for pair in sorted({it // 2 for it in chunks})
        }
        decoders = {
            (span, half): self._decoder(strip + half * SCALE_ROWS, span)
            for span in sorted({it // packing.span for it in atoms})
            for half in (0, 1)
        }

        def pair_at(term: int, half: int) -> Scalar:
            chunk, (_, shift) = term // packing.chunk_terms, packing.code_place(term)
            word = convert(squares[chunk // 2][chunk % 2 * 2 + half], uint32)
            return convert(decoders[term // packing.span, half](word, shift), int32)

        return pair_at

    def _decoder(self, further: int, span: int) -> Pairs:
        plan = self.unpacker.plan
        return pairs_of(plan.packing, Scaling.read(plan.packing, self.entries(further, span)), plan.dtype)

    def entries(self, further: int, span: int, own_line: Scalar = 0, own_span: Scalar = 0) -> Callable[[int], Scalar]:
        """Of a span of the step, and this thread's row so many `further` down. A lane may add a line and a span."""
        plan, packing, task = self.unpacker.plan, self.unpacker.plan.packing, self.task
        count = plan.spans_in_stage(task.depth)
        first = _unsigned(task.k(self.step), packing.span) & count - 1 if count * packing.span > task.depth else 0
        line = _unsigned(self.unpacker.layout.warp_row(), SCALE_ROWS) + own_line
        own = ((first + own_span) * SCALE_ROWS + lane_index() // QUAD) * packing.entries
        plus_line, plus = packing.scale_place(further, span)
        return lambda entry: _element(self.stage.scales, line, own, plus_line, plus + entry)


def _element(shared: SharedTile, *position: Scalar) -> Scalar:
    if shared.tile.dtype.bits != 16:
        return shared.element(*position)
    return elements.decode(shared.as_type(uint16).read(*position), shared.tile.dtype)


def _unsigned(index: Scalar, divisor: int) -> Scalar:
    """The quotient of an index that is not negative."""
    return convert(convert(index, uint32) // divisor, int32)


@dataclass(frozen=True)
class PackedArray:
    """A kernel parameter for the portable path, used as a `StridedArray` is."""

    packing: Packing
    dtype: DType  # of the sums
    codes: StridedArray
    scales: StridedArray

    def __getitem__(self, batch: tuple[Scalar, ...]) -> PackedMatrix:
        return PackedMatrix(self.packing, self.dtype, self.codes[batch], self.scales[batch], 0, 0)


@dataclass(frozen=True)
class PackedMatrix:
    _packing: Packing
    _dtype: DType
    _codes: StridedMatrix
    _scales: StridedMatrix
    _row: Scalar
    _term: Scalar

    def moved(self, row: Scalar, column: Scalar) -> PackedMatrix:
        return replace(self, _row=self._row + row, _term=self._term + column)

    def load(self, row: Scalar, column: Scalar) -> Scalar:
        row, term = self._row + row, self._term + column
        weight = weight_at(self._packing, self._codes.load, self._scales.load, row, term)
        is_inside = self._codes.contains(row, term // self._packing.chunk_terms * QUAD)
        return convert(select(is_inside, weight, 0.0), self._dtype)


class PackedLoader(DenseLoader):
    unpacker = Unpacker

    def tiles(self, plan: Gemm, side: Side) -> PackedCodes | PackedArray:
        packing = cast(PackedLoad, plan.a).packing
        if isinstance(plan, PortableGemm):
            return PackedArray(
                packing,
                plan.sum_dtype,
                *(StridedArray.describe(StridedAccess(it)) for it in (uint32, packing.scale_dtype)),
            )
        terms = uint16.bits // packing.format.bits
        if isinstance(plan, HopperGemm):
            return PackedCodes(super().tiles(plan, side), terms)
        return PackedCodes(StridedArray.describe(StridedAccess(uint16)), terms)

    def prologue(self, plan: Gemm, layout: FragmentLayout) -> Unpacker:
        load = cast(PackedLoad, plan.a)
        tile = load.further_tiles(plan.tiling)["scales"]
        if isinstance(plan, HopperGemm):
            return self.unpacker(GlobalTiles.describe(TmaAccess(tile)), load, layout)
        return self.unpacker(StridedArray.describe(StridedAccess(tile.dtype)), load, layout)
