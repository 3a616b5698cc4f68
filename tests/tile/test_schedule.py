"""Division by multiplication is exact, and a schedule gives out every step of every tile once."""

import collections
import itertools

import numpy as np
import pytest
from support import direct
from support.arrays import Guarded
from support.kernels import Array, evaluate, spec_of

from nbkern.compiler import Kernel
from nbkern.plan.arithmetic import divisor
from nbkern.plan.block import BlockPlan, RolePlan
from nbkern.plan.dtypes import int32
from nbkern.plan.schedule import Division, Tiling
from nbkern.tile.divisor import Divisor
from nbkern.tile.schedule import PlannedSchedule
from nbkern.tile.threads import block_index, thread_index

TOP = 2**31 - 1
FIELDS = 9  # of a task, as the kernel writes it


def test_a_divisor_is_exact_up_to_the_largest_count(device):
    rng = np.random.default_rng(0)
    values = [1, 3, 7, TOP, *(2**n + d for n in (1, 16, 30) for d in (-1, 0, 1)), *(2 ** rng.uniform(1, 31, 50))]
    pairs = [
        (count, value)
        for value in map(int, values)
        for count in (0, value - 1, value, TOP // value * value - 1, TOP // value * value, TOP, int(rng.integers(TOP)))
    ]
    counts, values = np.int32(pairs).T
    fields = [np.uint32([divisor(value)[name] for _, value in pairs]) for name in ("multiplier", "shift")]
    got = evaluate(device, lambda count, *parts: Divisor(*parts).divide(count), counts, values, *fields)
    np.testing.assert_array_equal(got, np.divmod(counts, values))


def listing_kernel(tiling, most):
    def write(out, number, task):
        fields = *task.batch, task.row, task.column, task.first_step, task.steps, task.is_partial, task.slot
        for place, value in enumerate(fields):
            out.put((block_index() * most + number) * FIELDS + place, value)

    def listing(out, schedule):
        if thread_index() == 0:
            number = 0
            for task in schedule:
                write(out, min(number, most - 1), task)
                number += 1  # noqa: SIM113

    block = BlockPlan((RolePlan("worker", 1),), cluster=tiling.cluster)
    return Kernel(listing, block, {"out": Array(int32), "schedule": PlannedSchedule(tiling)})


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (2, 2)], ids=str)
def test_every_step_of_every_tile_is_taken_once(device, cluster):
    tiling, most, rng = Tiling(64, 32, 16, *cluster), 128, np.random.default_rng(sum(cluster))
    spec, shared = spec_of(listing_kernel(tiling, most)), 0
    for divide in [Division.by_tiles, Division.split_k, Division.stream_k] * 6:
        batch = tuple(rng.integers(1, 3, rng.integers(4)).tolist())
        shape = (*batch, int(rng.integers(1, 320)), int(rng.integers(1, 96)))
        division = divide(tiling.count(shape), int(rng.integers(1, 20)), int(rng.integers(1, 12)))
        blocks, shared = division.workers * tiling.cluster, shared + division.shared_patches
        out = Guarded((blocks * most, FIELDS), "int32")
        direct.launch(spec, blocks, out={"pointer": out.array}, schedule=division.argument(tiling, shape))

        taken, slots = collections.defaultdict(list), []
        for *place, first, steps, is_partial, slot in (task for task in out.read().tolist() if task[0] >= 0):
            assert steps > 0 and (is_partial or steps == division.steps), division
            taken[tuple(place)] += range(first, first + steps)
            slots += [slot] * is_partial
        down, across = tiling.patches(shape)
        rows, columns = range(0, down * cluster[0] * 64, 64), range(0, across * cluster[1] * 32, 32)
        places = itertools.product(*map(range, (*batch[::-1], 1, 1, 1)[:3]), rows, columns)
        expected = dict.fromkeys(places, list(range(division.steps)))  # noqa: RUF024
        assert {place: sorted(steps) for place, steps in taken.items()} == expected, (shape, division)
        assert len(set(slots)) == len(slots), division
        assert all(0 <= slot < division.partial_slots * tiling.cluster for slot in slots), division
    assert shared
