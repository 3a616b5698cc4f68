"""Divergence, the warp's collective instructions, and barriers."""

import numpy as np
import pytest
from emulator.harness import poisoned, run, runs, store

pytestmark = pytest.mark.usefixtures("device")
THREADS = 96
TID, LANE = np.arange(THREADS), np.arange(THREADS) % 32


def results(body, threads=THREADS, **launch):
    """r0 of each thread, which must not depend on the seed."""
    first, *others = (it["out"] for it in runs(body + store("r0"), threads=threads, out=poisoned(threads), **launch))
    assert all((other == first).all() for other in others)
    return first


def test_each_thread_takes_its_own_path():
    def collatz_steps(n):
        return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)

    body = """
        add.u32 r1, tid, 1; mov.u32 r0, 0; bra TEST;
    ODD: mad.lo.u32 r1, r1, 3, 1; bra COUNT;
    STEP: and.b32 r2, r1, 1; setp.eq.u32 p0, r2, 1; @p0 bra ODD; shr.u32 r1, r1, 1;
    COUNT: add.u32 r0, r0, 1;
    TEST: setp.ne.u32 p0, r1, 1; @p0 bra STEP;
    """
    assert results(body, threads=70).tolist() == [collatz_steps(n) for n in range(1, 71)]


def test_a_branch_table():
    body = """
        rem.u32 r1, tid, 3; TABLE: .branchtargets A, B, C; brx.idx r1, TABLE;
    A: mov.u32 r0, 10; bra END; B: mov.u32 r0, 20; bra END; C: mov.u32 r0, 30; END:
    """
    assert (results(body) == TID % 3 * 10 + 10).all()


def test_inner_scopes_have_their_own_registers_and_labels():
    scope = (
        "{{ .reg .b32 r1; mov.u32 r1, {}; AGAIN: add.u32 r0, r0, 1; sub.u32 r1, r1, 1; "
        "setp.ne.u32 p0, r1, 0; @p0 bra AGAIN; }}"
    )
    body = (
        f"mov.u32 r0, 0; mov.u32 r1, 100; /* one; {{ */ {scope.format(3)} // two; "
        f"}}\n {scope.format(4)} add.u32 r0, r0, r1;"
    )
    assert (results(body) == 107).all()


def test_calls_local_memory_and_module_variables():
    module = """
        .const .align 4 .u32 table[4] = {5, 6, 7, 8};
        .func (.param .b32 result) pick(.param .b32 index) {
            .local .align 4 .b8 copy[16]; .reg .b32 a<5>; .reg .b64 at; .reg .pred big;
            ld.param.b32 a4, [index]; setp.gt.u32 big, a4, 3; @!big bra LOOK; st.param.b32 [result], 0; ret;
        LOOK:
            ld.const.u32 a0, [table]; ld.const.u32 a1, [table+4]; ld.const.u32 a2, [table+8];
            ld.const.u32 a3, [table+12];
            st.local.u32 [copy], a3; st.local.u32 [copy+4], a2; st.local.u32 [copy+8], a1; st.local.u32 [copy+12], a0;
            mov.u64 at, copy; cvta.local.u64 at, at; mad.wide.u32 at, a4, 4, at; ld.u32 a0, [at];
            st.param.b32 [result], a0; ret;
        }"""
    body = (
        "{ .param .b32 a; .param .b32 b; rem.u32 r1, tid, 5; st.param.b32 [a], r1; call (b), pick, (a); "
        "ld.param.b32 r0, [b]; }"
    )
    assert (results(body, module=module) == np.array([8, 7, 6, 5, 0])[TID % 5]).all()


@pytest.mark.parametrize(
    ("shuffle", "source"),
    [
        ("idx.b32 r0, tid, 5, 31", TID - LANE + 5),
        ("idx.b32 r0, tid, 3, 0x181f", TID - TID % 8 + 3),
        ("bfly.b32 r0, tid, 9, 31", TID ^ 9),
        ("up.b32 r0, tid, 2, 0", np.where(LANE >= 2, TID - 2, TID)),
        ("down.b32 r0, tid, 3, 0x101f", np.where(TID % 16 < 13, TID + 3, TID)),
    ],
)
def test_shuffles(shuffle, source):
    assert (results(f"shfl.sync.{shuffle}, -1;") == source).all()


def test_a_shuffle_waits_for_threads_that_are_behind():
    body = """
        mov.u32 r1, 0; LOOP: add.u32 r1, r1, 2; setp.le.u32 p0, r1, tid; @p0 bra LOOP;
        shfl.sync.bfly.b32 r0, r1, 31, 31, -1;
    """
    assert (results(body) == (TID ^ 31) // 2 * 2 + 2).all()


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("vote.sync.ballot.b32 r0, p0, -1", np.repeat([2**32 - 1, 255, 0], 32)),
        ("vote.sync.all.pred p1, p0, -1; selp.b32 r0, 1, 0, p1", TID < 32),
        ("vote.sync.any.pred p1, !p0, -1; selp.b32 r0, 1, 0, p1", TID >= 32),
        ("vote.sync.uni.pred p1, p0, -1; selp.b32 r0, 1, 0, p1", TID // 32 != 1),
        ("redux.sync.add.u32 r0, tid, -1", TID.reshape(3, 32).sum(1).repeat(32)),
        ("mov.u32 r0, 0; @p0 redux.sync.max.s32 r0, tid, r1", np.where(TID < 40, np.minimum(TID | 31, 39), 0)),
        ("shr.u32 r2, tid, 2; match.any.sync.b32 r0, r2, -1", 15 << LANE // 4 * 4),
        ("elect.sync _|p1, -1; selp.b32 r2, 1, 0, p1; redux.sync.add.u32 r0, r2, -1", 1),
        ("bar.red.popc.u32 r0, 0, p0", 40),
        ("bar.red.and.pred p1, 1, 96, p0; selp.b32 r0, 1, 0, p1", 0),
        ("barrier.red.or.pred p1, 0, p0; selp.b32 r0, 1, 0, p1", 1),
    ],
)
def test_votes_and_reductions(instruction, expected):
    assert (results(f"setp.lt.u32 p0, tid, 40; vote.sync.ballot.b32 r1, p0, -1; {instruction};") == expected).all()


def test_a_barrier_does_not_wait_for_threads_that_have_exited():
    body = f"""
        setp.ge.u32 p0, tid, 40; @p0 exit;
        mad.lo.u32 r1, tid, 4, smem; st.shared.u32 [r1], tid; bar.sync 0;
        sub.u32 r1, 39, tid; mad.lo.u32 r1, r1, 4, smem; ld.shared.u32 r0, [r1]; {store("r0")}
    """
    for result in runs(body, threads=THREADS, shared=160, out=poisoned(40)):
        assert (result["out"] == 39 - TID[:40]).all()


def test_warps_hand_over_through_named_barriers():
    body = """
        and.b32 r1, tid, 31; mad.lo.u32 r1, r1, 4, smem; mov.u32 r0, 0; mov.u32 r2, 0;
        setp.lt.u32 p0, tid, 32; @p0 bra TAKE;
    GIVE: add.u32 r2, r2, 1; st.shared.u32 [r1], r2; bar.arrive 1, 64; bar.sync 2, 64;
        setp.lt.u32 p1, r2, 10; @p1 bra GIVE;
        bra END;
    TAKE: bar.sync 1, 64; ld.shared.u32 r2, [r1]; bar.arrive 2, 64; add.u32 r0, r0, r2;
        setp.lt.u32 p1, r2, 10; @p1 bra TAKE;
    END:
    """
    assert results(body, threads=64, shared=128).tolist() == [55] * 32 + [0] * 32


def test_a_warp_barrier_joins_threads_at_different_instructions():
    body = """
        mad.lo.u32 r1, tid, 4, smem; xor.b32 r2, r1, 4; and.b32 r3, tid, 1; setp.eq.u32 p0, r3, 0; @p0 bra EVEN;
        st.shared.u32 [r1], tid; bar.warp.sync -1; ld.shared.u32 r0, [r2]; bra END;
    EVEN: add.u32 r3, tid, 100; st.shared.u32 [r1], r3; bar.warp.sync -1; ld.shared.u32 r0, [r2];
    END:
    """
    assert (results(body, shared=4 * THREADS) == (TID ^ 1) + 100 * (TID % 2)).all()


def test_threads_of_one_warp_take_turns_at_a_lock():
    body = """
    TRY: atom.acquire.gpu.global.cas.b32 r0, [lock], 0, 1; setp.ne.u32 p0, r0, 0; @p0 bra TRY;
        ld.global.u32 r1, [count]; add.u32 r1, r1, 1; st.global.u32 [count], r1; st.release.gpu.global.u32 [lock], 0;
    """
    for result in runs(body, threads=40, blocks=3, lock=np.zeros(1, np.uint32), count=np.zeros(1, np.uint32)):
        assert result["count"] == 120


def test_blocks_wait_for_each_other_through_global_memory():
    body = f"""
        mov.u32 r0, 0; setp.eq.u32 p0, block, 3; @p0 bra PASS;
        mad.wide.u32 d0, block, 4, flags;
    SPIN: nanosleep.u32 50; ld.acquire.gpu.global.u32 r1, [d0+4]; setp.eq.u32 p0, r1, 0; @p0 bra SPIN;
        mad.wide.u32 d0, block, 4, out; ld.global.u32 r0, [d0+4];
    PASS: add.u32 r0, r0, 7; {store("r0", index="block")}
        mad.wide.u32 d0, block, 4, flags; red.release.gpu.global.add.u32 [d0], 1;
    """
    for result in runs(body, threads=1, blocks=4, flags=np.zeros(4, np.uint32), out=poisoned(4)):
        assert result["out"].tolist() == [28, 21, 14, 7]


def test_a_long_loop_over_a_volatile_value_is_not_a_deadlock():
    body = (
        "mov.u32 r0, 0; LOOP: ld.volatile.global.u32 r1, [one]; add.u32 r0, r0, r1; "
        "setp.lt.u32 p0, r0, 1500; @p0 bra LOOP;"
    )
    assert (run(body + store("r0"), one=np.ones(1, np.uint32), out=poisoned(32))["out"] == 1500).all()


def test_atomics_that_change_nothing_while_a_loop_reads_on_are_not_a_deadlock():
    body = """
        mov.u32 r0, 0;
    LOOP: mad.wide.u32 d0, r0, 4, source; ld.global.u32 r1, [d0]; atom.global.max.u32 r2, [out], r1;
        add.u32 r0, r0, 1; setp.lt.u32 p0, r0, 4500; @p0 bra LOOP;
    """
    assert run(body, threads=1, source=np.arange(4500, 0, -1, np.uint32), out=np.zeros(1, np.uint32))["out"] == 4500


def test_registers_pass_between_warpgroups():
    body = """
        shr.u32 r1, tid, 7; shfl.sync.idx.b32 r1, r1, 0, 31, -1; setp.eq.u32 p0, r1, 0; @p0 bra GIVE;
        setmaxnreg.inc.sync.aligned.u32 232; mov.u32 r0, 232; bra END;
    GIVE: setmaxnreg.dec.sync.aligned.u32 40; mov.u32 r0, 40; END:
    """
    assert results(body, threads=384, directives=".maxntid 384 .minnctapersm 1").tolist() == [40] * 128 + [232] * 256
