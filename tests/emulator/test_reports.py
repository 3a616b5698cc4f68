"""Each kind of mistake, planted in a few lines of PTX, is reported under every seed. The mended kernel is not."""

import pickle

import numpy as np
import pytest
from emulator.harness import assert_reported, poisoned, reports, run, runs, store, wait

import nbkern
from nbkern.errors import KernelFault
from nbkern.plan.names import BarrierName, Names

ONE = np.ones(1, np.uint32)
OWN_WORD = "mad.lo.u32 r1, tid, 4, smem;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
INIT = "setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [smem], {};"
NEIGHBOUR = "mov.u32 r0, %cluster_ctarank; xor.b32 r0, r0, 1; mapa.shared::cluster.u32 r2, smem, r0;"
STORE_OUT = "cp.async.bulk.global.shared::cta.bulk_group [out], [smem], 128; cp.async.bulk.commit_group;"
COPY_IN = "mad.wide.u32 d0, tid, 4, out; cp.async.ca.shared.global [r1], [d0], 4; cp.async.commit_group;"
PAIR = {"blocks": 2, "cluster": 2}


@pytest.fixture(autouse=True)
def on_the_emulator():
    with nbkern.options(device="emulator", sms=2):
        yield


def launch(**changes):
    return {"threads": 64, "shared": 256, "out": np.zeros(64, np.uint32), **changes}


# The part in «» is what the faulty kernel lacks.
OMISSIONS = {
    "barrier between warps": (
        f"{OWN_WORD} st.shared.u32 [r1], tid; «bar.sync 0;» xor.b32 r1, r1, 128; ld.shared.u32 r0, [r1];",
        "race",
        ["another thread", "dynamic shared memory"],
        {},
    ),
    "barrier within a warp": (
        f"{OWN_WORD} st.shared.u32 [r1], tid; «bar.warp.sync -1;» xor.b32 r1, r1, 4; ld.shared.u32 r0, [r1];",
        "race",
        ["reads what another thread may still be writing"],
        {},
    ),
    "barrier before overwriting": (
        f"{OWN_WORD} xor.b32 r2, r1, 128; ld.shared.u32 r0, [r2]; «bar.sync 0;» st.shared.u32 [r1], tid;",
        "race",
        ["another thread"],
        {},
    ),
    "barrier after atomics": (
        "red.shared.add.u32 [smem], 1; «bar.sync 0;» ld.shared.u32 r0, [smem];",
        "race",
        ["red.shared.add.u32", "ld.shared.u32"],
        {},
    ),
    "guard on a store": (
        "setp.eq.u32 p0, tid, 0; «@p0» st.shared.u32 [smem], tid;",
        "race",
        ["another thread"],
        {},
    ),
    "acquire through global memory": (
        """setp.eq.u32 p0, tid, 0; setp.ne.u32 p1, tid, 32; @p0 st.shared.u32 [smem], 1;
        @p0 st.release.gpu.u32 [out], 1;
        @p1 exit; SPIN: ld.relaxed.gpu.u32 r0, [out]; setp.eq.u32 p0, r0, 0; @p0 bra SPIN;
        «fence.acq_rel.gpu;» ld.shared.u32 r0, [smem];""",
        "race",
        ["block 0, thread 32", "written by block 0, thread 0"],
        {},
    ),
    "release by way of another block": (
        """mad.lo.u32 r3, block, 64, tid; setp.eq.u32 p0, r3, 0; @p0 st.shared.u32 [smem], 1; «membar.gl;»
        @p0 st.volatile.u32 [out], 1; @p0 exit; and.b32 r4, tid, 31; setp.ne.u32 p0, r4, 0; @p0 exit;
        setp.eq.u32 p0, r3, 96; @p0 exit; setp.eq.u32 p1, block, 1; selp.b32 r5, 1, 2, p1;
        SPIN: ld.acquire.gpu.u32 r0, [out]; setp.ne.u32 p0, r0, r5; @p0 bra SPIN;
        @p1 st.release.gpu.u32 [out], 2; @!p1 ld.shared.u32 r0, [smem];""",
        "race",
        ["block 0, thread 32"],
        {"blocks": 2},
    ),
    "wait for cp.async": (
        f"{OWN_WORD} {COPY_IN} «cp.async.wait_group 0;» cp.async.wait_group 1; ld.shared.u32 r0, [r1];",
        "race",
        ["a cp.async may still be writing"],
        {},
    ),
    "barrier after cp.async": (
        f"{OWN_WORD} {COPY_IN} cp.async.wait_group 0; «bar.sync 0;» xor.b32 r1, r1, 128; ld.shared.u32 r0, [r1];",
        "race",
        ["cp.async"],
        {},
    ),
    "proxy fence": (
        f"""{OWN_WORD} st.shared.u32 [r1], tid; «fence.proxy.async;» bar.sync 0;
        setp.ne.u32 p0, tid, 63; @p0 exit; {STORE_OUT} cp.async.bulk.wait_group.read 0;""",
        "proxy",
        ["Missing proxy fence", "st.shared.u32"],
        {},
    ),
    "wait before reusing a store's buffer": (
        f"""setp.ne.u32 p0, tid, 0; @p0 bra REUSE; {STORE_OUT} «cp.async.bulk.wait_group.read 0;»
        REUSE: bar.sync 0; {OWN_WORD} st.shared.u32 [r1], tid; cp.async.bulk.wait_group 0;""",
        "race",
        ["a bulk store may still be reading"],
        {},
    ),
    "wait for a store before exit": (
        f"setp.ne.u32 p0, tid, 0; @p0 exit; {STORE_OUT} «cp.async.bulk.wait_group.read 0;»",
        "exit",
        ["exits while a bulk store may still be reading"],
        {},
    ),
    "wait for a load before exit": (
        f"""{INIT.format(1)} @!p0 exit; mbarrier.arrive.expect_tx.shared.b64 _, [smem], 128;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem+128], [out], 128, [smem];
        «{wait("smem", 0)}»""",
        "exit",
        ["exits while a TMA load may still be writing"],
        {},
    ),
    "cluster barrier after a remote load": (
        f"{CLUSTER_SYNC} {NEIGHBOUR} ld.shared::cluster.u32 r3, [r2]; «{CLUSTER_SYNC}»",
        "exit",
        ["a neighbour", "cluster barrier"],
        PAIR,
    ),
    "wait for a remote arrival": (
        f"""{INIT.format(1)} {CLUSTER_SYNC} {NEIGHBOUR} @p0 mbarrier.arrive.shared::cluster.b64 _, [r2];
        «{wait("smem", 0)}»""",
        "exit",
        ["a neighbour", "mbarrier.arrive"],
        PAIR,
    ),
    "barrier after mbarrier.init": (
        f"{INIT.format(64)} «bar.sync 0;» mbarrier.arrive.shared.b64 _, [smem];",
        "barrier",
        ["initialised"],
        {},
    ),
    "fence before a relaxed cluster barrier": (
        f"""{INIT.format(64)} «fence.mbarrier_init.release.cluster;»
        barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        mbarrier.arrive.shared.b64 _, [smem];""",
        "barrier",
        ["may not have been initialised"],
        PAIR,
    ),
    "arrival": (
        f"{INIT.format(2)} bar.sync 0; @p0 mbarrier.arrive.shared.b64 _, [smem]«, 2»; {wait('smem', 0)}",
        "deadlock",
        ["phase 0 (parity 0) lacks 1 of 2 arrivals", "arrived in phase 0: block 0, thread 0"],
        {},
    ),
    "arrival at a named barrier": (
        "setp.lt.u32 p0, tid, 32; @p0 bar.sync 3, 64; «@!p0 bar.arrive 3, 64;»",
        "deadlock",
        ['barrier 3 ("turn"), which lacks 32 of 64 threads', "threads 32-63: exited"],
        {"names": Names(barriers=(BarrierName(3, "turn"),))},
    ),
    "flag that a spin waits for": (
        """setp.eq.u32 p0, block, 1; «@p0 st.release.gpu.u32 [out], 1;» @p0 exit;
        SPIN: nanosleep.u32 20; ld.acquire.gpu.u32 r0, [out]; setp.eq.u32 p0, r0, 0; @p0 bra SPIN;""",
        "deadlock",
        ["for memory that nothing changes", "ld.acquire"],
        {"blocks": 2, "threads": 1},
    ),
    "step of a loop": (
        "mov.u32 r0, 0; LOOP: «add.u32 r0, r0, 1;» setp.lt.u32 p0, r0, 2000; @p0 bra LOOP;",
        "deadlock",
        ["a loop that changes nothing"],
        {},
    ),
    "registers to take": (
        """setp.lt.u32 p0, tid, 128; @p0 bra GIVE; setmaxnreg.inc.sync.aligned.u32 232; bra END;
        GIVE: «setmaxnreg.dec.sync.aligned.u32 40;» END: bar.sync 0;""",
        "deadlock",
        ["registers that no other warp gives up"],
        {"threads": 384, "directives": ".maxntid 384 .minnctapersm 1"},
    ),
}


@pytest.mark.parametrize("name", OMISSIONS)
def test_omission(name):
    body, kind, phrases, changes = OMISSIONS[name]
    before, rest = body.split("«")
    mend, after = rest.split("»")
    assert_reported(kind, phrases, before + after, **launch(**changes))
    assert len(list(runs(before + mend + after, seeds=6, **launch(**changes)))) == 6


MISTAKES = {
    "past the end": (store("tid", offset=4), "bounds", ["byte 256 of an allocation of 256 bytes", "thread 63"]),
    "before the start": ("ld.global.u32 r0, [out+-4];", "bounds", ["reads 4 bytes", "byte -4 of an allocation"]),
    "uninitialised pointer": ("ld.global.u32 r0, [d5];", "alignment", ["0xffffffffffffffff"]),
    "null pointer": ("mov.u64 d0, 0; st.u32 [d0], 1;", "bounds", ["in no allocation"]),
    "store to a parameter": ("st.u32 [parameters], 1;", "bounds", ["the kernel's parameters"]),
    "past shared memory": (
        f"{OWN_WORD} ld.shared.u32 r0, [r1+4];",
        "bounds",
        ["byte 256 of dynamic shared memory", "thread 63"],
    ),
    "offset used as an address": ("mov.u32 r1, 16; ld.shared.u32 r0, [r1];", "bounds", ["dynamic shared memory"]),
    "past local memory": (
        ".local .align 4 .b8 own[8]; mov.u64 d0, own; ld.local.u32 r0, [d0+8];",
        "bounds",
        ["local memory"],
    ),
    "rank beyond the cluster": (
        "mapa.shared::cluster.u32 r1, smem, 1; ld.shared::cluster.u32 r0, [r1];",
        "bounds",
        ["its cluster"],
    ),
    "misaligned vector": (
        "mad.wide.u32 d0, tid, 4, out; ld.global.v2.u32 {r0, r1}, [d0];",
        "alignment",
        ["multiple of 8"],
    ),
    "misaligned mbarrier": ("mbarrier.init.shared.b64 [smem+4], 1;", "alignment", ["mbarrier"]),
    "overwritten mbarrier": (
        INIT.format(1) + "@p0 st.shared.u32 [smem], 0; @p0 mbarrier.arrive.shared.b64 _, [smem];",
        "barrier",
        ["overwritten"],
    ),
    "too many arrivals": (
        INIT.format(1) + "@p0 mbarrier.arrive.shared.b64 _, [smem], 2;",
        "barrier",
        ["Too many arrivals"],
    ),
    "counts that differ": (
        "setp.lt.u32 p0, tid, 32; selp.b32 r0, 64, 96, p0; bar.sync 1, r0;",
        "barrier",
        ["disagree"],
    ),
    "cluster wait with no arrival": ("barrier.cluster.wait;", "barrier", ["without having arrived"]),
    "shuffle that half a warp skips": (
        "setp.lt.u32 p0, tid, 16; @p0 shfl.sync.idx.b32 r0, tid, 0, 31, -1; bar.sync 0;",
        "deadlock",
        ["threads 0-15: waiting for the rest of the warp"],
    ),
    "thread outside its mask": ("bar.warp.sync 0xffff;", "operand", ["member mask"]),
    "bytes that are no tensor map": (
        "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [out, {0}], [smem];",
        "operand",
        ["not a tensor map"],
    ),
    "trap": ("setp.eq.u32 p0, tid, 37; @p0 trap;", "trap", ["thread 37"]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    body, kind, phrases = MISTAKES[name]
    assert_reported(kind, phrases, body, **launch())


@pytest.mark.parametrize(
    ("operands", "kind", "phrase"),
    [
        ("[map, {1}], [smem]", "alignment", "corner"),
        ("[map, {0}], [smem+16]", "alignment", "128"),
        ("[map, {-4}], [smem]", "bounds", "negative"),
        ("[map, {0}], [smem+256]", "bounds", "shared memory"),
    ],
)
def test_a_tma_store_that_hardware_refuses(operands, kind, phrase):
    body = f"cp.async.bulk.tensor.1d.global.shared::cta.bulk_group {operands};"
    assert_reported(kind, [phrase], body, **launch(threads=1, maps={"map": ("out", (8,), 0)}))


def test_a_wait_for_a_block_that_cannot_start_is_a_deadlock():
    body = "red.release.gpu.add.u32 [out], 1; SPIN: ld.acquire.gpu.u32 r0, [out]; setp.lt.u32 p0, r0, 3; @p0 bra SPIN;"
    assert run(body, **launch(threads=1, blocks=3, shared=100_000))["out"][0] == 3
    assert_reported("deadlock", ["holds only 2 at a time: 1."], body, **launch(threads=1, blocks=3, shared=200_000))


def test_a_wait_with_a_timeout_is_still_reported_as_a_deadlock():
    body = f"""
        {INIT.format(1)} bar.sync 0; mov.u64 d0, %globaltimer; add.u64 d0, d0, 1000000000;
    AGAIN: mbarrier.try_wait.parity.shared.b64 p1, [smem], 0; mov.u64 d1, %globaltimer; setp.lt.and.u64 p1, d1, d0, !p1;
        @p1 bra AGAIN;
    """
    assert_reported("deadlock", ["lacks 1 of 1 arrivals"], body, **launch())


def test_a_look_at_an_mbarrier_that_does_not_wait_is_no_deadlock():
    body = INIT.format(1) + "bar.sync 0; mbarrier.try_wait.parity.shared.b64 p1, [smem], 0; selp.b32 r0, 1, 2, p1;"
    assert (run(body + store("r0"), **launch())["out"] == 2).all()


def test_threads_may_store_the_same_value_and_neighbouring_bytes():
    body = (
        "st.shared.u32 [smem+64], 5; add.u32 r1, smem, tid; st.shared.u8 [r1], tid; bar.sync 0; "
        "ld.shared.u32 r0, [smem];"
    )
    for result in runs(body + store("r0"), **launch()):
        assert (result["out"] == 0x03020100).all()


def test_fresh_registers_and_shared_memory_are_poisoned():
    body = "ld.shared.u32 r0, [smem];" + store("r0") + store("r9", offset=128)
    assert np.isnan(run(body, **launch(threads=32))["out"].view(np.float32)).all()


def test_the_seed_fixes_the_order_of_threads():
    body = "atom.global.add.u32 r0, [counter], 1; mad.lo.u32 r1, block, 64, tid;" + store("r0", index="r1")
    first, again = (
        [it["out"].tobytes() for it in runs(body, **launch(blocks=4, counter=ONE, out=poisoned(256)))] for _ in "12"
    )
    assert first == again
    assert len(set(first)) == len(first)


def test_a_bulk_store_lands_at_any_moment_until_it_is_waited_for():
    def seen(wait_for_it):
        body = (
            f"{STORE_OUT} {wait_for_it} {'add.u32 r1, r1, 1;' * 30} ld.global.u32 r0, [out]; "
            "st.global.u32 [out+128], r0;"
        )
        return {int(it["out"][32]) for it in runs(body + "cp.async.bulk.wait_group 0;", seeds=30, **launch(threads=1))}

    assert seen("cp.async.bulk.wait_group.read 0;") == {0, 2**32 - 1}
    assert seen("cp.async.bulk.wait_group 0;") == {2**32 - 1}


def test_a_report_quotes_the_kernels_line_and_the_innermost(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("def kernel():\n    outer()\ndef outer():\n    inner()\ndef inner():\n    raise Oops\n")
    module = f'.file 1 "{source}"\n.section .debug_str {{\nNAME: .b8 102, 0\n}}'
    body = """
        .loc 1 2 5
        .loc 1 4 5, function_name NAME, inlined_at 1 2 5
        .loc 1 6 5, function_name NAME, inlined_at 1 4 5
        trap;
    """
    (fault,) = reports(body, seeds=1, module=module)
    assert f"at {source}:2: outer()\n    in {source}:6: raise Oops\n" in str(fault)
    assert isinstance(fault, KernelFault)
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)
