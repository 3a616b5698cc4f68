"""Runs deformable attention and its backward pass between guard bands, and judges them against float64."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

import nbkern
from nbkern.ops.builder import ProgramBuilder
from support.arrays import Guarded, place_of, uninitialised
from support.attention_reference import mismatch
from support.checking import random_array
from support.deformable_reference import Problem, corners, reference, reference_gradients, sides_of
from support.marks import full

LEVELS = ((9, 11), (5, 6), (2, 3))
LARGE_LEVELS = ((40, 50), (20, 25))  # larger than a window
MIXED = (np.float16, np.float32, np.float32)  # the dtypes of the values, locations and weights
KINK_DISTANCE = 2**-9  # in pixels


@dataclass(frozen=True)
class Way:
    """A kernel, and how to ask for it. One with no algorithm is the backward pass."""

    path: str
    algorithm: str | None = None
    stages: int | None = None

    def __str__(self):
        return f"{self.algorithm}{self.stages or ''}" if self.algorithm else f"backward-{self.path}"

    @property
    def keywords(self):
        return {"algorithm": self.algorithm, "stages": self.stages} if self.algorithm else {}

    @property
    def arch(self):
        return "auto" if self.algorithm else self.path

    def call(self, value, levels, locations, weights, grad_out, **keywords):
        """Gives a tuple: the result, or the three gradients."""
        operands = value, levels, locations, weights
        with nbkern.options(arch=self.arch):
            if self.algorithm:
                return (nbkern.deformable_attention(*operands, **self.keywords, **keywords),)
            return nbkern.deformable_attention_backward(grad_out, *operands, **keywords)

    def explain(self, device, *operands, **keywords):
        """Checks that the call would go this way."""
        report = nbkern.explain(self.call, *operands, **keywords)
        assert report.device == device
        if report.launches:
            assert report.path == self.path, report
            assert not self.algorithm or (report.config.algorithm, report.config.stages) == (*self.keywords.values(),)
        return report


GATHER, BACKWARD, PORTABLE_BACKWARD = Way("portable", "gather"), Way("sm90"), Way("portable")
PIPELINES = [Way("sm90", "tma", stages) for stages in (1, 2, 3, 4)]
TMA = PIPELINES[1]


def ways(*usual, if_full=()):
    return pytest.mark.parametrize("way", [*usual, *map(full, if_full)], ids=str)


every_way = ways(GATHER, *PIPELINES, BACKWARD, PORTABLE_BACKWARD)
every_way_if_full = ways(GATHER, TMA, BACKWARD, if_full=[*(it for it in PIPELINES if it != TMA), PORTABLE_BACKWARD])
each_kind = ways(GATHER, TMA, BACKWARD, if_full=[PORTABLE_BACKWARD])
forward_ways = ways(GATHER, TMA)


def random_problem(batch=2, queries=21, heads=2, channels=32, levels=LEVELS, points=3, dtypes=MIXED, **sampling):
    """With `queries=None` they are the pyramid's pixels. `sampling` goes to `random_locations`."""
    rng = np.random.default_rng(sampling.pop("seed", 0))
    pixels = int(sides_of(levels).prod(-1).sum())
    shape = (batch, pixels if queries is None else queries, heads, len(levels), points)
    value_type, locations_type, weights_type = dtypes if isinstance(dtypes, tuple) else (dtypes,) * 3
    return Problem(
        value=random_array(rng, (batch, pixels, heads, channels), value_type),
        levels=tuple(levels),
        locations=random_locations(rng, shape, levels, locations_type, **sampling),
        weights=random_array(rng, shape, weights_type),
        grad_out=random_array(rng, (*shape[:2], heads * channels), value_type),
    )


def ones_at(locations, levels, **sizes):
    """A query with one sample at each location, and ones for everything else."""
    problem = random_problem(**{"batch": 1, "heads": 1, "points": 1} | sizes, queries=len(locations), levels=levels)
    problem.locations[...] = np.reshape(locations, (-1, 1, 1, 1, 2))
    problem.value[...] = problem.weights[...] = problem.grad_out[...] = 1
    return problem


def random_locations(rng, shape, levels, dtype, *, local=0.0, spread=2.0):
    """A share, `local`, lie within about `spread` pixels of their query. The rest are anywhere on or near the map."""
    sides = np.maximum(sides_of(levels), 1)
    homes = pixel_centres(levels)
    if len(homes) != shape[1]:  # then consecutive queries are neighbours
        homes = np.linspace(rng.random(2), rng.random(2), shape[1])
    near = homes[:, None, None, None] + spread * rng.standard_normal((*shape, 2)) / sides
    anywhere = rng.uniform(-1.5, sides + 1.5, (*shape, 2)) / sides
    locations = np.where(rng.random((*shape, 1)) < local, near, anywhere).astype(dtype)
    # A location's gradient jumps at each pixel's centre, where float32 and float64 could take different sides.
    while (on_kink := np.abs(locations.astype(np.float64) * sides % 1 - 0.5) < KINK_DISTANCE).any():
        locations = np.where(on_kink, locations + rng.uniform(-1, 1, locations.shape) / sides, locations).astype(dtype)
    return locations


def pixel_centres(levels):
    """(pixels, 2), as locations."""
    centres = [((x + 0.5) / w, (y + 0.5) / h) for h, w in levels for y, x in np.ndindex(h, w)]
    return np.reshape(centres, (-1, 2))


def poison_unused(problem):
    """Puts NaN in the pixels that no sample touches and the weights of samples that touch none. Gives their numbers."""
    unused, astray = np.ones(problem.value.shape[:3], bool), np.ones(problem.weights.shape, bool)
    for corner in corners(problem):
        unused[corner.index] = False
        astray &= ~corner.inside
    problem.value[unused] = problem.weights[astray] = np.nan
    return int(unused.sum()), int(astray.sum())


def operands_of(problem, move=lambda array: array):
    """In the order that `Way.call` takes them."""
    return [x if name == "levels" else move(x) for name, x in vars(problem).items()]


def sampling_arguments(way, *operands):
    """What the call would pass to its kernel. Nothing is run."""
    with mock.patch.object(ProgramBuilder, "launch", autospec=True, side_effect=ProgramBuilder.launch) as launch:
        nbkern.explain(way.call, *operands)
    (arguments,) = (call.args[4] for call in launch.call_args_list if call.args[1].startswith("deformable"))
    return arguments


def unread_operands(batch, queries, heads, channels):
    """For a call that is too large to run: one pixel, one point, and arrays that repeat one element."""
    samples = (batch, queries, heads, 1, 1)
    shapes = (batch, 1, heads, channels), (*samples, 2), samples, (batch, queries, heads * channels)
    value, *others = (
        uninitialised(shape, (0,) * len(shape), it) for shape, it in zip(shapes, (*MIXED, MIXED[0]), strict=True)
    )
    return value, [(1, 1)], *others


def assert_results(results, problem, context=""):
    """`results` are the result alone, or the three gradients."""
    sample = ("query", "head", "level", "point")
    names = {"out": (problem.value, ("query", "column"))}
    if len(results) > 1:
        names = {
            "grad_value": (problem.value, ("pixel", "head", "channel")),
            "grad_locations": (problem.locations, (*sample, "axis")),
            "grad_weights": (problem.weights, sample),
        }
    expected = reference_gradients(problem) if len(results) > 1 else [reference(problem)]
    faults = []
    for (name, (like, axes)), got, right in zip(names.items(), results, expected, strict=True):
        assert got.dtype == like.dtype, name
        faults.append(mismatch(name, got, right.exact, right.bound, axes))
    if any(faults):
        pytest.fail("\n".join([*filter(None, faults), str(problem), str(context)]), pytrace=False)


def run(device, way, problem, *, layouts=None, levels=None, **keywords):
    """Gives `explain`'s report and the results. `layouts` go by the problem's names, and "out".

    `levels` stands in for the problem's, in another form.
    """
    layouts = dict.fromkeys([*vars(problem), "out"], "contiguous") | (layouts or {})
    inputs = {name: Guarded.holding(x, layouts[name]) for name, x in vars(problem).items() if name != "levels"}
    operands = [guarded.array for guarded in inputs.values()]
    operands.insert(1, problem.levels if levels is None else levels)
    out = Guarded(problem.grad_out.shape, problem.value.dtype, layouts["out"])
    keywords |= {"out": out.array} if way.algorithm else {}
    report = way.explain(device, *operands, **keywords)
    results = way.call(*operands, **keywords)
    assert {place_of(result) for result in results} == {device}
    for guarded in inputs.values():
        guarded.assert_untouched()
    if way.algorithm:
        assert results[0] is out.array
        return report, (out.read(),)
    return report, tuple(map(nbkern.to_host, results))


def check(device, way, problem, **keywords):
    """`run`, judged."""
    report, results = run(device, way, problem, **keywords)
    assert_results(results, problem, report)
    return report, results


class Ragged:
    """A problem for `points_per_level`. It is judged as one in which each level is filled up with points at NaN."""

    def __init__(self, counts, **sizes):
        self.counts, self._exists = counts, np.arange(max(counts)) < np.reshape(counts, (-1, 1))
        self.filled = filled = random_problem(points=max(counts), **sizes)
        filled.locations[:, :, :, ~self._exists] = np.nan
        locations, weights = (
            np.ascontiguousarray(x[:, :, :, self._exists]) for x in (filled.locations, filled.weights)
        )
        self.problem = replace(filled, locations=locations, weights=weights)

    def assert_results(self, results, context=""):
        first, *of_points = results
        assert_results([first, *map(self._filled_up, of_points)], self.filled, context)

    def check(self, device, way, **keywords):
        report, results = run(device, way, self.problem, **{"points_per_level": self.counts} | keywords)
        self.assert_results(results, report)
        return report, results

    def _filled_up(self, gradient):
        assert gradient.shape[3] == sum(self.counts)
        whole = np.zeros((*gradient.shape[:3], *self._exists.shape, *gradient.shape[4:]), gradient.dtype)
        whole[:, :, :, self._exists] = gradient
        return whole
