"""The kernels that each path offers for a problem, and what they need repacked."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbkern.kernels.gemm.plan import AmpereGemm, Gemm, PortableGemm, Promotion
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import closer_major
from nbkern.plan.arithmetic import MAX_COUNT
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BYTES, DType, float32, stored_dtype, tfloat32
from nbkern.plan.fusion import EpiloguePlan, ProloguePlan
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import has_vectors, is_plain
from nbkern.plan.tiles import Major, aligned_major, suits_tma_stores
from nbkern.plan.view import View


class _Offer(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    most_stages: int = 8
    cluster: tuple[int, int] = (1, 1)
    ping_pong: bool = False


_PAIRS = (2, 1), (1, 2)
_FEWEST_STAGES = 3

# Few, so that a program with many shapes compiles few kernels. Those that a card cannot hold drop out.
_OFFERS = {
    "sm90": [
        *(_Offer(128, columns, 128, cluster=pair) for columns in (256, 224) for pair in _PAIRS),
        *(_Offer(128, columns, 128, cluster=pair, ping_pong=True) for columns in (192, 160, 128) for pair in _PAIRS),
        _Offer(256, 128, 128, cluster=(1, 2)),
        _Offer(192, 128, 128, cluster=(1, 2), ping_pong=True),
        *(_Offer(*tile, 128, ping_pong=True) for tile in ((128, 128), (192, 96), (192, 64), (128, 64))),
        *(_Offer(64, columns, 128, ping_pong=True) for columns in (256, 192, 128, 64)),
        # With few stages, two blocks share an SM.
        *(_Offer(64, columns, 256, stages) for columns, stages in ((32, 8), (32, 4), (16, 8), (16, 5))),
    ],
    # One warpgroup promotes while the other multiplies, so they do not take turns.
    "sm90, promoted": [
        *(_Offer(128, columns, 128, cluster=pair) for columns in (256, 192, 128) for pair in _PAIRS),
        *(_Offer(128, columns, 128) for columns in (256, 128, 64, 32)),
        _Offer(128, 64, 128, cluster=(1, 2)),
        *(_Offer(64, columns, 128) for columns in (128, 64)),
        *(_Offer(64, columns, 128, stages) for columns, stages in ((32, 8), (16, 10))),
    ],
    "sm80, promoted": [_Offer(128, 128, 128, 3), _Offer(64, 64, 128, 3), _Offer(64, 16, 128, 4)],
    "sm80": [_Offer(128, 128, 64, 4), _Offer(64, 64, 128, 3), _Offer(64, 16, 128, 4)],
    "sm80, 64 bits": [_Offer(128, 128, 128, 3), _Offer(64, 64, 128, 4)],
    "portable": [_Offer(256, 128, 32, 2), _Offer(128, 64, 64, 2), _Offer(64, 64, 64, 2)],
    "portable, 64 bits": [_Offer(128, 128, 64, 2), _Offer(64, 64, 64, 2)],
}


@dataclass(frozen=True)
class Fit:
    """How a path's kernels would take a problem's arrays."""

    dtypes: tuple[DType, DType]  # in which the tensor cores get `a` and `b`
    result_dtype: DType
    a_major: Major
    b_major: Major
    repacks_a: bool
    repacks_b: bool
    is_c_plain: bool  # this and the next are of all stored results
    vectorized: bool  # for sm90, whether TMA can store them
    prologue: ProloguePlan | None = None
    epilogue: EpiloguePlan | None = None
    promotion: Promotion | None = None
    is_grouped: bool = False
    gathers: bool = False

    def repacks_c(self, kernel: Gemm) -> bool:
        return not (self.vectorized if isinstance(kernel, HopperGemm) and kernel.stages_results else self.is_c_plain)


class Variant(NamedTuple):
    kernel: Gemm
    resident: int  # blocks on an SM


def fit_of(problem: Problem, dtype: DType, path: str) -> Fit:
    a, b, stored, is_dual = problem.a, problem.b, problem.stored, problem.second_b is not None
    keeps_types = dtype in BYTES and path != "portable"  # one instruction takes two 8-bit types
    a_type, b_type = (x.dtype if keeps_types and x.dtype in BYTES else dtype for x in (a, b))
    a_dtype = float32 if problem.prologue and a.dtype == float32 else a_type  # a prologue reads it unrounded
    gathers = problem.gather is not None
    if path == "portable":
        majors: tuple[Major, Major] = "row" if gathers else closer_major(a), closer_major(b)
        repacks = [x.dtype != dtype or not is_plain(x) for x in (a, b)]
        lines = (a if majors[0] == "row" else a.mT), (b if majors[1] == "row" else b.mT), *stored
        vectorized = all(
            view.shape[-1] % PortableGemm.VEC == 0 if repacked else has_vectors(view, PortableGemm.VEC)
            for view, repacked in zip(lines, (*repacks, *(not is_plain(c) for c in stored)), strict=True)
        )
        (a_major, b_major), (repacks_a, repacks_b) = majors, repacks
    else:
        k_major = keeps_types or (path == "sm90" and dtype == tfloat32)  # only 16-bit operands can be transposed
        a_major, repacks_a = _chunked(a, a_dtype, "row" if k_major or gathers or a_dtype != a_type else None)
        repacks_a |= gathers and a.strides[-2] > MAX_COUNT
        b_major, repacks_b = _chunked(b, b_type, "column" if k_major or is_dual else None)
        repacks_b |= _chunked(problem.second_b or b, b_type, b_major)[1]
        vectorized = all(suits_tma_stores(c) if path == "sm90" else has_vectors(c, AmpereGemm.VEC) for c in stored)
    prologue = problem.prologue.as_prologue(a_dtype) if problem.prologue else None
    may_stage = path == "sm90" and not (is_dual or gathers)  # staging is one thread's job
    epilogue = problem.epilogue.as_epilogue(may_stage, is_dual) if problem.epilogue else None
    layouts = a_major, b_major, repacks_a, repacks_b, all(map(is_plain, stored)), vectorized
    variations = problem.promoted.plan if problem.promoted else None, problem.groups is not None, gathers
    return Fit((a_type, b_type), problem.c.dtype, *layouts, prologue, epilogue, *variations)


def _chunked(view: View, dtype: DType, needed: Major | None) -> tuple[Major, bool]:
    """The major axis with which an operand is copied in 16-byte chunks, and whether it must be repacked for that."""
    major = aligned_major(view, needed) if view.dtype == stored_dtype(dtype) else None
    return major or needed or closer_major(view), major is None


@functools.lru_cache(256)
def variants(fit: Fit, path: str, card: Card, config: GemmConfig) -> tuple[list[Variant], str]:
    """The kernels that the config allows, and why one that it asks for is impossible."""
    found, refusal = {}, ""
    for offer in _offers(fit, path, config):
        try:
            if math.prod(offer.cluster) > min(card.sms, MAX_CLUSTER):
                raise ValueError(f"a cluster has {min(card.sms, MAX_CLUSTER)} blocks at most")
            kernel = _with_stages(
                _staged_if_fitting(_kernel(fit, path, offer), card, config),
                card,
                config.stages,
                offer.most_stages,
            )
        except ValueError as error:
            refusal = refusal or str(error)
        else:
            found[kernel] = Variant(kernel, kernel.block.resident_on(card))
    return list(found.values()), refusal


def _offers(fit: Fit, path: str, config: GemmConfig) -> Iterator[_Offer]:
    dtype = fit.dtypes[0]
    kind = ", 64 bits" if dtype.bits == 64 else ", promoted" if fit.promotion else ""
    offers = _OFFERS[path + kind] + [_Offer(128, 256, 128)] * (fit.is_grouped and path == "sm90")
    if fit.is_grouped and path == "sm90" and not (fit.promotion or config.tile):
        offers = [offer for offer in offers if not _spills_with_groups(offer, fit.gathers)]
    if fit.promotion:
        deepest = fit.promotion.depth * dtype.itemsize
        offers = [offer._replace(depth_bytes=min(offer.depth_bytes, deepest)) for offer in offers]
    if path == "portable":  # its depth goes by the sums' type, in which it keeps the operands
        offers = [offer._replace(depth_bytes=offer.depth_bytes * min(dtype.itemsize, 4) // 4) for offer in offers]
    if config.tile:
        rows, columns, *depth = config.tile
        unlisted = _Offer(rows, columns, offers[0].depth_bytes, offers[0].most_stages)
        offers = [offer for offer in offers if offer[:2] == (rows, columns)] or [unlisted]
        offers = [offer._replace(depth_bytes=depth[0] * dtype.itemsize) for offer in offers] if depth else offers
    for offer in offers:
        ping_pong = offer.ping_pong if config.ping_pong is None else config.ping_pong
        yield offer._replace(cluster=config.cluster or offer.cluster, ping_pong=ping_pong)


def _spills_with_groups(offer: _Offer, gathers: bool) -> bool:
    """Walking the groups takes registers, and so does each row that a thread gathers."""
    has_most_sums = offer.ping_pong and offer.rows * offer.columns >= 128 * 192
    return has_most_sums or (gathers and (offer.rows > 128 or offer.columns == 224))


def _kernel(fit: Fit, path: str, offer: _Offer) -> Gemm:
    dtype, b_dtype = fit.dtypes
    tiling = Tiling(offer.rows, offer.columns, offer.depth_bytes // dtype.itemsize, *offer.cluster)
    common = dtype, fit.result_dtype, fit.a_major, fit.b_major, tiling, 2
    variations = {name: getattr(fit, name) for name in ("prologue", "epilogue", "promotion", "is_grouped", "gathers")}
    variations["b_dtype"] = None if b_dtype == dtype else b_dtype
    if path == "sm90":
        return HopperGemm(*common, offer.ping_pong, **variations)
    if tiling.cluster > 1 or offer.ping_pong:
        raise ValueError("only the sm90 path has clusters and ping-pong")
    return (AmpereGemm if path == "sm80" else PortableGemm)(*common, fit.vectorized, **variations)


def _staged_if_fitting(kernel: Gemm, card: Card, config: GemmConfig) -> Gemm:
    """An epilogue's operands get shared memory only if the main loop keeps enough."""
    if not (isinstance(kernel, HopperGemm) and kernel.epilogue):
        return kernel
    needed = replace(kernel, stages=config.stages or _FEWEST_STAGES).block.shared_bytes
    fits = kernel.stages_results and needed <= card.shared_per_block
    return kernel if fits else replace(kernel, epilogue=kernel.epilogue.unstaged())


def _with_stages(kernel: Gemm, card: Card, stages: int | None, most: int) -> Gemm:
    """As many stages as fit, unless the config says."""
    if isinstance(kernel, PortableGemm):
        return replace(kernel, stages=stages or most)
    single = replace(kernel, stages=1).block.shared_bytes
    per_stage = replace(kernel, stages=2).block.shared_bytes - single
    fitting = 1 + (card.shared_per_block - single) // per_stage
    if (stages or 1) > fitting:
        needed = single + ((stages or 1) - 1) * per_stage
        advice = f"{fitting} stages fit" if fitting > 0 else "use a smaller tile"
        raise ValueError(f"it needs {needed:,} bytes of shared memory and has {card.shared_per_block:,}; {advice}")
    return replace(kernel, stages=stages or min(most, fitting))
