"""A small TMA and wgmma ring with one mistake at a time. Each report names the role, the pipeline and the stage."""

import numpy as np
import pytest
from emulator.harness import assert_reported, poisoned, runs, wait

from nbkern.plan.names import MbarrierName, Names, RegionName, RoleName

STEPS, STAGES, TILE = 6, 2, 2048
FULL, EMPTY = STAGES * TILE, STAGES * TILE + 8 * STAGES
NAMES = Names(
    roles=(RoleName("consumer", 0, 128), RoleName("producer", 128, 32)),
    regions=tuple(RegionName("x", stage * TILE, TILE, "ring", stage) for stage in range(STAGES)),
    mbarriers=tuple(
        MbarrierName(first + 8 * stage, "ring", stage, end)
        for first, end in ((FULL, "full"), (EMPTY, "empty"))
        for stage in range(STAGES)
    ),
)
# Step r10 uses the tile at r11 and the barriers at r12, in a lap whose parity is r13.
PLACE = "and.b32 r14, r10, 1; mad.lo.u32 r11, r14, 2048, smem; mad.lo.u32 r12, r14, 8, smem; bfe.u32 r13, r10, 1, 1;"
ACQUIRE, AWAIT = wait(f"r12+{EMPTY}", "r15"), wait(f"r12+{FULL}", "r13")
COMMIT, FINISH = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
RELEASE = f"@p0 mbarrier.arrive.shared.b64 _, [r12+{EMPTY}];"
# The sum over steps of x @ x[:8].T, for 64 x 16 tiles x. One thread releases a stage for the whole warpgroup.
KERNEL = f"""
    setp.eq.u32 p0, tid, 0; mov.u32 r10, 0;
    @p0 mbarrier.init.shared.b64 [smem+{FULL}], 1; @p0 mbarrier.init.shared.b64 [smem+{FULL + 8}], 1;
    @p0 mbarrier.init.shared.b64 [smem+{EMPTY}], 1; @p0 mbarrier.init.shared.b64 [smem+{EMPTY + 8}], 1;
    fence.proxy.async; bar.sync 0;
    setp.lt.u32 p1, tid, 128; @p1 bra CONSUME; setp.ne.u32 p1, tid, 128; @p1 exit;
PRODUCE:
    {PLACE} xor.b32 r15, r13, 1; {ACQUIRE}
    mbarrier.arrive.expect_tx.shared.b64 _, [r12+{FULL}], 2048; shl.b32 r16, r10, 6;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [r11], [map, {{0, r16}}], [r12+{FULL}];
    add.u32 r10, r10, 1; setp.lt.u32 p1, r10, {STEPS}; @p1 bra PRODUCE;
    exit;
CONSUME:
    {PLACE} {AWAIT}
    bfe.u32 r16, r11, 4, 14; mov.b64 d1, {{r16, 0xC0000010}}; setp.ne.u32 p2, r10, 0; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{r0, r1, r2, r3}}, d1, d1, p2, 1, 1, 0, 0;
    {COMMIT} {FINISH} {RELEASE}
    add.f32 r4, r0, 0f00000000; add.u32 r10, r10, 1; setp.lt.u32 p1, r10, {STEPS}; @p1 bra CONSUME;
    mad.wide.u32 d0, tid, 4, out; st.global.f32 [d0], r4;
"""
X = np.random.default_rng(0).integers(-4, 5, (STEPS * 64, 16)).astype(np.float16)
LAUNCH = {
    "threads": 160,
    "shared": EMPTY + 16,
    "names": NAMES,
    "maps": {"map": ("x", (64, 16), 32)},
    "x": X,
    "out": poisoned(128, np.float32),
}


@pytest.mark.usefixtures("device")
def test_the_correct_kernel_is_right_and_unreported():
    tiles, thread = X.astype(float).reshape(STEPS, 64, 16), np.arange(128)
    sums = np.einsum("smk,snk->mn", tiles, tiles[:, :8])
    for result in runs(KERNEL, seeds=20, **LAUNCH):
        assert (result["out"] == sums[thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2]).all()


STAGE = 'pipeline "ring", stage'
BUGS = {
    "producer's first phase": (
        "xor.b32 r15, r13, 1",
        "mov.b32 r15, r13",
        "deadlock",
        ["producer (block 0, thread 128): waiting on the empty barrier", f"{STAGE} 0", "phase 0"],
    ),
    "consumer's phase not flipped": (
        AWAIT,
        wait(f"r12+{FULL}", 0),
        ("phase", "deadlock"),
        ["consumer", f"full barrier of {STAGE}"],
    ),
    "too many bytes expected": (
        "], 2048;",
        "], 4096;",
        "deadlock",
        ["consumer (block 0, threads 0-127): waiting on the full barrier", "lacks 2048 of 4096 bytes"],
    ),
    "too few bytes expected": ("], 2048;", "], 1024;", "deadlock", ["1024 more than the 1024 expected"]),
    "arrival count": (
        f"[smem+{EMPTY + 8}], 1",
        f"[smem+{EMPTY + 8}], 4",
        "deadlock",
        [f"{STAGE} 1", "lacks 3 of 4 arrivals", "arrived in phase 0: consumer (block 0, thread 0)"],
    ),
    "no release": (RELEASE, "", "deadlock", ["empty barrier", "lacks 1 of 1 arrivals"]),
    "early release": (
        f"{FINISH} {RELEASE}",
        f"{RELEASE} {FINISH}",
        "race",
        ["refilled before it is released", "by producer", "read by consumer", STAGE, "empty barrier: phase"],
    ),
    "no wait for a full stage": (AWAIT, "", "race", ["by consumer", STAGE, "full barrier: phase"]),
    "no wait for an empty stage": (ACQUIRE, "", ("race", "barrier"), ["by producer", STAGE]),
    "no wait for the product": (
        f"{FINISH} {RELEASE}",
        "",
        "accumulator",
        ["reads an accumulator", "add.f32", "issued by consumer"],
    ),
    "no commit": (f"{COMMIT} {FINISH} {RELEASE}", FINISH, "accumulator", ["still in flight"]),
    "accumulator overwritten": (COMMIT, f"{COMMIT} mov.f32 r2, 0f00000000;", "accumulator", ["overwrites a register"]),
    "no wgmma.fence": ("wgmma.fence.sync.aligned;", "", "accumulator", ["Missing wgmma.fence"]),
    "wgmma.fence only once": (
        "wgmma.fence.sync.aligned;",
        "@p2 add.f32 r0, r0, r1; @!p2 wgmma.fence.sync.aligned;",
        "accumulator",
        ["Missing wgmma.fence"],
    ),
    "swizzle": ("0xC0000010", "0x00000008", "swizzle", ["no swizzle", "32-byte swizzle", f"{STAGE} 0"]),
    "store with no proxy fence": (
        "bfe.u32 r16, r11",
        "@p0 st.shared.u32 [r11], 0; bar.sync 1, 128; bfe.u32 r16, r11",
        "proxy",
        ["by consumer", f"{STAGE} 0"],
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug(name):
    right, wrong, kind, phrases = BUGS[name]
    assert KERNEL.count(right) == 1
    assert_reported(kind, phrases, KERNEL.replace(right, wrong), **LAUNCH)
