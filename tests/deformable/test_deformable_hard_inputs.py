"""Edges, NaN, and numbers that 16-bit arithmetic would lose."""

from dataclasses import replace

import numpy as np
import pytest
from support.deformable import (
    BACKWARD,
    GATHER,
    LARGE_LEVELS,
    PIPELINES,
    PORTABLE_BACKWARD,
    check,
    each_kind,
    every_way_if_full,
    forward_ways,
    ones_at,
    pixel_centres,
    poison_unused,
    random_problem,
    run,
    ways,
)
from support.marks import full


@ways(GATHER, *PIPELINES)
def test_a_map_of_four_pixels(device, way):
    problem = ones_at([(0.5, 0.5), (0.75, 0.25), (0, 0), (1, 1), (-0.125, 0.25), (-0.25, 0.25)], [(2, 2)])
    problem.value[0, :, 0] = [[1], [2], [3], [4]]
    _, (out,) = check(device, way, problem)
    assert out[0].T.tolist() == [[2.5, 2, 0.25, 1, 0.25, 0]] * 32


@ways(GATHER, if_full=PIPELINES)
def test_a_batch_of_154(device, way):
    problem = ones_at([(0.5, 0.5)], [(2, 2)], batch=154, points=4)
    problem.weights[...] = 0.25
    _, (out,) = check(device, way, problem)
    assert (out == 1).all()


@forward_ways
def test_a_pixel_s_centre_gives_that_pixel(device, way):
    problem = ones_at(pixel_centres([(8, 16)]), [(8, 16)], heads=2)
    problem = replace(problem, value=random_problem(1, levels=[(8, 16)]).value)
    _, (out,) = run(device, way, problem)
    np.testing.assert_array_equal(out, problem.value.reshape(out.shape))


@every_way_if_full
@pytest.mark.parametrize("queries", [40, full(None)], ids=["decoder", "encoder"])
def test_wild_locations_add_nothing_and_disturb_no_other_query(device, way, queries):
    problem = random_problem(1, queries, local=1.0)
    _, before = run(device, way, problem)
    wild = [1e20, np.nan, -1e20, np.inf, -np.inf, 3e38, 2**31 / 11, -(2**31) / 9, 2**32 / 11, 2**16 / 11]
    for at, location in enumerate(wild):
        problem.locations[0, 4 * at, :, :, at % 3, at % 2] = problem.locations[0, 4 * at + 1] = location
    poison_unused(problem)
    _, after = check(device, way, problem)
    others = np.arange(problem.weights.shape[1]) % 4 > 1
    for was, now in list(zip(before, after, strict=True))[-2:]:  # the results that have a query axis
        np.testing.assert_array_equal(now[0, others], was[0, others])
        assert not now[0, 1:40:4].any()


@every_way_if_full
@pytest.mark.parametrize("edge", ["left", full("right"), full("top"), "bottom"])
def test_nothing_comes_from_beyond_an_edge(device, way, edge):
    """In memory, what follows an edge is another row, level, batch entry or guard band. All of those hold NaN."""
    problem = random_problem(3, 12, 1, levels=((4, 5), (3, 4), (5, 3)), points=2)
    axis, is_far = edge in ("top", "bottom"), edge in ("right", "bottom")
    sides = np.array(problem.levels)[:, 1 - axis, None]
    beyond = np.random.default_rng(1).choice([-0.4, 0.1, 0.45, 0.55, 1.2], problem.weights.shape) / sides
    problem.locations[..., int(axis)] = 1 + beyond if is_far else -beyond
    problem.locations[1] = 5
    assert all(poison_unused(problem))
    check(device, way, problem)


@each_kind
def test_unused_pixels_of_a_window_may_hold_nan(device, way):
    problem = random_problem(1, 40, levels=LARGE_LEVELS, local=0.8)
    assert all(poison_unused(problem))
    check(device, way, problem)


@each_kind
@pytest.mark.parametrize("channels", [24, *map(full, (8, 40, 72))])
def test_threads_beyond_the_last_channel_bring_in_no_nan(device, way, channels):
    problem = random_problem(1, 9, channels=channels, levels=LARGE_LEVELS)
    assert all(poison_unused(problem)) and np.isnan(problem.value[0, 0]).all()
    check(device, way, problem)


@each_kind
@pytest.mark.parametrize("name", ["value", "weights"])
def test_a_nan_that_is_used_shows_and_stays_in_its_head(device, way, name):
    problem = ones_at([(0.4, 0.4)] * 5, [(2, 2)], heads=2)
    getattr(problem, name)[:, :, 0] = np.nan
    _, results = run(device, way, problem)
    by_head = results[0].reshape(1, 5, 2, 32) if way.algorithm else results[1]
    assert np.isnan(by_head[:, :, 0]).all() and np.isfinite(by_head[:, :, 1]).all()


@each_kind
def test_float32_locations_are_not_narrowed(device, way):
    check(device, way, random_problem(1, 30, 1, levels=[(2, 5000)]))  # float16 would miss by whole pixels


@forward_ways
@pytest.mark.parametrize(("value", "weight"), [(2.0**-14, 1e7), (3e4, 1e-9)])
def test_float32_weights_are_not_narrowed(device, way, value, weight):
    problem = ones_at([(0.4, 0.6)], [(2, 2)])
    problem.value[...], problem.weights[...] = value, weight
    _, (out,) = check(device, way, problem)
    np.testing.assert_allclose(out, value * weight, rtol=2e-3)


@forward_ways
def test_a_sum_may_pass_beyond_float16(device, way):
    problem = ones_at([(0.5, 0.5)], [(2, 2), (4, 4)], points=3)
    problem.value[...], problem.weights[...] = 60000, [[4, 4, 4], [-4, -4, -3]]
    _, (out,) = check(device, way, problem)
    assert (out == 60000).all()


@ways(BACKWARD, if_full=[PORTABLE_BACKWARD])
def test_the_value_gradient_is_summed_in_float32(device, way):
    problem = ones_at([(0.5, 0.5)] * 129, [(2, 2)], points=2)
    problem.weights[0, 0], problem.weights[0, 1:] = 4096, 2**-3  # a float16 sum would drop each small term
    _, (grad_value, _, _) = run(device, way, problem)
    assert (grad_value == 2048 + 8).all()
