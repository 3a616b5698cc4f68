"""Bulk copies: boxes, edges, swizzles and multicast."""

import numpy as np
import pytest
from emulator.harness import poisoned, runs, wait

pytestmark = pytest.mark.usefixtures("device")
BARRIER = "smem+8192"
START = f"mbarrier.init.shared.b64 [{BARRIER}], 1; fence.mbarrier_init.release.cluster; fence.proxy.async;"
LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"


def expect(nbytes):
    return f"mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {nbytes};"


def dump(nbytes):
    """Shared memory, as it lies, to this block's part of `out`."""
    return f"""
        mad.wide.u32 d0, block, {nbytes}, out; cp.async.bulk.global.shared::cta.bulk_group [d0], [smem], {nbytes};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """


def coordinates(corner):
    return "{" + ", ".join(map(str, corner[::-1])) + "}"


def numbered(shape, dtype=np.uint16):
    return (1 + np.arange(np.prod(shape))).astype(dtype).reshape(shape)


@pytest.mark.parametrize(
    ("shape", "box", "corner"),
    [
        ((100,), (32,), (80,)),
        ((20, 24), (8, 16), (3, 8)),
        ((20, 24), (8, 16), (-3, -8)),
        ((20, 24), (8, 16), (40, 0)),
        ((3, 5, 16), (2, 4, 8), (2, 3, 8)),
        ((2, 3, 4, 8), (1, 2, 2, 8), (1, -1, 3, 0)),
        ((2, 3, 2, 3, 8), (2, 2, 2, 2, 16), (0, 2, 0, -1, 0)),
    ],
)
def test_a_load_gives_zeros_beyond_the_edges(shape, box, corner):
    source, nbytes = numbered(shape), 2 * int(np.prod(box))
    body = f"{START} {expect(nbytes)} {LOAD.format(len(shape))} [smem], [map, {coordinates(corner)}], [{BARRIER}];"
    expected = np.zeros(box, np.uint16)
    for index in np.ndindex(box):
        place = np.add(index, corner)
        if (place >= 0).all() and (place < shape).all():
            expected[index] = source[tuple(place)]
    launch = {"threads": 1, "shared": 8200, "maps": {"map": ("source", box, 0)}, "source": source}
    for result in runs(body + wait(BARRIER, 0) + dump(nbytes), out=poisoned(box, np.uint16), **launch):
        assert (result["out"] == expected).all()


# Which chunk of a row lies at each place in it, for eight rows: the tables of the CUDA programming guide.
PATTERNS = {
    32: "01 01 01 01 10 10 10 10",
    64: "0123 0123 1032 1032 2301 2301 3210 3210",
    128: "01234567 10325476 23016745 32107654 45670123 54761032 67452301 76543210",
}


@pytest.mark.parametrize("swizzle", PATTERNS)
def test_a_load_swizzles_chunks_by_their_row(swizzle):
    source = numbered((16, swizzle // 2))
    body = f"{START} {expect(source.nbytes)} {LOAD.format(2)} [smem], [map, {{0, 0}}], [{BARRIER}];"
    order = np.array([list(map(int, row)) for row in PATTERNS[swizzle].split() * 2])
    expected = np.take_along_axis(source.reshape(16, -1, 8), order[:, :, None], axis=1)
    launch = {"threads": 1, "shared": 8200, "maps": {"map": ("source", source.shape, swizzle)}, "source": source}
    for result in runs(
        body + wait(BARRIER, 0) + dump(source.nbytes), out=poisoned(expected.shape, np.uint16), **launch
    ):
        assert (result["out"] == expected).all()


@pytest.mark.parametrize("swizzle", [0, *PATTERNS])
def test_a_store_undoes_the_swizzle_and_stops_at_the_edges(swizzle):
    box = (16, (swizzle or 48) // 4)
    source, out = numbered(box, np.uint32), poisoned((20, box[1] + 4))
    body = f"""
        {START} {expect(source.nbytes)} {LOAD.format(2)} [smem], [from, {{0, 0}}], [{BARRIER}]; {wait(BARRIER, 0)}
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [to, {{8, 9}}], [smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    """
    expected = out.copy()
    expected[9:, 8:] = source[:11, : box[1] - 4]
    maps = {"from": ("source", box, swizzle), "to": ("out", box, swizzle)}
    for result in runs(body, threads=1, shared=8200, maps=maps, source=source, out=out):
        assert (result["out"] == expected).all()


def test_a_tf32_load_rounds_to_nearest_even():
    bits = np.array([0x3F801000, 0x3F803000, 0xBF801001, 0x3FFFF800, 0x3F800FFF, 0x7F800000, 0, 0x40490FDB], np.uint32)
    body = f"{START} {expect(32)} {LOAD.format(1)} [smem], [map, {{0}}], [{BARRIER}]; {wait(BARRIER, 0)} {dump(32)}"
    launch = {"threads": 1, "shared": 8200, "maps": {"map": ("source", (8,), 0)}, "source": bits.view(np.float32)}
    for result in runs(body, out=poisoned(8), **launch):
        assert (result["out"] >> 13 == (bits + 0xFFF + (bits >> 13 & 1)) >> 13).all()


def test_multicast_fills_every_block_of_the_mask():
    source = numbered((16, 8))
    body = f"""
        {START} barrier.cluster.arrive; barrier.cluster.wait; {expect(256)}
        mov.u32 r0, %cluster_ctarank; mad.lo.u32 r1, r0, 128, smem; mul.lo.u32 r2, r0, 8; mov.b16 h0, 3;
        createpolicy.fractional.L2::evict_first.b64 d1, 1.0;
        {LOAD.format(2)}.multicast::cluster.L2::cache_hint [r1], [map, {{0, r2}}], [{BARRIER}], h0, d1;
        {wait(BARRIER, 0)} {dump(256)} barrier.cluster.arrive; barrier.cluster.wait;
    """
    launch = {"threads": 1, "blocks": 4, "cluster": 2, "shared": 8200, "maps": {"map": ("source", (8, 8), 0)}}
    for result in runs(body, source=source, out=poisoned((4, 16, 8), np.uint16), **launch):
        assert (result["out"] == source).all()


def test_a_plain_bulk_load_and_a_wait_by_token():
    source = numbered((48,))
    body = f"""
        {START} mbarrier.expect_tx.shared.b64 [{BARRIER}], 96; mbarrier.arrive.shared.b64 d1, [{BARRIER}];
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [source], 96, [{BARRIER}];
    POLL: mbarrier.test_wait.shared.b64 p0, [{BARRIER}], d1; @!p0 bra POLL; {dump(96)}
    """
    for result in runs(body, threads=1, shared=8200, source=source, out=poisoned(48, np.uint16)):
        assert (result["out"] == source).all()
