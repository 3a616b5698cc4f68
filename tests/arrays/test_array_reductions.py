"""Reductions along any axes give NumPy's values and dtypes, and the same bits every time."""

import numpy as np
import pytest
from support.arithmetic import DTYPES, FLOATS, assert_as_numpy, drawn_values, on_host, placed
from support.arrays import LAYOUTS, Guarded
from support.marks import full

import nbkern

NAMES = ["sum", "mean", "max", "min", "argmax", "argmin", "any", "all"]


def check(device, name, values, array, note="", **keywords):
    found = getattr(np, name)(array, **keywords)
    if name not in ("sum", "mean") or (name == "sum" and values.dtype not in FLOATS):
        exact = values.astype(np.float32) if values.dtype == FLOATS[1] else values  # ml_dtypes' own lose a NaN
        expected = on_host(getattr(np, name), exact, **keywords)
        assert_as_numpy(device, found, expected.astype(values.dtype) if name in ("max", "min") else expected, note=note)
        return
    wide = values.astype(np.float64)
    expected, size = (getattr(np, name)(it, **keywords) for it in (wide, np.abs(wide)))
    assert (found.dtype, found.shape) == (getattr(np, name)(values, **keywords).dtype, expected.shape), note
    rounding = {2: 2**-8, 4: 2**-24, 8: 0}[found.dtype.itemsize] * np.abs(expected)
    slack = rounding + size * (1e-15 if found.dtype == np.float64 else 5e-7)
    assert (np.abs(nbkern.to_host(found).astype(np.float64) - expected) <= slack).all(), note


@pytest.mark.parametrize("seed", [*range(2), *map(full, range(2, 40))])
def test_drawn_reductions_dtypes_axes_and_strides(device, seed):
    rng = np.random.default_rng(seed)
    for name in NAMES:
        shape = rng.permutation([*rng.choice([1, 2, 5, 16], rng.integers(3)), rng.choice([3, 32, 77, 400])])
        dtype, layout = DTYPES[rng.integers(len(DTYPES))], rng.choice(["contiguous"] * 5 + list(LAYOUTS))
        values = drawn_values(rng, shape, dtype, 0 if name in ("sum", "mean") else 0.02)
        if name in ("any", "all"):
            values = np.where((rng.random(shape) < 0.02) == (name == "any"), values, np.zeros_like(values))
        axes = [int(axis) - len(shape) for axis in rng.permutation(len(shape))[: rng.integers(len(shape) + 1)]]
        axis = None if rng.random() < 0.2 else (axes or [0])[0] if name.startswith("arg") else tuple(axes)
        note = f"{name} of {dtype} {shape}, {layout}, along {axis}"
        check(device, name, values, placed(values, layout), note, axis=axis, keepdims=rng.random() < 0.3)


@pytest.mark.parametrize("name", ["mean", "argmin", *map(full, ["sum", "max", "argmax", "any", "all"])])
@pytest.mark.parametrize(
    ("shape", "axis", "launches"),
    [((50003,), None, 2), ((700, 72), 0, 2), ((70, 600), 1, 1), ((3, 4100), 1, 1), ((40, 2100), 0, 1)],
    ids=str,
)
def test_teams_of_each_shape_and_results_in_parts(device, name, shape, axis, launches):
    values = np.random.default_rng(0).integers(-200, 200, shape).astype(np.float32)  # with many ties
    array = placed(values)
    report = nbkern.explain(getattr(array, name), axis)
    assert len(report.launches) == launches and "ld.global.v4" in report.launches[0].ptx
    check(device, name, values, array, axis=axis)


@pytest.mark.parametrize("special", [np.nan, -np.inf])
@pytest.mark.parametrize("places", [[50002], [9001, 40000], slice(None)], ids=str)
def test_the_first_nan_or_extreme_wins(device, special, places):
    values = np.ones(50003, np.float32)
    values[places] = special
    check(device, "argmin", values, placed(values))
    check(device, "argmin", -values, placed(-values))


def test_sums_are_wide_and_their_order_is_fixed(device):
    values = np.random.default_rng(0).random(50003, np.float32)
    means = set()
    for seed in range(3):  # of the emulator's order of warps
        with nbkern.options(seed=seed):
            means.add(placed(values).mean().item())
    assert len(means) == 1
    assert placed(np.full(5000, 60000, np.float16)).mean().item() == 60000
    assert placed(np.full(5000, 255, np.uint8)).sum().item() == 5000 * 255


def test_empty_axes_and_a_0_d_array(device):
    array = nbkern.empty((0, 3))
    assert_as_numpy(device, array.sum(0), np.zeros(3, np.float32))
    assert_as_numpy(device, array.max(1), np.zeros(0, np.float32))
    assert np.isnan(array.mean().item()) and array.all() and placed(np.array(2.5, np.float32)).sum().item() == 2.5


def test_out_may_be_strided_or_a_part_of_the_array(device):
    values = np.random.default_rng(0).integers(-9, 9, (70, 600)).astype(np.float32)
    guarded, out = Guarded.holding(values), Guarded((70, 1), np.float32, "stepped")
    assert guarded.array.sum(1, keepdims=True, out=out.array) is out.array
    np.testing.assert_array_equal(out.read(), values.sum(1, keepdims=True))
    np.sum(guarded.array, 1, out=guarded.array[-1, :70])
    values[-1, :70] = values.sum(1)
    np.testing.assert_array_equal(guarded.read(), values)
