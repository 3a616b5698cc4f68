"""What would race or give garbage does not compile, and a block that cannot run is not planned."""

import pytest
from support.kernels import assert_refused

from nbkern.plan.block import BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import bfloat16, float16
from nbkern.plan.tiles import Sharing, Tile, TmaAccess
from nbkern.tile.block import PlannedBlock
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.wgmma import Wgmma

A, B = Tile(64, 32, float16), Tile(32, 128, float16)
GROUP = (RolePlan("worker", 4),)
RING = PipelinePlan("operands", 2, (("a", A), ("b", B), ("other", Tile(32, 128, bfloat16))), 4)
block = PlannedBlock(BlockPlan(GROUP, (RING,), (ScratchPlan("result", Tile(16, 64, float16), 4),)))
NAMES = {"ring": block.pipeline("operands"), "mma": Wgmma(64, 128, 1), "result": block.scratch("result")}
PARAMETERS = {"a": GlobalTiles.describe(TmaAccess(A)), "shared_a": GlobalTiles.describe(TmaAccess(A, Sharing(2)))}

MISTAKES = {
    "result[0].store(mma.start(ring))": "call its wait",
    "mma.start(ring).registers": "call its wait",
    "mma.start(ring)._sums": "private to the record",
    "s = ring.acquire(); mma.issue(s.a, s.b, mma.start(ring))": "a stage that ring.wait",
    "ring.acquire().release()": "has no release; it holds a, b, other",
    "ring.wait().a.load(a, (0, 0, 0), 0, 0)": "'SharedTile' object has no attribute 'load'",
    "ring.wait().c": "pipeline 'operands' has no c",
    "s = ring.wait(); mma.issue(s.b, s.a, mma.start(ring))": "a product of 64 x 128 cannot be made from",
    "s = ring.wait(); mma.issue(s.a, s.other, mma.start(ring))": "cannot be made from .*bfloat16",
    "ring.acquire().b.load(a, (0, 0, 0), 0, 0)": "described for .*rows=64.* holds .*rows=32",
    "ring.acquire().a.load(shared_a, (0, 0, 0), 0, 0)": "must be a multicast one",
    "result[0].store(mma.start(ring).wait())": "cannot take a float32 fragment",
    "mma.start(ring).wait().columns(4, 8)": "not whole atoms",
}


@pytest.mark.parametrize(("statement", "reason"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_misuse_is_reported_at_its_line(tmp_path, statement, reason):
    assert_refused(tmp_path, statement, reason, NAMES, PARAMETERS)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({"roles": ()}, "1 to 1024 threads, not 0"),
        ({"roles": (RolePlan("worker", 33),)}, "1 to 1024 threads, not 1056"),
        ({"cluster": 0}, "1 to 8 blocks"),
        ({"cluster": 9}, "1 to 8 blocks"),
        ({"pipelines": (RING,), "scratch": (ScratchPlan("operands", A, 1),)}, "different names"),
        ({"pipelines": (PipelinePlan("ring", 0, (), 4),)}, "'ring' needs a stage or more"),
        ({"roles": (RolePlan("a", 4, 232), RolePlan("b", 4))}, "every role must be whole warpgroups"),
        ({"roles": (RolePlan("a", 4, 232), RolePlan("b", 1, 40))}, "every role must be whole warpgroups"),
        ({"roles": (RolePlan("a", 4, 100), RolePlan("b", 4, 40))}, "a multiple of 8"),
        ({"roles": (RolePlan("a", 8, 240), RolePlan("b", 4, 40))}, "ask for 66560 registers of 64512"),
    ],
)
def test_a_block_that_cannot_run_is_refused(plan, reason):
    with pytest.raises(ValueError, match=reason):
        BlockPlan(**{"roles": GROUP, **plan})
