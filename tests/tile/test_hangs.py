"""A planted hang gets a message that names the pipeline, the stage and the phase, and the next call works."""

import re

import numpy as np
import pytest
from support import direct
from support.arrays import Guarded
from support.checking import PATHS, check_shape
from support.fusion import PING_PONG
from support.kernels import Array, ptx_of, spec_of

import nbkern
from nbkern.compiler import Kernel, Parameter
from nbkern.errors import KernelFault
from nbkern.plan.block import BlockPlan, PipelinePlan, RolePlan
from nbkern.plan.dtypes import int32
from nbkern.tile.block import PlannedBlock
from nbkern.tile.threads import block_index

STEPS, BLOCKS, NEVER = 6, 4, -1


def forgetful_kernel(cluster):
    roles = RolePlan("consumer", 1), RolePlan("producer", 1)
    block = PlannedBlock(BlockPlan(roles, (PipelinePlan("tokens", 2, (), 1, multicast=cluster > 1),), cluster=cluster))
    producer, consumer, ring = block.role("producer"), block.role("consumer"), block.pipeline("tokens")

    def forgetful(out, no_commit, no_release):
        block.enter()
        if producer.is_mine:
            if producer.is_leader:
                for step in range(STEPS):
                    empty = ring.acquire()
                    if step == no_commit:
                        break
                    empty.commit()
                ring.close()
        else:
            for step in range(STEPS):
                stage = ring.wait()
                if step != no_release:
                    stage.release()
            if consumer.is_leader:
                out.put(block_index(), STEPS)

    steps = {"no_commit": Parameter(int32), "no_release": Parameter(int32)}
    return Kernel(forgetful, block.plan, {"out": Array(int32), **steps})


def run(spec, no_commit=NEVER, no_release=NEVER):
    out = Guarded((BLOCKS,), "int32")
    direct.launch(spec, BLOCKS, out={"pointer": out.array}, no_commit=no_commit, no_release=no_release)
    return out.read()


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize(
    ("mistake", "role", "state", "phase", "call"),
    [({"no_commit": 3}, "consumer", "full", 1, "wait"), ({"no_release": 1}, "producer", "empty", 0, "acquire")],
    ids=["commit", "release"],
)
def test_a_planted_hang_is_named(device, cluster, mistake, role, state, phase, call):
    spec = spec_of(forgetful_kernel(cluster))
    with open(__file__) as source:
        line = next(number for number, text in enumerate(source, 1) if text.endswith(f" = ring.{call}()\n"))
    with nbkern.options(debug=True):
        with pytest.raises(KernelFault) as caught:
            run(spec, **mistake)
        message = {
            "gpu": rf"{role}: waits for stage 1 of pipeline 'tokens' to be {state} \(phase {phase}\) at \S*",
            "emulator": rf'{role} .* {state} barrier of pipeline "tokens", stage 1.*\n +phase {phase} .*(\n    .*)+?',
        }[device]
        assert re.search(rf"{message}test_hangs\.py:{line}\b", str(caught.value)), str(caught.value)
        np.testing.assert_array_equal(run(spec), [STEPS] * BLOCKS)


def test_the_emulator_needs_no_debug_option():
    with nbkern.options(device="emulator"), pytest.raises(KernelFault, match=r'(?s)Deadlock.*pipeline "tokens"'):
        run(spec_of(forgetful_kernel(1)), no_release=1)


def test_only_a_debug_kernel_reads_the_timer():
    kernel = forgetful_kernel(1)
    assert "globaltimer" in ptx_of(kernel, debug=True)
    assert "globaltimer" not in ptx_of(kernel)


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_debug_gemm_is_right(device, path):
    with nbkern.options(debug=True, arch=path):
        check_shape(device, (200, 264, 328), path=path)


@pytest.mark.full
def test_a_debug_gemm_in_clusters_is_right(device):
    with nbkern.options(debug=True, arch="sm90"):
        check_shape(device, PING_PONG.sizes, path="sm90", config=PING_PONG.config)
