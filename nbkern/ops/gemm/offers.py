"""The tiles, stages and clusters that each path offers for a problem."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig
from nbkern.ops.gemm.fit import Fit


class Offer(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    most_stages: int = 8
    cluster: tuple[int, int] = (1, 1)
    ping_pong: bool = False
    cluster_splits: int = 1


_PAIRS = (2, 1), (1, 2)
_MOST_STAGES = 12
_UNASKED_SPLITS = 4
_CLUSTER_SPLITS = 2, 3, 4, 6, 8  # a GPC has 16 or 18 SMs
# With few stages, two blocks share an SM.
_NARROW = [Offer(64, columns, 256, stages) for columns, stages in ((32, 8), (32, 4), (16, 8), (16, 5))]
# Two of these share an SM, so a weight of few rows fills the card in one launch.
_PACKED_SPLITS = [Offer(64, *it, cluster_splits=2) for it in ((16, 512, 4), (32, 512, 4), (64, 256, 5))]

# Few, so that a program with many shapes compiles few kernels. Those that a card cannot hold drop out.
_OFFERS = {
    "sm90": [
        *(Offer(128, columns, 128, cluster=pair) for columns in (256, 224) for pair in _PAIRS),
        *(Offer(128, columns, 128, cluster=pair, ping_pong=True) for columns in (192, 160, 128) for pair in _PAIRS),
        Offer(256, 128, 128, cluster=(1, 2)),
        Offer(192, 128, 128, cluster=(1, 2), ping_pong=True),
        *(Offer(*tile, 128, ping_pong=True) for tile in ((128, 128), (192, 96), (192, 64), (128, 64))),
        *(Offer(64, columns, 128, ping_pong=True) for columns in (256, 192, 128, 64)),
        *_NARROW,
    ],
    # Each serves every cluster.
    "sm90, by rows": [
        *(Offer(*tile, 128) for tile in ((128, 256), (128, 224), (256, 160), (128, 160))),
        *(Offer(*tile, 128, ping_pong=True) for tile in ((128, 192), (192, 128), (128, 128), (128, 96), (128, 64))),
        *(Offer(64, columns, 128, _MOST_STAGES, ping_pong=True) for columns in (128, 64)),
        *_NARROW,
    ],
    # Such results are slower to store, so these are only the shapes that no transpose of the above comes near.
    "sm90, by columns": [
        *(Offer(128, columns, 128) for columns in (224, 96)),
        *(Offer(*tile, 128, _MOST_STAGES, ping_pong=True) for tile in ((128, 160), (192, 96), (64, 96))),
        *_NARROW,
    ],
    # One warpgroup promotes while the other multiplies, so they do not take turns.
    "sm90, promoted": [
        *(Offer(128, columns, 128, cluster=pair) for columns in (256, 192, 128) for pair in _PAIRS),
        *(Offer(128, columns, 128) for columns in (256, 128, 64, 32)),
        *(Offer(64, columns, 128) for columns in (128, 64)),
        *(Offer(64, columns, 128, stages) for columns, stages in ((32, 8), (16, 10))),
    ],
    # By the kind of `b`. With few stages, two blocks share an SM.
    "sm90, float32": [
        *(Offer(128, columns, 128) for columns in (128, 96, 64, 32, 16)),
        *(Offer(64, columns, 128, stages) for columns, stages in ((64, 4), (32, 7))),
    ],
    "sm90, float32, sliced": [Offer(128, 128, 128, cluster=(2, 1)), Offer(128, 128, 128), Offer(128, 96, 128)],
    # The rows are the weight's. A deep step gives each 128 bytes of codes, and two warpgroups unpack them.
    "sm90, packed": [
        Offer(128, 256, 128, cluster=(2, 1)),
        Offer(128, 192, 128),
        *(Offer(*it, 256) for it in ((128, 128), (128, 64), (64, 64))),
        *(Offer(rows, columns, 512, stages) for rows, stages in ((128, 8), (64, 4)) for columns in (32, 16)),
    ],
    "sm90, sparse": [
        *(Offer(*it, 128, cluster=(2, 1)) for it in ((128, 256), (256, 128))),
        *(Offer(*it, 128) for it in ((128, 128), (128, 64))),
        *(Offer(64, columns, 256, 8) for columns in (64, 32, 16)),
    ],
    # A shallow step suits a short K. The last six have few enough stages for two blocks to share an SM.
    "sm90, 64 bits": [
        *(Offer(128, columns, 128) for columns in (128, 96, 80)),
        *(Offer(*it, 256) for it in ((128, 64), (128, 48), (64, 64))),
        *(Offer(*it) for it in ((128, 32, 128, 5), (64, 48, 128, 8), (64, 32, 256, 4), (64, 16, 256, 5))),
        *(Offer(*it) for it in ((32, 32, 256, 6), (32, 16, 512, 4))),
    ],
    # These have twice the sums.
    "sm90, complex": [
        *(Offer(128, columns, 128) for columns in (80, 64)),
        *(Offer(*it, 256) for it in ((128, 64), (128, 48), (128, 32), (64, 64))),
        *(Offer(*it) for it in ((64, 48, 128, 8), (64, 32, 256, 5), (64, 16, 256, 5))),
        *(Offer(*it) for it in ((32, 32, 256, 8), (32, 16, 512, 5), (32, 16, 128, 12))),
    ],
    "sm80, sparse": [Offer(128, 128, 128, 3), Offer(64, 64, 128, 4), Offer(64, 16, 256, 4)],
    "sm80, packed": [Offer(128, 128, 128, 4), Offer(128, 64, 128, 4), Offer(64, 32, 256, 4), Offer(64, 16, 256, 6)],
    "sm80, promoted": [Offer(128, 128, 128, 3), Offer(64, 64, 128, 3), Offer(64, 16, 128, 4)],
    "sm80": [Offer(128, 128, 64, 4), Offer(64, 64, 128, 3), Offer(64, 16, 128, 4)],
    "sm80, 64 bits": [Offer(128, 128, 128, 3), Offer(64, 64, 128, 4)],
    "portable": [Offer(256, 128, 32, 2), Offer(128, 64, 64, 2), Offer(64, 64, 64, 2)],
    "portable, 64 bits": [Offer(128, 128, 64, 2), Offer(64, 64, 64, 2)],
}


def offers_for(fit: Fit, path: str, config: GemmConfig) -> list[Offer]:
    offers = list(_unsplit(fit, path, config))
    if config.schedule == CLUSTER_SPLIT_K:
        offers = _split_in_clusters(offers, config)
    elif path == "sm90" and config == GemmConfig():
        tiles = [offer for offer in offers if offer[:2] in fit.batching.split_tiles and offer.most_stages >= 8]
        offers += _split_in_clusters(tiles, GemmConfig(schedule=CLUSTER_SPLIT_K, splits=_UNASKED_SPLITS))
        offers += _PACKED_SPLITS * (fit.a.load.kind == "packed" and fit.batching.plan.is_static)
    return offers


def _unsplit(fit: Fit, path: str, config: GemmConfig) -> Iterator[Offer]:
    dtype = fit.a.load.dtype
    kind = ", 64 bits" if dtype.bits == 64 else ", promoted" if fit.promotion else ""
    takes_any_cluster = path == "sm90" and fit.takes_any_cluster
    kind = kind or f", by {fit.result_major}s" * takes_any_cluster
    offers = _OFFERS[path + kind] + [Offer(*tile, 128) for tile in fit.batching.further_tiles if path == "sm90"]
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
        unlisted = Offer(rows, columns, offers[0].depth_bytes, offers[0].most_stages)
        offers = [offer for offer in offers if offer[:2] == (rows, columns)] or [unlisted]
        offers = [offer._replace(depth_bytes=depth[0] * dtype.itemsize) for offer in offers] if depth else offers
    for offer in offers:
        ping_pong = offer.ping_pong if config.ping_pong is None else config.ping_pong
        cluster = (1, 1) if takes_any_cluster else offer.cluster
        yield offer._replace(cluster=config.cluster or cluster, ping_pong=ping_pong)


def _no_deeper(offer: Offer, depth_bytes: int) -> Offer:
    """With about as many bytes in flight."""
    if offer.depth_bytes <= depth_bytes:
        return offer
    return offer._replace(depth_bytes=depth_bytes, most_stages=min(2 * offer.most_stages, _MOST_STAGES))


def _split_in_clusters(offers: list[Offer], config: GemmConfig) -> list[Offer]:
    """The same tiles. Taller ones than 128 are there for whole waves, and their transposes serve as well."""
    alone = (
        offer._replace(cluster=config.cluster or (1, 1), ping_pong=bool(config.ping_pong))
        for offer in offers
        if config.tile or offer.rows <= 128
    )
    counts = (config.splits,) if config.splits else _CLUSTER_SPLITS
    return [offer._replace(cluster_splits=count) for offer in dict.fromkeys(alone) for count in counts]
