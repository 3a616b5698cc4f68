"""The plans of the two kernels of array arithmetic.

Both *walk* some axes: they count the vectors along them in C order, and unravel a count into each array's address.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from nbkern.plan.block import WARP, BlockPlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, float32, float64, int32, int64
from nbkern.plan.fusion import UserFunction
from nbkern.plan.tiles import Slab

# How a vector's elements lie: side by side and aligned, all in one place, or anyhow.
Access = Literal["vector", "same", "strided"]

MAP_THREADS = 128
TEAM_BITS = 8  # a reduction's block has two to this power of threads
_LEAN_THREADS = 1024  # on an SM, where each has 64 registers
_LEAN_WORDS = 32  # of those, what loads may fill


@dataclass(frozen=True)
class Operand:
    """An array or, with no access, a number."""

    dtype: DType  # as it is stored or passed
    seen_as: DType  # as the arithmetic takes or gives it
    access: Access | None = None

    def words(self, vec: int) -> int:
        """The registers that one of its vectors is loaded into."""
        accesses = {"vector": (vec * self.dtype.bits,), "strided": (self.dtype.bits,) * vec, "same": (self.dtype.bits,)}
        return sum(-(-bits // 32) for bits in accesses[self.access]) if self.access else 0


@dataclass(frozen=True)
class Formula:
    user: UserFunction
    float_type: DType  # of its arithmetic
    is_implied: tuple[bool, ...] = ()  # for each result: nobody named its type, so it must not be cut short to fit


@dataclass(frozen=True)
class Map:
    formula: Formula | None  # with None, the last source is converted
    sources: tuple[Operand | None, ...]  # None is passed as it is
    targets: tuple[Operand, ...]
    vec: int
    axes: int
    gathers: bool = False  # the first source names the rows of the second

    @property
    def words(self) -> int:
        return sum(source.words(self.vec) for source in self.sources if source)

    @property
    def vectors(self) -> int:
        """Of a thread. It loads them all before it computes any, to keep enough bytes in flight."""
        most = 8 if self.vec == 1 else 4 if self.vec <= 4 else 2
        return next((count for count in (most, most // 2) if count * self.words <= _LEAN_WORDS), 1)

    @property
    def block(self) -> BlockPlan:
        is_lean = self.words <= _LEAN_WORDS and not (self.formula and self.formula.float_type == float64)
        return BlockPlan.uniform(MAP_THREADS, _LEAN_THREADS // MAP_THREADS // (1 if is_lean else 2))


@dataclass(frozen=True)
class Reduce:
    """`any` and `all` are the maximum and minimum of elements that are seen as bools."""

    kind: Literal["sum", "mean", "max", "min"]
    source: Operand
    held: DType  # of a running sum or extreme
    values: Operand | None  # where those go
    places: Operand | None  # where the extremes' positions go
    resumes: bool  # the source holds an earlier launch's values, and their positions lie beside it
    vec: int
    is_across: bool  # a vector's elements belong to different results
    kept_axes: int
    reduced_axes: int

    @staticmethod
    def vectors_for(vec: int) -> int:
        """That a thread loads in one step."""
        return 8 if vec == 1 else 4

    @property
    def width(self) -> int:
        """The results that a thread works on."""
        return self.vec if self.is_across else 1

    @property
    def place_type(self) -> DType:
        return int64 if self.resumes else int32

    @property
    def block(self) -> BlockPlan:
        threads = 1 << TEAM_BITS
        held = (self.held, self.place_type)[: 1 + bool(self.places)]
        scratch = (ScratchPlan(f"held {at}", Slab(threads, dtype), self.width) for at, dtype in enumerate(held))
        is_lean = not self.resumes and self.width * sum(dtype.bits for dtype in held) <= 256
        resident = _LEAN_THREADS // threads // (1 if is_lean else 2)
        return BlockPlan((RolePlan("worker", threads // WARP),), (), tuple(scratch), 1, resident, True)


@dataclass(frozen=True)
class AddTotals:
    """Adds up each column's partial sums."""

    dtype: DType

    VEC = 4
    COLUMNS = 32  # of a block
    MEMBERS = 32  # threads that share a column

    @property
    def block(self) -> BlockPlan:
        sums = ScratchPlan("sums", Slab(self.MEMBERS * self.COLUMNS, float32), 1)
        return replace(BlockPlan.uniform(sums.tile.length // self.VEC, resident_blocks=4), scratch=(sums,))
