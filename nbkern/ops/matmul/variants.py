"""The kernels that each path offers for a problem, and what they need repacked."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.ops.matmul.config import GemmConfig
from nbkern.ops.matmul.problem import Problem
from nbkern.ops.repack import closer_major
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, tfloat32
from nbkern.plan.gemm import NARROW_TILE, AmpereGemm, Gemm, HopperGemm, PortableGemm, stored_dtype, sum_dtype
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import has_runs, is_plain
from nbkern.plan.tiles import CHUNK, Major, aligned_major
from nbkern.plan.view import View

# Few tiles, so that a program with many shapes compiles few kernels.
_HOPPER_TILES = ((128, 256), (128, 192), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (64, 16))
_AMPERE_TILES = ((128, 128), (64, 64), (64, 16))
_PORTABLE_TILES = ((128, 128), (64, 64))
_LINE_BYTES = 128  # a step's depth fills the widest swizzle
_MOST_STAGES = {"sm90": 8, "sm80": 4}


@dataclass(frozen=True)
class Fit:
    """Which arrays a kernel cannot take as they lie."""

    repacks_a: bool
    repacks_b: bool
    repacks_c: bool


def variants(
    problem: Problem, dtype: DType, path: str, card: Card, config: GemmConfig
) -> Iterator[tuple[Gemm, Fit] | ValueError]:
    """Each kernel that the config allows, or why it is impossible."""
    for tiling in _tilings(dtype, path, config):
        try:
            kernel, fit = _BUILDERS[path](problem, dtype, tiling, config)
            yield _with_stages(kernel, path, card, config.stages), fit
        except ValueError as error:
            yield error


def _tilings(dtype: DType, path: str, config: GemmConfig) -> Iterator[Tiling]:
    menu = {"sm90": _HOPPER_TILES, "sm80": _AMPERE_TILES, "portable": _PORTABLE_TILES}[path]
    for rows, columns, *depth in [config.tile] if config.tile else menu:
        if path == "portable":
            usual_depth = 8 if sum_dtype(dtype).bits == 64 else 16
        else:
            usual_depth = _LINE_BYTES // dtype.itemsize * (2 if path == "sm90" and columns <= NARROW_TILE else 1)
        clusters = [(1, 1), (2, 1), (1, 2)] if path == "sm90" and rows * columns >= 128 * 128 else [(1, 1)]
        for cluster in [config.cluster] if config.cluster else clusters:
            yield Tiling(rows, columns, depth[0] if depth else usual_depth, *cluster)


def _with_stages(kernel: Gemm, path: str, card: Card, stages: int | None) -> Gemm:
    """As many stages as fit, unless the config says."""
    if path == "portable":
        return replace(kernel, stages=stages or 2)
    single, double = (replace(kernel, stages=count).block for count in (1, 2))
    per_stage = double.shared_bytes - single.shared_bytes
    fitting = 1 + (card.shared_per_block - single.shared_bytes) // per_stage
    if (stages or 1) > fitting:
        needed = single.shared_bytes + ((stages or 1) - 1) * per_stage
        advice = f"{fitting} stages fit" if fitting > 0 else "use a smaller tile"
        raise ValueError(
            f"it needs {needed:,} bytes of shared memory, and the card has {card.shared_per_block:,}: {advice}"
        )
    if stages is None:
        beside_others = 1 + (card.shared_for_each_of(single.resident_blocks) - single.shared_bytes) // per_stage
        stages = min(_MOST_STAGES[path], beside_others if beside_others >= 3 else fitting)
    return replace(kernel, stages=stages)


def _chunked(view: View, dtype: DType, needed: Major | None = None) -> tuple[Major, bool]:
    """The major axis with which an operand is copied in 16-byte chunks, and whether it must be repacked for that."""
    major = aligned_major(view, needed) if view.dtype == stored_dtype(dtype) else None
    return major or needed or closer_major(view), major is None


def _hopper(problem: Problem, dtype: DType, tiling: Tiling, config: GemmConfig) -> tuple[Gemm, Fit]:
    k_major = dtype == tfloat32  # wgmma transposes only 16-bit operands
    a_major, repacks_a = _chunked(problem.a, dtype, "row" if k_major else None)
    b_major, repacks_b = _chunked(problem.b, dtype, "column" if k_major else None)
    c = problem.c
    kernel = HopperGemm(dtype, c.dtype, a_major, b_major, tiling, 1, bool(config.ping_pong))
    kernel.a, kernel.b  # noqa: B018 - refuses a tile that the cluster cannot share
    if tiling.columns <= NARROW_TILE:
        return kernel, Fit(repacks_a, repacks_b, not is_plain(c))
    # A TMA store clips a row only at a multiple of 16 bytes.
    takes_c = aligned_major(c, "row") is not None and c.shape[-1] * c.dtype.itemsize % CHUNK == 0
    return kernel, Fit(repacks_a, repacks_b, not takes_c)


def _ampere(problem: Problem, dtype: DType, tiling: Tiling, config: GemmConfig) -> tuple[Gemm, Fit]:
    _refuse_hopper_fields(tiling, config)
    (a_major, repacks_a), (b_major, repacks_b) = _chunked(problem.a, dtype), _chunked(problem.b, dtype)
    repacks_c = not is_plain(problem.c)
    by_runs = not repacks_c and has_runs(problem.c, AmpereGemm.RUN)
    return AmpereGemm(dtype, problem.c.dtype, a_major, b_major, tiling, 1, by_runs), Fit(
        repacks_a, repacks_b, repacks_c
    )


def _portable(problem: Problem, dtype: DType, tiling: Tiling, config: GemmConfig) -> tuple[Gemm, Fit]:
    _refuse_hopper_fields(tiling, config)
    a, b, c = problem.a, problem.b, problem.c
    fit = Fit(a.dtype != dtype or not is_plain(a), b.dtype != dtype or not is_plain(b), not is_plain(c))
    a_major, b_major = closer_major(a), closer_major(b)
    lines = (a if a_major == "row" else a.mT), (b if b_major == "row" else b.mT), c
    by_runs = all(
        view.shape[-1] % PortableGemm.RUN == 0 if repacks else has_runs(view, PortableGemm.RUN)
        for view, repacks in zip(lines, (fit.repacks_a, fit.repacks_b, fit.repacks_c), strict=True)
    )
    return PortableGemm(dtype, c.dtype, a_major, b_major, tiling, 2, by_runs), fit


def _refuse_hopper_fields(tiling: Tiling, config: GemmConfig) -> None:
    if tiling.cluster > 1 or config.ping_pong:
        raise ValueError("only the sm90 path has clusters and ping-pong")


_BUILDERS = {"sm90": _hopper, "sm80": _ampere, "portable": _portable}
