"""Loads, stores and atomics in every state space, and the copies that threads make themselves."""

import numpy as np
import pytest
from emulator.harness import poisoned, run, runs, store, wait

pytestmark = pytest.mark.usefixtures("device")
RNG = np.random.default_rng(0)
WORDS = RNG.integers(0, 2**32, 512, np.uint32)


@pytest.mark.parametrize(("type", "dtype"), [("s8", np.int8), ("u8", np.uint8), ("s16", np.int16), ("s32", np.int32)])
def test_a_narrow_load_extends_and_a_narrow_store_truncates(type, dtype):
    source, size = WORDS.view(dtype)[:32], np.dtype(dtype).itemsize
    body = f"mad.wide.u32 d0, tid, {size}, source; ld.global.{type} d1, [d0];" + store("d1", type="b64")
    result = run(
        body + store("d1", array="copy", type=type), source=source, out=poisoned(32, np.int64), copy=poisoned(32, dtype)
    )
    assert (result["out"] == source).all() and (result["copy"] == source).all()


def test_vectors_pass_through_shared_memory():
    body = """
        mad.wide.u32 d0, tid, 16, source; ld.global.nc.v4.b32 {r0, r1, r2, r3}, [d0];
        mad.lo.u32 r4, tid, 16, smem; st.shared.v4.b32 [r4], {r3, r2, r1, r0}; bar.sync 0;
        sub.u32 r4, 63, tid; mad.lo.u32 r4, r4, 16, smem; ld.shared.v2.b64 {d1, d2}, [r4];
        mad.wide.u32 d0, tid, 16, out; st.global.v2.b64 [d0], {d1, d2};
    """
    assert (run(body, threads=64, shared=1024, source=WORDS, out=poisoned(256))["out"] == WORDS[255::-1]).all()


def test_one_generic_access_reaches_several_spaces_and_allocations():
    body = f"""
        .local .align 4 .b8 own[4]; .shared .align 4 .b8 common[4];
        st.local.u32 [own], tid; st.shared.u32 [common], 77; bar.sync 0;
        cvta.local.u64 d0, own; cvta.shared.u64 d1, common; and.b32 r1, tid, 3;
        setp.eq.u32 p0, r1, 1; @p0 mov.b64 d0, d1; setp.eq.u32 p0, r1, 2; @p0 mov.b64 d0, first;
        setp.eq.u32 p0, r1, 3; @p0 mov.b64 d0, second;
        ld.u32 r0, [d0]; isspacep.global p1, d0; @p1 add.u32 r0, r0, 1000; {store("r0")}
    """
    result = run(body, first=np.array([5], np.uint32), second=np.array([6], np.uint32), out=poisoned(32))
    assert result["out"].tolist() == [value for tid in range(0, 32, 4) for value in (tid, 77, 1005, 1006)]


def test_blocks_of_a_cluster_reach_each_others_shared_memory():
    body = f"""
        barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 r1, %cluster_ctarank; add.u32 r1, r1, 1; and.b32 r1, r1, 3; mapa.shared::cluster.u32 r2, smem, r1;
        st.shared::cluster.u32 [r2], block; barrier.cluster.arrive; barrier.cluster.wait;
        ld.shared.u32 r0, [smem]; ld.shared::cluster.u32 r3, [r2]; mad.lo.u32 r0, r3, 10, r0;
        {store("r0", index="block")}
        barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    """
    for result in runs(body, threads=1, blocks=8, cluster=4, shared=4, out=poisoned(8)):
        assert result["out"].tolist() == [3, 10, 21, 32, 47, 54, 65, 76]


@pytest.mark.parametrize(
    ("operation", "reduce"),
    [
        ("add.u32", np.add),
        ("max.u32", np.maximum),
        ("min.s32", np.minimum),
        ("xor.b32", np.bitwise_xor),
        ("and.b32", np.bitwise_and),
    ],
)
def test_colliding_reductions_all_count(operation, reduce):
    source = WORDS.view(np.int32 if "s32" in operation else np.uint32)
    body = f"""
        mad.lo.u32 r1, block, 128, tid; mad.wide.u32 d0, r1, 4, source; ld.global.u32 r0, [d0];
        and.b32 r1, r1, 7; mad.wide.u32 d0, r1, 4, out; red.global.{operation} [d0], r0;
    """
    expected = reduce(reduce.reduce(source.reshape(-1, 8), dtype=source.dtype), source[:8])
    assert (run(body, threads=128, blocks=4, source=source, out=source[:8])["out"] == expected).all()


@pytest.mark.parametrize(
    ("operation", "dtype", "one"),
    [
        ("f32", np.float32, "1.0"),
        ("f64", np.float64, "1.0"),
        ("noftz.f16x2", np.float16, "r0"),
        ("v2.f32", np.float32, "{r1, r1}"),
    ],
)
def test_floating_point_reductions(operation, dtype, one):
    body = f"mov.b32 r0, 0x3C003C00; mov.f32 r1, 1.0; red.global.add.{operation} [out], {one};"
    result = run(body, threads=96, out=np.full(2, 0.5, dtype))["out"]
    assert result.tolist() == [96.5, 96.5 if "2." in operation or "x2" in operation else 0.5]


def test_an_atomic_counter_gives_each_thread_its_own_ticket():
    body = "st.shared.u32 [smem], 0; bar.sync 0; atom.shared.inc.u32 r0, [smem], 1000;" + store("r0")
    assert sorted(run(body, threads=96, shared=4, out=poisoned(96))["out"]) == list(range(96))


COPY = "mad.wide.u32 d0, tid, 16, source; mad.lo.u32 r4, tid, 16, smem; rem.u32 r5, tid, 17;"
READ_NEIGHBOUR = """
    xor.b32 r4, tid, 32; mad.lo.u32 r4, r4, 16, smem; ld.shared.v2.b64 {d1, d2}, [r4];
    xor.b32 r4, tid, 32; mad.wide.u32 d0, r4, 16, out; st.global.v2.b64 [d0], {d1, d2};
"""


@pytest.mark.parametrize(
    "handover",
    [
        "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;",
        "cp.async.wait_all; bar.sync 0;",
        "cp.async.mbarrier.arrive.noinc.shared.b64 [smem+1024];" + wait("smem+1024", 0),
        "cp.async.mbarrier.arrive.shared.b64 [smem+1024]; mbarrier.arrive.shared.b64 _, [smem+1024];"
        + wait("smem+1024", 0),
    ],
    ids=["group", "all", "mbarrier", "mbarrier that counts"],
)
def test_cp_async_fills_beyond_its_source_size_with_zeros(handover):
    start = "setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [smem+1024], 64; bar.sync 0;"
    body = start + COPY + "cp.async.cg.shared.global [r4], [d0], 16, r5;" + handover + READ_NEIGHBOUR
    source = WORDS.view(np.uint8)[:1024].reshape(64, 16)
    for result in runs(body, threads=64, shared=1032, source=source, out=poisoned((64, 16), np.uint8)):
        assert (result["out"] == source * (np.arange(16) < np.arange(64)[:, None] % 17)).all()
