"""Windows that are loaded or skipped, and gradients that a block sums before it sends them.

Results are the same either way, so each test also checks that the call went the way that it means to test.
"""

import numpy as np
import pytest
from support.deformable import (
    BACKWARD,
    LARGE_LEVELS,
    MIXED,
    PIPELINES,
    PORTABLE_BACKWARD,
    TMA,
    check,
    ones_at,
    operands_of,
    poison_unused,
    random_problem,
    run,
    sampling_arguments,
    ways,
)
from support.marks import full

import nbkern
from nbkern.emulator.instructions import tma

each_backward = ways(BACKWARD, if_full=[PORTABLE_BACKWARD])


@pytest.fixture
def assert_windows_from(device, monkeypatch):
    """Checks the (H, W) of the level of each window that was loaded. Only the emulator can tell."""
    loaded, make_box = [], tma.Box

    def noting(crew, lane, tensor, *rest):
        loaded.append((tensor.sizes[3], tensor.sizes[2]))
        return make_box(crew, lane, tensor, *rest)

    monkeypatch.setattr(tma, "Box", noting)

    def compare(levels):
        assert sorted(loaded) == (sorted(levels) if device == "emulator" else [])

    return compare


@ways(TMA)
@pytest.mark.parametrize("queries", [1, 7, 40])
def test_a_few_queries_get_their_windows(device, way, assert_windows_from, queries):
    check(device, way, random_problem(1, queries, 1, levels=LARGE_LEVELS, local=1.0, spread=1))
    assert_windows_from(LARGE_LEVELS)


@ways(TMA, if_full=[it for it in PIPELINES if it != TMA])
def test_a_window_that_would_serve_few_samples_is_skipped(device, way, assert_windows_from):
    """The stages of skipped windows hold nothing yet, or another level's pixels."""
    levels = ((70, 90), (5, 6), (90, 70), (4, 4), (2, 3))
    problem = random_problem(1, 50, 2, levels=levels, points=2)
    problem.locations[:, :, :, 1::3] = problem.locations[:, :, :, 1::3].clip(0.03, 0.97)
    problem.locations[:, :, :, 3] = 9
    assert all(poison_unused(problem))
    with nbkern.options(sms=1):
        check(device, way, problem)
    assert_windows_from(levels[1::3] * 2)


def holding_of(way, problem):
    """The first pixel that is summed in shared memory, and how many queries a block takes."""
    arguments = sampling_arguments(way, *operands_of(problem))
    return arguments["first_held"], arguments["teams"]["per_tile"]


@each_backward
@pytest.mark.parametrize(
    ("channels", "dtypes", "first_held"),
    [(200, MIXED, 9), full(202, MIXED, 10), full(200, np.float32, 9), full(100, np.float64, 9)],
)
def test_a_level_that_is_only_partly_held(device, way, channels, dtypes, first_held):
    """So many channels take several parts, the last one short, and leave room for the last levels alone."""
    way = PORTABLE_BACKWARD if dtypes is np.float64 else way
    problem = random_problem(1, 18, 1, channels, ((2, 3), (6, 7), (4, 4), (3, 2)), 1, dtypes)
    assert holding_of(way, problem)[0] == first_held
    check(device, way, problem)


@each_backward
@pytest.mark.parametrize(("queries", "turns"), [(100, 4), full(40, 2), full(150, 4), full(5, 1)])
def test_a_block_takes_several_turns(device, way, queries, turns):
    problem = random_problem(1, queries, 3, 40 if way == BACKWARD else 8, ((3, 4), (2, 2)), 1)
    with nbkern.options(sms=1):
        assert holding_of(way, problem) == (0, 32 * turns)
        check(device, way, problem)


@each_backward
def test_a_block_takes_no_more_turns_than_it_has_queries_for(device, way):
    with nbkern.options(sms=1):
        assert holding_of(way, random_problem(50, 5, 4, levels=[(2, 2)])) == (0, 32)


@each_backward
@pytest.mark.parametrize("upstream", [np.nan, np.inf])
def test_a_held_sum_that_is_not_finite_is_sent(device, way, upstream):
    """Loss scaling relies on seeing it."""
    problem = ones_at([(0.25, 0.5), (0.75, 0.5)], [(2, 4)])
    problem.grad_out[0, 0, 5] = upstream
    assert holding_of(way, problem)[0] == 0
    _, (grad_value, _, _) = run(device, way, problem)
    expected = np.full((2, 4, 32), 0.25)
    expected[:, :2, 5] = upstream
    np.testing.assert_array_equal(grad_value.reshape(expected.shape), expected)
