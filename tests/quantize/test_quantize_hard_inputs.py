"""Ties, zeros, NaN, infinities and the ends of each type's range, with and without the FP8 instructions."""

import ml_dtypes
import numpy as np
import pytest
from support.checking import bfloat16, kernels_of
from support.fp8 import ties
from support.marks import full
from support.quantize import E4M3, E5M2, INT8, LARGEST, SINGLE, check, spread_values

import nbkern

TYPES = [(bfloat16, E4M3), (np.float16, INT8), (np.float64, E4M3)]
TYPES += [full(*it) for it in ((np.float32, E4M3), (np.float32, E5M2), (np.float32, INT8), (np.float64, INT8))]


@pytest.mark.parametrize(("source", "target"), TYPES)
def test_zeros_and_numbers_that_are_not_finite_affect_only_their_block(device, source, target):
    x = spread_values((5, 256), source)
    x[0, :128], x[0, 5] = 0, -0.0
    x[1, 127], x[2, 128], x[3, 0], x[4, 77] = np.nan, -np.nan, np.inf, -np.inf
    _, values, scales = check(device, x, target, (1, 128))
    spoiled = np.array([[0, 0], [1, 0], [0, 1], [1, 0], [1, 0]], bool)
    assert scales[0, 0] == 1
    np.testing.assert_array_equal(np.isnan(scales), spoiled)
    in_spoiled = values.astype(np.float32)[spoiled.repeat(128, axis=1)]
    np.testing.assert_array_equal(in_spoiled, 0 if target == INT8 else np.nan)


@pytest.mark.parametrize(("shape", "kernel"), [((520, 24), "measure"), ((1100, 40), "quantize_strips")])
def test_a_nan_reaches_the_scale_of_a_long_column(device, shape, kernel):
    x = spread_values(shape, bfloat16)
    x[:, 0], x[-1, 1], x[0, 2], x[:200, 3] = 0, -np.nan, np.inf, 0
    report, _, scales = check(device, x, E4M3, (None, 1))
    assert kernel in kernels_of(report)
    np.testing.assert_array_equal(scales[0, :3], [1, np.nan, np.nan])


@pytest.mark.parametrize(("source", "target"), TYPES)
def test_blocks_of_every_magnitude(device, source, target):
    limits, rng = ml_dtypes.finfo(source), np.random.default_rng(0)
    lowest, highest = np.log2(float(limits.smallest_subnormal)), limits.maxexp - 1
    exponents = np.concatenate([np.linspace(lowest, highest, 32), np.linspace(-150, 140, 96).clip(lowest, highest)])
    x = (spread_values((128, 128), np.float64).clip(-1, 1) * 2.0 ** (exponents - rng.random(128))[:, None]).astype(
        source
    )
    x[0], x[1, 0] = limits.smallest_subnormal, -limits.max
    _, values, scales = check(device, x, target, (1, 128))
    assert (scales >= SINGLE.smallest_normal).all()
    if source != np.float64:
        assert (np.abs(values.astype(np.float64) * scales) < 2.0**128).all()


@pytest.mark.parametrize("target", [E5M2, full(E4M3), full(INT8)])
def test_quotients_at_and_beside_every_tie(device, target):
    """A product with the scale's reciprocal gets many of these wrong."""
    rng = np.random.default_rng(1)
    halves = np.resize(np.arange(127) + 0.5 if target == INT8 else ties(target), 127)
    scales = np.float32([1, 2 - 2.0**-23, 2 - 2.0**-22, *(rng.uniform(1, 2, 13) * 2.0 ** rng.integers(-120, 100, 13))])
    x = np.concatenate([np.outer(scales, [*halves, LARGEST[target]]).astype(np.float32)] * 3)
    x[:16, :-1], x[16:32, :-1] = np.nextafter(x[:16, :-1], 0), np.nextafter(-x[16:32, :-1], -np.inf)
    check(device, x, target, (1, 128))


@pytest.mark.parametrize(
    ("card", "source", "target"),
    [("T4", bfloat16, E4M3), ("A100", np.float32, E5M2), full("A100", bfloat16, E4M3), full("T4", np.float16, INT8)],
)
def test_cards_with_no_fp8_instructions(card, source, target):
    x = spread_values((40, 128), source)
    x[0], x[1, 3], x[2, 4], x[3, :] = 0, np.nan, -np.inf, -0.0
    if target != INT8:
        x[4], x[4, 0] = np.resize(ties(target), 128), LARGEST[target]
    with nbkern.options(device="emulator", card=card):
        report, _, _ = check("emulator", x, target, (1, 128))
    assert "satfinite" not in report.ptx
