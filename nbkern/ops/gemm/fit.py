"""How a path's kernels would take a problem's arrays, and what they need repacked."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.plan import Gemm, Promotion
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm80 import AmpereGemm
from nbkern.ops.gemm.batches import Batch
from nbkern.ops.gemm.operands import Fitted
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.fusion import EpiloguePlan
from nbkern.plan.strided import has_vectors, is_plain
from nbkern.plan.tiles import Major, suits_tma_stores

_STREAMING_TERMS = 2048  # with fewer, memory sets the pace, and staged operands are asked for earlier
_WHOLE_TILES = {"dense", "nested", "paired", "totalled"}  # kinds of operand that TMA loads as it would a matrix


@dataclass(frozen=True)
class Fit:
    """It holds no size, so many problems share what follows from it."""

    a: Fitted
    b: Fitted
    result_dtype: DType
    is_c_plain: bool  # this and the next are of all stored results
    vectorized: bool  # for sm90, whether TMA can store them
    epilogue: EpiloguePlan | None
    promotion: Promotion | None
    batching: type[Batch]
    vector_major: Major | None  # for sm90, along which all stored results have whole vectors of four
    result_major: Major  # in which they lie

    @property
    def takes_any_cluster(self) -> bool:
        """On sm90. The other kinds of operand, batch and sum have pieces of their own that know the cluster."""
        is_plain_sum = not (self.epilogue and self.epilogue.normalizes) and self.a.load.dtype != float32
        return is_plain_sum and self.batching.plan.is_static and {self.a.load.kind, self.b.load.kind} <= _WHOLE_TILES

    def repacks_c(self, kernel: Gemm) -> bool:
        return not (self.vectorized if kernel.stages_results else self.is_c_plain)


def fit_of(problem: Problem, dtype: DType, path: str) -> Fit:
    a, b, stored = problem.a.fit("a", dtype, path), problem.b.fit("b", dtype, path), problem.stored
    result_major = _result_major(problem)
    if path == "portable":
        vec = PortableGemm.VEC
        vectorized = problem.a.has_vectors(a, vec) and problem.b.has_vectors(b, vec)
        vectorized = vectorized and all(has_vectors(c, vec) if is_plain(c) else c.shape[-1] % vec == 0 for c in stored)
    elif path == "sm90":
        vectorized = all(suits_tma_stores(c if result_major == "row" else c.mT) for c in stored)
    else:
        vectorized = all(has_vectors(c, AmpereGemm.VEC) for c in stored)
    sums = len(problem.b.matrices)
    may_stage = path == "sm90" and sums == 1 and not (a.load.by_threads or b.load.by_threads)  # it is one thread's job
    epilogue = problem.epilogue.as_epilogue(may_stage, sums) if problem.epilogue else None
    if problem.epilogue and may_stage and result_major == "row" and _may_stream(problem, a, b):
        epilogue = problem.epilogue.as_streamed() or epilogue
    if not problem.batching.plan.has_even_columns:
        vectorized, epilogue = False, epilogue and epilogue.one_by_one()
    is_c_plain, batching = all(map(is_plain, stored)), type(problem.batching)
    major = _vector_major(problem) if path == "sm90" else None
    results = problem.c.dtype, is_c_plain, vectorized, epilogue
    return Fit(a, b, *results, problem.promotion, batching, major, result_major)


def _may_stream(problem: Problem, a: Fitted, b: Fitted) -> bool:
    """Other mainloops than the plain one need the registers."""
    is_plain_loop = not (problem.promotion or a.load.making_cost or a.load.slices > 1 or b.load.transform)
    return is_plain_loop and problem.batching.plan.is_static and problem.sizes[2] >= _STREAMING_TERMS


def _result_major(problem: Problem) -> Major:
    """As the results lie, which after a swap is by columns. Only a plain writer can follow those."""
    is_one_sum = len(problem.b.matrices) == 1 and not (problem.epilogue and problem.epilogue.normalizes)
    can_turn = is_one_sum and problem.batching.plan.is_static
    lie_by_columns = (c.strides[-2] == c.dtype.itemsize != c.strides[-1] for c in problem.stored)
    return "column" if can_turn and problem.stored and all(lie_by_columns) else "row"


def _vector_major(problem: Problem) -> Major | None:
    """It asks what TMA does, which is more than vectors need, so that a trace gets no new branch."""
    stored = problem.stored
    if any(c.dtype.bits > 32 for c in stored):
        return None
    if all(map(suits_tma_stores, stored)):
        return "row"
    return "column" if problem.batching.plan.is_static and all(suits_tma_stores(c.mT) for c in stored) else None
