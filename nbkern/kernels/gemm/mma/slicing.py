"""MMAs that take float32 tiles, and cut them into bfloat16 slices on their way to Hopper's tensor cores.

Each makes one step's product, for a promotion to add up: the tensor cores truncate, so they must not sum many.

Warpgroups take no turns at the tensor cores: one cuts while the other multiplies. To cut a step while the last is
multiplied is 3 to 13% slower, since the slices then need a copy: ptxas reuses a wgmma's operand registers before its
wait if the loop carries them. Terms are permuted within each eight, in both operands alike, for ldmatrix's sake.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from nbkern.kernels.gemm.passes.slices import cut
from nbkern.kernels.gemm.plan.slices import PAIRS, SCALE, SLICES
from nbkern.kernels.gemm.plan.slicing import SlicingGemm
from nbkern.tile import (
    Fragment,
    SharedTile,
    Wgmma,
    bfloat16,
    convert,
    device_function,
    float32,
    int32,
    lane_index,
    uint32,
    warp_index,
    when,
)
from nbkern.tile.experimental import (
    WARP,
    FullStage,
    Pending,
    PlannedBlock,
    Scalar,
    bind,
    elect_one,
    elements,
    sum_of_products,
)

_memory = bind("memory")

_RUN, _VEC = 8, 4  # elements of a line that a lane cuts together, and that it loads at once
_IN_FLIGHT = 2  # runs that a lane loads before it cuts them


@dataclass(frozen=True)
class _ScaledProduct:
    _pending: Pending

    def wait(self) -> Fragment:
        return self._pending.wait() * SCALE**-2


@dataclass(frozen=True)
class _SlicingWgmma(Wgmma):
    """It cuts `a` in registers. A pass has cut `b`."""

    plan: SlicingGemm = field(kw_only=True)

    def issue(self, a: Any, b: Any, onto: None = None, release: Any = None) -> Any:  # type: ignore[override]
        of_b = [b.T.column_part(place, a.tile.columns).T for place in range(SLICES)]
        return self._product(self._slices(a), of_b, release)

    def _read(self, a: SharedTile) -> tuple[Scalar, ...]:
        return a.fragment(self.layout, 0, a.tile.columns).registers

    def _slices(self, a: SharedTile) -> list[Fragment]:
        layout, values = replace(self.layout, warp_columns=a.tile.columns), self._read(a)
        return [Fragment(layout, bfloat16, tuple(convert(it, int32) for it in words)).pinned() for words in cut(values)]

    def _product(self, of_a: list[Fragment], of_b: list[SharedTile], release: FullStage) -> _ScaledProduct:
        return _ScaledProduct(sum_of_products(self, ((of_a[left], of_b[right]) for left, right in PAIRS), release))


@dataclass(frozen=True)
class _CuttingWgmma(_SlicingWgmma):
    """The tensor cores take only `a` from registers, so other warps cut `b` into a second ring, a step or two ahead."""

    @property
    def cutter(self) -> Scalar:
        """This warp's number among those, and negative for any other."""
        return warp_index() - self._block.role("producer").first_warp - self.plan.cutters.start

    def issue(self, a: Any, b: Any, onto: None = None, release: Any = None) -> Any:  # type: ignore[override]
        of_a, stage = self._slices(a), self._block.pipeline("slices").wait()
        product = self._product(of_a, self._tiles(stage), stage)
        release.release_unfenced()  # the product has taken what was loaded
        return product

    def cut_b(self) -> None:
        """One step's. The warps take bands of its columns in turn, with a run for each lane."""
        full, empty = self._block.pipeline("operands").wait(), self._block.pipeline("slices").acquire()
        warps, bands = len(self.plan.cutters), self.plan.tiling.columns // self._band_columns
        for first in range(0, bands, _IN_FLIGHT * warps):
            turns = range(first, min(first + _IN_FLIGHT * warps, bands), warps)
            own = [(at + self.cutter, at + warps <= bands) for at in turns]
            runs = [self._load_run(full.b, band if is_whole else band % bands) for band, is_whole in own]
            for (band, is_whole), values in zip(own, runs, strict=True):
                with when(is_whole or band < bands):
                    for tile, words in zip(self._tiles(empty), cut(values), strict=True):
                        address = tile.address_of(*self._place(band))
                        _memory.store_shared_vector(address, words, type=uint32, count=len(words))
        full.release()  # whose fence also shows the slices to wgmma
        with when(elect_one() & (self.cutter == 0)):
            empty.commit()
        empty.publish()

    @property
    def _block(self) -> PlannedBlock:
        return PlannedBlock(self.plan.block)

    @property
    def _band_columns(self) -> int:
        return WARP * _RUN // self.plan.tiling.depth

    def _tiles(self, stage: Any) -> list[SharedTile]:
        return [stage.beside(self._block.scratch(f"slice {place}")) for place in range(SLICES)]

    def _read(self, a: SharedTile) -> tuple[Scalar, ...]:
        """ldmatrix reads rows with no bank conflict, but gives a lane terms that are four apart."""
        if a.tile.major == "column":
            return _SlicingWgmma._read(self, a)
        halves, row = a.as_type(bfloat16), self.layout.warp_row()
        squares = [halves.square("row", row, 0, 0, 2 * at) for at in range(0, a.tile.columns, _RUN)]
        words = tuple(square[at] for square in squares for at in (0, 2, 1, 3))
        return elements.unpack(words, float32, len(words))

    def _term_at(self, place: Scalar) -> Scalar:
        """Of a run, in the order in which `a` is read."""
        return place % 2 * _VEC + place // 2 if self.plan.a.major == "row" else place

    def _place(self, band: Scalar) -> tuple[Scalar, Scalar]:
        """This lane's first term and column. Eight neighbouring lanes have different lines, and so different banks."""
        lane, depth = lane_index(), self.plan.tiling.depth
        first = band * self._band_columns + lane // depth * _RUN
        return (
            (lane % depth, first) if self.plan.b.major == "row" else (lane % depth // _RUN * _RUN, first + lane % _RUN)
        )

    def _load_run(self, b: SharedTile, band: Scalar) -> tuple[Scalar, ...]:
        (term, column), has_term_lines = self._place(band), b.tile.major == "row"
        term = term // _RUN * _RUN + self._term_at(term % _RUN) if has_term_lines else term
        addresses = (b.address_of(term, column, *b.tile.position(at, 0)) for at in range(0, _RUN, _VEC))
        words = sum((_memory.load_shared_vector(it, count=_VEC) for it in addresses), ())
        values = elements.unpack(words, float32, _RUN)
        return values if has_term_lines else tuple(values[self._term_at(place)] for place in range(_RUN))


def slicing_wgmma(plan: SlicingGemm) -> Wgmma:
    kind = _CuttingWgmma if plan.cutters else _SlicingWgmma
    return kind(plan.tiling.rows, plan.tiling.columns, plan.warpgroups, plan=plan)


def bring_slices(mma: Wgmma, schedule: Any) -> Scalar:
    """All of the producer's warps call it. True in those that it leaves to load the operands."""
    if not isinstance(mma, _CuttingWgmma):
        return True
    _bring(mma, schedule)
    return mma.cutter < 0


@device_function
def _bring(mma: _CuttingWgmma, schedule: Any) -> None:
    if mma.cutter >= 0:
        for task in schedule:
            for _ in range(task.steps):
                mma.cut_b()
