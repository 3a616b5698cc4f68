"""Sizes, dtypes, layouts, and where the samples lie."""

from dataclasses import replace

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, uninitialised
from support.checking import bfloat16
from support.deformable import (
    BACKWARD,
    GATHER,
    LARGE_LEVELS,
    LEVELS,
    MIXED,
    PIPELINES,
    PORTABLE_BACKWARD,
    TMA,
    assert_results,
    check,
    each_kind,
    every_way,
    every_way_if_full,
    forward_ways,
    operands_of,
    poison_unused,
    random_problem,
    run,
    sampling_arguments,
    unread_operands,
    ways,
)
from support.marks import full

import nbkern

NARROW = [(it, *others) for it in (np.float16, bfloat16) for others in [(it, it), (np.float32, it), (it, np.float32)]]
DTYPES = [MIXED, (bfloat16, np.float32, np.float32), *NARROW, (np.float32,) * 3]  # all that "tma" serves


def names_of(dtypes):
    return "-".join(np.dtype(it).name for it in dtypes)


@every_way
@pytest.mark.parametrize(("levels", "points"), [(1, 5), full(1, 1), full(3, 3), full(2, 4), full(3, 7), full(2, 33)])
def test_levels_and_points(device, way, levels, points):
    check(device, way, random_problem(levels=LEVELS[:levels], points=points))


@each_kind
@pytest.mark.parametrize(("batch", "queries", "heads"), [(1, 1, 1), full(3, 5, 3), full(1, 131, 1), full(5, 257, 8)])
def test_batches_queries_and_heads(device, way, batch, queries, heads):
    check(device, way, random_problem(batch, queries, heads, points=2))


@every_way_if_full
@pytest.mark.parametrize("local", [full(1.0), 0.7, full(0.0)], ids=["local", "mixed", "uniform"])
@pytest.mark.parametrize("queries", [150, full(None)], ids=["decoder", "encoder"])
def test_maps_larger_than_a_window(device, way, queries, local):
    check(device, way, random_problem(1, queries, levels=LARGE_LEVELS, points=2, local=local))


@every_way_if_full
def test_an_encoder_s_samples_cross_the_edges_of_windows(device, way):
    check(device, way, random_problem(1, None, 1, levels=((19, 37), (10, 19)), points=1, local=0.9, spread=4))


@each_kind
@pytest.mark.parametrize("queries", [30, full(None)], ids=["decoder", "encoder"])
@pytest.mark.parametrize(
    "levels", [((0, 4), (1, 5), (2, 0), (4, 1), (0, 0)), full(((1, 1),)), full(((1, 70), (70, 1)))], ids=str
)
def test_thin_and_empty_levels(device, way, levels, queries):
    check(device, way, random_problem(1, queries, 2, levels=levels, points=2, local=0.5))


@pytest.mark.full
@each_kind
def test_eight_levels_in_no_order(device, way):
    levels = ((2, 3), (6, 5), (1, 1), (4, 4), (3, 7), (2, 2), (5, 1), (3, 3))
    check(device, way, random_problem(1, None, 1, levels=levels, points=1, local=0.5))


@ways(GATHER, BACKWARD)
@pytest.mark.parametrize("count", [34, *map(full, (9, 32, 33, 70))])
def test_many_levels(device, way, count):
    """A warp's lanes hold the sizes of the first 32, and the others are read when their turn comes."""
    check(device, way, random_problem(1, 5, 1, levels=[(1 + at % 3, 1 + at % 4) for at in range(count)], points=1))


@pytest.mark.full
@ways(GATHER, BACKWARD, PORTABLE_BACKWARD)
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 12, 33, 130])
def test_channels_that_are_not_whole_loads(device, way, channels):
    if way == BACKWARD and channels % 2:  # no vector fits
        way = PORTABLE_BACKWARD
    check(device, way, random_problem(heads=3, channels=channels))


@pytest.mark.full
@each_kind
@pytest.mark.parametrize("dtypes", [MIXED, (np.float32,) * 3], ids=names_of)
@pytest.mark.parametrize("channels", [8, 16, 24, 40, 64, 72, 256, 264, 1032])
def test_channels(device, way, channels, dtypes):
    check(device, way, random_problem(2, 11, 3, channels, dtypes=dtypes, local=0.5))


@pytest.mark.parametrize(
    ("channels", "points", "team"),
    [(72, 2, (4, 16)), full(16, 4, (4, 4)), full(64, 4, (8, 8)), full(64, 6, (4, 16)), full(40, 1, (4, 16))],
    ids=str,
)
def test_a_team_suits_its_channels_and_points(device, channels, points, team):
    report, *_ = check(device, GATHER, random_problem(2, 11, 3, channels, points=points, local=0.5))
    assert (report.config.lanes, report.config.channels_per_lane) == team


@pytest.mark.full
@every_way
@pytest.mark.parametrize("dtypes", DTYPES[1:], ids=names_of)
def test_dtypes(device, way, dtypes):
    check(device, way, random_problem(queries=70, levels=LARGE_LEVELS, dtypes=dtypes, local=0.5))


@ways(GATHER, PORTABLE_BACKWARD)
@pytest.mark.parametrize("channels", [3, full(32)])
def test_float64_keeps_its_precision(device, way, channels):
    check(device, way, random_problem(channels=channels, dtypes=np.float64))


@each_kind
@pytest.mark.parametrize("layout", [it if it == "reversed" else full(it) for it in LAYOUTS[1:]])
def test_any_layout_of_all_operands(device, way, layout):
    problem = random_problem(queries=7)
    check(device, way, problem, layouts=dict.fromkeys([*vars(problem), "out"], layout))


@pytest.mark.full
@each_kind
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("name", ["value", "locations", "weights", "out"])
def test_any_layout_of_one_operand(device, way, name, layout):
    name = "grad_out" if name == "out" and not way.algorithm else name
    check(device, way, random_problem(queries=7), layouts={name: layout})


@each_kind
@pytest.mark.parametrize("axis", [0, *map(full, (1, 2, -1))])
def test_zero_strides(device, way, axis):
    problem = random_problem(queries=7)
    arrays = {name: x for name, x in vars(problem).items() if name != "levels"}
    problem = replace(problem, **{name: np.broadcast_to(x.take([0], axis), x.shape) for name, x in arrays.items()})
    if axis == -1:  # x = y could put a sample on a pixel's centre
        problem = replace(problem, locations=arrays["locations"])
    assert_results(way.call(*operands_of(problem)), problem)


@each_kind
def test_any_stride_on_an_axis_of_length_one(device, way):
    problem = random_problem(1, 7, 1, levels=LEVELS[:1], points=1)
    arrays = {name: x for name, x in vars(problem).items() if name != "levels"} | {"out": problem.grad_out}
    layouts = {name: np.where(np.equal(x.shape, 1), -12345, x.strides).tolist() for name, x in arrays.items()}
    check(device, way, problem, layouts={name: tuple(strides) for name, strides in layouts.items()})


@each_kind
def test_extra_memory_is_at_most_a_float32_value_gradient(device, way):
    problem = random_problem()
    report = way.explain(device, *operands_of(problem, nbkern.to_device))
    assert sum(report.scratch) <= (0 if way.algorithm else 4 * problem.value.size), report


@forward_ways
def test_out_may_be_the_value(device, way):
    problem = random_problem(queries=None, points=1)
    value, out_shape = Guarded.holding(problem.value), problem.grad_out.shape
    way.call(value.array, *operands_of(problem, nbkern.to_device)[1:], out=value.array.reshape(out_shape))
    assert_results([value.read().reshape(out_shape)], problem)


@pytest.mark.full
@forward_ways
@pytest.mark.parametrize(("name", "points"), [("locations", 8), ("weights", 16)])
def test_out_may_be_the_locations_or_weights(device, way, name, points):
    problem = random_problem(queries=70, levels=LEVELS[:2], points=points, dtypes=np.float16)
    there = replace(problem, **{name: nbkern.to_device(getattr(problem, name))})
    # Reversed, so that a query's result lands on what another has yet to read.
    out = getattr(there, name).reshape(problem.grad_out.shape)[:, ::-1]
    way.call(*operands_of(there), out=out)
    assert_results([nbkern.to_host(out)], problem)


@pytest.mark.full
@each_kind
def test_batches_that_start_beyond_2_to_the_31_elements(device, way):
    first = random_problem(queries=None, points=1)
    batch, pixels, width = first.grad_out.shape
    far = uninitialised((batch, pixels, width), (2**32 + 256, 2 * width, 2), np.float16)
    (way if way.algorithm else GATHER).call(*operands_of(first), out=far)
    near = np.stack([nbkern.to_host(far[at : at + 1])[0] for at in range(batch)])
    assert_results([near], first)
    second = replace(first, value=near.reshape(first.value.shape), grad_out=near)
    results = way.call(*operands_of(replace(second, value=far.reshape(first.value.shape), grad_out=far)))
    assert_results([nbkern.to_host(result) for result in results], second)


@pytest.mark.full
@pytest.mark.parametrize(("queries", "side_by_side"), [(2**27, 8), (2**28 + 5, 4), (2**29 + 5, 2)])
def test_the_teams_of_heads_side_by_side_are_counted_in_32_bits(device, queries, side_by_side):
    teams = sampling_arguments(GATHER, *unread_operands(1, queries, 8, 1))["teams"]
    assert teams["side_by_side"]["value"] == side_by_side


@each_kind
@pytest.mark.parametrize(
    "sizes",
    [
        *({name: 0} for name in ("batch", "queries", "heads", "channels", "points")),
        {"levels": ()},
        {"levels": [(0, 3)]},
    ],
    ids=str,
)
def test_empty_axes(device, way, sizes):
    problem = random_problem(**sizes)
    operands = operands_of(problem, nbkern.to_device)
    out = Guarded(problem.grad_out.shape, np.float16)
    results = way.call(*operands, **({"out": out.array} if way.algorithm else {}))
    assert_results([out.read()] if way.algorithm else [nbkern.to_host(result) for result in results], problem)


@each_kind
@pytest.mark.parametrize("kind", ["numpy", full("torch")])
def test_host_arrays_come_back_as_they_came(device, way, kind):
    problem = random_problem()
    operands = operands_of(problem, pytest.importorskip("torch").from_numpy if kind == "torch" else np.asfortranarray)
    way.explain(device, *operands)
    results = way.call(*operands)
    assert {type(result) for result in results} == {type(operands[0])}
    assert all(np.asarray(result).flags.c_contiguous for result in results)
    assert_results([np.asarray(result) for result in results], problem)


@ways(GATHER, if_full=[TMA])
def test_a_host_out_is_filled(device, way):
    problem = random_problem()
    out = Guarded(problem.grad_out.shape, np.float16, "stepped", on_host=True)
    assert way.call(*operands_of(problem), out=out.array)[0] is out.array
    assert_results([out.read()], problem)


@ways(*PIPELINES, if_full=[GATHER, BACKWARD])
@pytest.mark.parametrize("seeds", [2, full(20)])
def test_any_order_of_warps_and_copies(device, way, seeds):
    problem = random_problem(1, 9, 3, levels=((30, 35), (5, 6), (2, 3)), points=1, local=0.7)
    _, first = check(device, way, problem)
    for seed in range(1, seeds):
        with nbkern.options(seed=seed, sms=1):
            _, again = run(device, way, problem)
        if way.algorithm:
            np.testing.assert_array_equal(again[0], first[0])
        else:
            assert_results(again, problem, f"seed {seed}")


@pytest.mark.full
@ways(*PIPELINES)
@pytest.mark.parametrize("seed", range(20))
def test_any_order_in_an_encoder(device, way, seed):
    with nbkern.options(seed=seed, sms=2):
        check(device, way, random_problem(2, None, 1, levels=((19, 37), (10, 19), (5, 9)), local=0.9, seed=seed))


@pytest.mark.parametrize("seed", [seed if seed < 7 else full(seed) for seed in range(210)])
def test_random_calls(device, seed):
    rng = np.random.default_rng(seed)
    way = [GATHER, *PIPELINES, BACKWARD, PORTABLE_BACKWARD][seed % 7]
    dtypes, channels, layouts = MIXED, 32, ("contiguous", "contiguous", "padded", "reversed")
    if seed >= 21:
        dtypes, layouts = [MIXED, NARROW[3], DTYPES[-1]][rng.integers(3)], LAYOUTS
        channels = int(rng.choice([8 if way in PIPELINES else 6 if way == BACKWARD else 5, 32, 40]))
    is_encoder = rng.random() < 0.4
    levels = [tuple(rng.integers(1, 13 if is_encoder else 45, 2).tolist()) for _ in range(rng.integers(1, 5))]
    batch, queries, heads, points = rng.integers(1, [3, 70, 4, 6]).tolist()
    sampling = {"local": rng.choice([0, 0.8, 1]), "spread": rng.choice([0.5, 2, 6]), "seed": seed}
    problem = random_problem(
        batch, None if is_encoder else queries, heads, channels, levels, points, dtypes, **sampling
    )
    problem.locations[rng.random(problem.locations.shape) < 0.02] = rng.choice([np.nan, np.inf, -7])
    poison_unused(problem)
    with nbkern.options(seed=seed):
        check(device, way, problem, layouts={name: str(rng.choice(layouts)) for name in [*vars(problem), "out"]})
