"""The kernels that each path offers for a problem."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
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
from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig
from nbkern.ops.gemm.fit import Fit
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float32
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import MAX_BOX


class _Offer(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    most_stages: int = 8
    cluster: tuple[int, int] = (1, 1)
    ping_pong: bool = False
    cluster_splits: int = 1


_PAIRS = (2, 1), (1, 2)
_CLUSTERS = (1, 1), *_PAIRS, (2, 2), (4, 1), (1, 4), (4, 2), (2, 4), (8, 1), (1, 8)
_FEWEST_STAGES, _MOST_STAGES = 3, 12
_UNASKED_SPLITS = 4
_CLUSTER_SPLITS = 2, 3, 4, 6, 8  # a GPC has 16 or 18 SMs
# With few stages, two blocks share an SM.
_NARROW = [_Offer(64, columns, 256, stages) for columns, stages in ((32, 8), (32, 4), (16, 8), (16, 5))]
# Two of these share an SM, so a weight of few rows fills the card in one launch.
_PACKED_SPLITS = [_Offer(64, *it, cluster_splits=2) for it in ((16, 512, 4), (32, 512, 4), (64, 256, 5))]

# Few, so that a program with many shapes compiles few kernels. Those that a card cannot hold drop out.
_OFFERS = {
    "sm90": [
        *(_Offer(128, columns, 128, cluster=pair) for columns in (256, 224) for pair in _PAIRS),
        *(_Offer(128, columns, 128, cluster=pair, ping_pong=True) for columns in (192, 160, 128) for pair in _PAIRS),
        _Offer(256, 128, 128, cluster=(1, 2)),
        _Offer(192, 128, 128, cluster=(1, 2), ping_pong=True),
        *(_Offer(*tile, 128, ping_pong=True) for tile in ((128, 128), (192, 96), (192, 64), (128, 64))),
        *(_Offer(64, columns, 128, ping_pong=True) for columns in (256, 192, 128, 64)),
        *_NARROW,
    ],
    # Each serves every cluster.
    "sm90, by rows": [
        *(_Offer(*tile, 128) for tile in ((128, 256), (128, 224), (256, 160), (128, 160))),
        *(_Offer(*tile, 128, ping_pong=True) for tile in ((128, 192), (192, 128), (128, 128), (128, 96), (128, 64))),
        *(_Offer(64, columns, 128, _MOST_STAGES, ping_pong=True) for columns in (128, 64)),
        *_NARROW,
    ],
    # Such results are slower to store, so these are only the shapes that no transpose of the above comes near.
    "sm90, by columns": [
        *(_Offer(128, columns, 128) for columns in (224, 96)),
        *(_Offer(*tile, 128, _MOST_STAGES, ping_pong=True) for tile in ((128, 160), (192, 96), (64, 96))),
        *_NARROW,
    ],
    # One warpgroup promotes while the other multiplies, so they do not take turns.
    "sm90, promoted": [
        *(_Offer(128, columns, 128, cluster=pair) for columns in (256, 192, 128) for pair in _PAIRS),
        *(_Offer(128, columns, 128) for columns in (256, 128, 64, 32)),
        *(_Offer(64, columns, 128) for columns in (128, 64)),
        *(_Offer(64, columns, 128, stages) for columns, stages in ((32, 8), (16, 10))),
    ],
    # By the kind of `b`. With few stages, two blocks share an SM.
    "sm90, float32": [
        *(_Offer(128, columns, 128) for columns in (128, 96, 64, 32, 16)),
        *(_Offer(64, columns, 128, stages) for columns, stages in ((64, 4), (32, 7))),
    ],
    "sm90, float32, sliced": [_Offer(128, 128, 128, cluster=(2, 1)), _Offer(128, 128, 128), _Offer(128, 96, 128)],
    # The rows are the weight's. A deep step gives each 128 bytes of codes, and two warpgroups unpack them.
    "sm90, packed": [
        _Offer(128, 256, 128, cluster=(2, 1)),
        _Offer(128, 192, 128),
        *(_Offer(*it, 256) for it in ((128, 128), (128, 64), (64, 64))),
        *(_Offer(rows, columns, 512, stages) for rows, stages in ((128, 8), (64, 4)) for columns in (32, 16)),
    ],
    "sm90, sparse": [
        *(_Offer(*it, 128, cluster=(2, 1)) for it in ((128, 256), (256, 128))),
        *(_Offer(*it, 128) for it in ((128, 128), (128, 64))),
        *(_Offer(64, columns, 256, 8) for columns in (64, 32, 16)),
    ],
    # A shallow step suits a short K. The last six have few enough stages for two blocks to share an SM.
    "sm90, 64 bits": [
        *(_Offer(128, columns, 128) for columns in (128, 96, 80)),
        *(_Offer(*it, 256) for it in ((128, 64), (128, 48), (64, 64))),
        *(_Offer(*it) for it in ((128, 32, 128, 5), (64, 48, 128, 8), (64, 32, 256, 4), (64, 16, 256, 5))),
        *(_Offer(*it) for it in ((32, 32, 256, 6), (32, 16, 512, 4))),
    ],
    # These have twice the sums.
    "sm90, complex": [
        *(_Offer(128, columns, 128) for columns in (80, 64)),
        *(_Offer(*it, 256) for it in ((128, 64), (128, 48), (128, 32), (64, 64))),
        *(_Offer(*it) for it in ((64, 48, 128, 8), (64, 32, 256, 5), (64, 16, 256, 5))),
        *(_Offer(*it) for it in ((32, 32, 256, 8), (32, 16, 512, 5), (32, 16, 128, 12))),
    ],
    "sm80, sparse": [_Offer(128, 128, 128, 3), _Offer(64, 64, 128, 4), _Offer(64, 16, 256, 4)],
    "sm80, packed": [_Offer(128, 128, 128, 4), _Offer(128, 64, 128, 4), _Offer(64, 32, 256, 4), _Offer(64, 16, 256, 6)],
    "sm80, promoted": [_Offer(128, 128, 128, 3), _Offer(64, 64, 128, 3), _Offer(64, 16, 128, 4)],
    "sm80": [_Offer(128, 128, 64, 4), _Offer(64, 64, 128, 3), _Offer(64, 16, 128, 4)],
    "sm80, 64 bits": [_Offer(128, 128, 128, 3), _Offer(64, 64, 128, 4)],
    "portable": [_Offer(256, 128, 32, 2), _Offer(128, 64, 64, 2), _Offer(64, 64, 64, 2)],
    "portable, 64 bits": [_Offer(128, 128, 64, 2), _Offer(64, 64, 64, 2)],
}


class Variant(NamedTuple):
    kernel: Gemm
    resident: int  # blocks on an SM


@functools.lru_cache(256)
def variants(fit: Fit, path: str, card: Card, config: GemmConfig) -> tuple[list[Variant], str]:
    """The kernels that the config allows, and why one that it asks for is impossible."""
    found, refusal = {}, ""
    offers = list(_offers(fit, path, config))
    if config.schedule == CLUSTER_SPLIT_K:
        offers = _split_in_clusters(offers, config)
    elif path == "sm90" and config == GemmConfig():
        tiles = [offer for offer in offers if offer[:2] in fit.batching.split_tiles and offer.most_stages >= 8]
        offers += _split_in_clusters(tiles, GemmConfig(schedule=CLUSTER_SPLIT_K, splits=_UNASKED_SPLITS))
        offers += _PACKED_SPLITS * (fit.a.load.kind == "packed" and fit.batching.plan.is_static)
    for offer in offers:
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


def _offers(fit: Fit, path: str, config: GemmConfig) -> Iterator[_Offer]:
    dtype = fit.a.load.dtype
    kind = ", 64 bits" if dtype.bits == 64 else ", promoted" if fit.promotion else ""
    takes_any_cluster = path == "sm90" and fit.takes_any_cluster
    kind = kind or f", by {fit.result_major}s" * takes_any_cluster
    offers = _OFFERS[path + kind] + [_Offer(*tile, 128) for tile in fit.batching.further_tiles if path == "sm90"]
    offers = _OFFERS.get(f"{path}, {fit.a.load.kind}", offers)
    offers = _OFFERS.get(f"{path}, {dtype}" + ", sliced" * (fit.b.load.slices > 1), offers)
    if fit.promotion:
        deepest = fit.promotion.depth * dtype.itemsize
        offers = [offer._replace(depth_bytes=min(offer.depth_bytes, deepest)) for offer in offers]
    for deepest in filter(None, (fit.a.load.deepest, fit.b.load.deepest)):
        offers = [_no_deeper(offer, deepest * dtype.itemsize) for offer in offers]
    if path == "portable":  # its depth goes by the sums' type, in which it keeps the operands
        offers = [offer._replace(depth_bytes=offer.depth_bytes * min(dtype.itemsize, 4) // 4) for offer in offers]
    if config.tile:
        rows, columns, *depth = config.tile
        unlisted = _Offer(rows, columns, offers[0].depth_bytes, offers[0].most_stages)
        offers = [offer for offer in offers if offer[:2] == (rows, columns)] or [unlisted]
        offers = [offer._replace(depth_bytes=depth[0] * dtype.itemsize) for offer in offers] if depth else offers
    for offer in offers:
        ping_pong = offer.ping_pong if config.ping_pong is None else config.ping_pong
        cluster = (1, 1) if takes_any_cluster else offer.cluster
        yield offer._replace(cluster=config.cluster or cluster, ping_pong=ping_pong)


def _no_deeper(offer: _Offer, depth_bytes: int) -> _Offer:
    """With about as many bytes in flight."""
    if offer.depth_bytes <= depth_bytes:
        return offer
    return offer._replace(depth_bytes=depth_bytes, most_stages=min(2 * offer.most_stages, _MOST_STAGES))


def _split_in_clusters(offers: list[_Offer], config: GemmConfig) -> list[_Offer]:
    """The same tiles. Taller ones than 128 are there for whole waves, and their transposes serve as well."""
    alone = (
        offer._replace(cluster=config.cluster or (1, 1), ping_pong=bool(config.ping_pong))
        for offer in offers
        if config.tile or offer.rows <= 128
    )
    counts = (config.splits,) if config.splits else _CLUSTER_SPLITS
    return [offer._replace(cluster_splits=count) for offer in dict.fromkeys(alone) for count in counts]


def _spills(kernel: Gemm, fit: Fit) -> bool:
    if not isinstance(kernel, HopperGemm):
        return False
    in_loader = fit.a.kind.spills(kernel, "a") or fit.b.kind.spills(kernel, "b")
    return in_loader or fit.batching.spills(kernel.tiling.rows, kernel.tiling.columns, kernel.ping_pong)


def _kernel(fit: Fit, path: str, offer: _Offer) -> Gemm:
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
    stages = stages or min(most, fitting)
    if stages < kernel.fewest_stages:
        raise ValueError(f"its sums reuse the stages' memory, and need {kernel.fewest_stages} stages")
    return replace(kernel, stages=stages)
