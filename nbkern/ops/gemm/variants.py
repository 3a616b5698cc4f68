"""Makes a kernel's plan of each offer that fits the problem and the card."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.kernels.gemm.plan import NARROW_TILE, Gemm
from nbkern.kernels.gemm.plan.any_cluster import AnyClusterGemm
from nbkern.kernels.gemm.plan.cluster_split import ClusterSplitGemm
from nbkern.kernels.gemm.plan.double import DoubleGemm
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.slicing import SlicingClusterSplitGemm, SlicingGemm
from nbkern.kernels.gemm.plan.sm80 import AmpereGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.offers import Offer, offers_for
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float32
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import MAX_BOX

_CLUSTERS = (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4), (8, 1), (1, 8)
_FEWEST_STAGES = 3


class Variant(NamedTuple):
    kernel: Gemm
    resident: int  # blocks on an SM


@functools.lru_cache(256)
def variants(fit: Fit, path: str, card: Card, config: GemmConfig) -> tuple[list[Variant], str]:
    """The kernels that the config allows, and why one that it asks for is impossible."""
    found, refusal = {}, ""
    for offer in offers_for(fit, path, config):
        try:
            if math.prod(offer.cluster) * offer.cluster_splits > min(card.sms, MAX_CLUSTER):
                raise ValueError(f"a cluster has {min(card.sms, MAX_CLUSTER)} blocks at most")
            kernel = _with_stages(
                _staged_if_fitting(_kernel(fit, path, offer), card, config),
                card,
                config.stages,
                offer.most_stages,
            )
            if offer.cluster_splits > 1 and not card.resident_clusters(kernel.cluster, 1):
                raise ValueError(f"it has no room for a cluster of {kernel.cluster} blocks")
        except ValueError as error:
            refusal = refusal or str(error)
        else:
            if fit.promotion or config.tile or not _spills(kernel, fit):
                found[kernel] = Variant(kernel, kernel.block.resident_on(card))
    return list(found.values()), refusal


@functools.lru_cache(1024)
def in_each_cluster(variant: Variant, card: Card, most_blocks: int) -> dict[tuple[int, int], Variant]:
    """Of a kernel that takes any, by their shape."""
    found, kernel = {}, variant.kernel
    assert isinstance(kernel, AnyClusterGemm)
    for shape in _CLUSTERS:
        with contextlib.suppress(ValueError):  # the tile's lines do not go round
            if math.prod(shape) <= most_blocks and card.resident_clusters(math.prod(shape), 1):
                found[shape] = variant._replace(kernel=kernel.in_cluster(*shape))
    return found


def _spills(kernel: Gemm, fit: Fit) -> bool:
    if not isinstance(kernel, HopperGemm):
        return False
    in_loader = fit.a.kind.spills(kernel, "a") or fit.b.kind.spills(kernel, "b")
    return in_loader or fit.batching.spills(kernel.tiling.rows, kernel.tiling.columns, kernel.ping_pong)


def _kernel(fit: Fit, path: str, offer: Offer) -> Gemm:
    tiling = Tiling(offer.rows, offer.columns, offer.depth_bytes // fit.a.load.dtype.itemsize, *offer.cluster)
    common = fit.a.load, fit.b.load, fit.result_dtype, tiling, 2
    variations: dict[str, Any] = {"epilogue": fit.epilogue, "promotion": fit.promotion, "batching": fit.batching.plan}
    is_sliced = fit.a.load.dtype == float32
    if path == "sm90" and fit.a.load.dtype.bits == 64:
        if offer.cluster_splits > 1:
            raise ValueError("in float64 there are no clusters")
        variations["vectorized"] = fit.vectorized and fit.result_major == "row"
        kernel: Gemm = DoubleGemm(*common, offer.ping_pong, **variations)
    elif path == "sm90" and offer.cluster_splits > 1:
        variations |= {"blocks": offer.cluster_splits, "vector_major": fit.vector_major}
        kernel = (SlicingClusterSplitGemm if is_sliced else ClusterSplitGemm)(*common, offer.ping_pong, **variations)
    elif path == "sm90":
        major = fit.result_major if offer.columns > NARROW_TILE else "row"
        fits_a_box = max(offer.rows, offer.depth_bytes) <= MAX_BOX
        kind = AnyClusterGemm if fit.takes_any_cluster and fits_a_box and offer.cluster in _CLUSTERS else HopperGemm
        kernel = (SlicingGemm if is_sliced else kind)(*common, offer.ping_pong, result_major=major, **variations)
    elif tiling.cluster * offer.cluster_splits > 1 or offer.ping_pong:
        raise ValueError("only the sm90 path has clusters and ping-pong")
    else:
        kernel = (AmpereGemm if path == "sm80" else PortableGemm)(*common, fit.vectorized, **variations)
    for operand in (fit.a, fit.b):
        operand.kind.check(kernel)
    return kernel


def _staged_if_fitting(kernel: Gemm, card: Card, config: GemmConfig) -> Gemm:
    """An epilogue's operands get shared memory only if the mainloop keeps enough."""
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
    stages = stages or min(most, fitting)
    if stages < kernel.fewest_stages:
        raise ValueError(f"its sums reuse the stages' memory, and need {kernel.fewest_stages} stages")
    return replace(kernel, stages=stages)
