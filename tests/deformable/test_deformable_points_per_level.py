"""Levels that differ in their numbers of points."""

import numpy as np
import pytest
from support.cards import compiled_for
from support.deformable import (
    BACKWARD,
    GATHER,
    LARGE_LEVELS,
    PIPELINES,
    PORTABLE_BACKWARD,
    TMA,
    Ragged,
    each_kind,
    operands_of,
    ways,
)
from support.marks import full

import nbkern
from nbkern.plan.card import H100


def small(counts, **sizes):
    return Ragged(counts, **{"batch": 1, "queries": 5, "heads": 1} | sizes)


@each_kind
@pytest.mark.parametrize("counts", [(3, 6, 3), (0, 5, 0), (9, 0, 4), full((4, 8, 1)), full((0, 0, 1))], ids=str)
def test_counts(device, way, counts):
    Ragged(counts, local=0.5).check(device, way)


@ways(TMA, if_full=[it for it in PIPELINES if it != TMA])
def test_windows_that_hold_a_part_of_a_level(device, way):
    Ragged((2, 5), batch=1, queries=40, heads=1, levels=LARGE_LEVELS, local=0.8).check(device, way)


@pytest.mark.full
@ways(GATHER, PORTABLE_BACKWARD)
@pytest.mark.parametrize(("dtypes", "channels"), [(np.float16, 3), (np.float32, 72), (np.float64, 8)])
def test_types_and_channels(device, way, dtypes, channels):
    small((3, 6, 1), dtypes=dtypes, channels=channels).check(device, way)


@each_kind
def test_a_point_reaches_only_its_own_level(device, way):
    """A round that ends one level fetches points of the next, here with NaN for weights, and no pixel to read."""
    ragged = small((1, 3, 2), levels=[(3, 4), (0, 0), (2, 2)])
    ragged.problem.locations[..., 1:4, :], ragged.problem.weights[..., 1:4] = 0.5, np.nan
    ragged.check(device, way)


@ways(GATHER, BACKWARD)
@pytest.mark.parametrize("levels", [8, 9, full(35)])
@pytest.mark.parametrize("form", [list, nbkern.to_device], ids=["listed", "on the device"])
def test_many_levels(device, way, levels, form):
    ragged = small([(3 * at + 1) % 7 for at in range(levels)], levels=[(1 + at % 3, 2) for at in range(levels)])
    ragged.check(device, way, levels=form(np.int32(ragged.problem.levels)))


@each_kind
@pytest.mark.parametrize("counts", [(3, 6, 1), (3, 3, 3)], ids=str)
@pytest.mark.parametrize("layout", ["padded", *map(full, ("fortran", "stepped", "reversed", "misaligned"))])
def test_layouts(device, way, counts, layout):
    small(counts, heads=2).check(device, way, layouts={"locations": layout, "weights": layout})


@each_kind
def test_one_kernel_serves_all_unequal_counts_and_the_usual_one_all_equal_ones(way):
    def kernels(problem, counts=None):
        _, images = compiled_for(H100, lambda: way.call(*operands_of(problem), points_per_level=counts))
        return [image.cubin for image in images if image.name.startswith("deformable")]

    first, second, equal = (kernels(small(it).problem, it) for it in ((3, 6, 3), (17, 0, 1), (5, 5, 5)))
    assert first == second != equal == kernels(small((2, 2, 2)).filled)


@each_kind
@pytest.mark.parametrize("form", [list, full(np.uint8)])
def test_a_repeated_call_sees_that_they_have_changed(device, way, form):
    counts = form([0, 0, 0])
    for changed in ((3, 6, 3), (4, 4, 4), (0, 11, 1)):
        counts[:], ragged = changed, small(changed)
        operands = operands_of(ragged.problem, nbkern.to_device)
        for _ in range(2):
            ragged.assert_results([nbkern.to_host(it) for it in way.call(*operands, points_per_level=counts)])


@each_kind
def test_no_points_at_all(device, way):
    problem = small((0, 0, 0)).problem
    results = way.call(*operands_of(problem), points_per_level=(0, 0, 0))
    like = [problem.grad_out] if way.algorithm else [problem.value, problem.locations, problem.weights]
    assert [it.shape for it in results] == [it.shape for it in like]
    assert not results[0].any()
