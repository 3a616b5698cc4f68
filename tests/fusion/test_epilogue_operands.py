"""The types, layouts and places of an epilogue's operands and results."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16
from support.frameworks import WITH_ALLOCATORS, everywhere, framework
from support.fusion import AMPERE, COOPERATIVE, EACH_PATH, HOPPER, Draw, check, ways
from support.fusion_functions import epilogue_call, matrices, per_column, per_row, relu_call, statistics_call
from support.fusion_reference import mapped
from support.marks import full

import nbkern
from nbkern import PerColumn, PerElement, PerRow
from nbkern.launch import cache

SIZES = 70, 72, 40


@pytest.mark.parametrize("layout", [it if it == "transposed" else full(it) for it in LAYOUTS])
def test_operands_in_any_layout(device, layout):
    check(device, HOPPER, relu_call(SIZES, batch=(2,)), layouts=dict.fromkeys(("shift", "gain", "skip"), layout))


@pytest.mark.full
@pytest.mark.parametrize("layout", ["transposed", "ragged", "reversed", "misaligned"])
def test_out_in_any_layout(device, layout):
    check(device, HOPPER, statistics_call(SIZES), layouts={"out": layout})


def test_an_aligned_per_element_operand_is_prefetched_by_tma(device):
    reports = (check(device, HOPPER, relu_call(SIZES), layouts={"skip": it})[0] for it in ("padded", "transposed"))
    (prefetched,), (direct,) = (report.launches for report in reports)
    assert prefetched.shared_bytes > direct.shared_bytes
    assert prefetched.ptx.count("ld.global") < direct.ptx.count("ld.global") / 2


@pytest.mark.full
@pytest.mark.parametrize("dtype", [bfloat16, np.float64, np.int8])
def test_operands_of_any_real_type(device, dtype):
    call = relu_call(SIZES)
    changes = {name: np.trunc(2 * call.operands[name]).astype(dtype) for name in ("shift", "gain", "skip")}
    check(device, HOPPER, call.but(**changes))


@pytest.mark.full
def test_integers_and_bools_arrive_as_they_are(device):
    @nbkern.epilogue
    def marked(acc, label: PerRow, column: PerColumn, keep: PerElement):
        return acc - (label == column) + (label & 1) if keep else 0

    def expected(acc, label, column, keep):
        return mapped(lambda x: keep * (x - (per_row(label) == per_column(column)) + per_row(label % 2)), acc)

    rng, first = np.random.default_rng(0), 2**40  # float32 could not tell the labels apart
    operands = {"label": first + rng.integers(72, size=70), "column": first + np.arange(72)}
    call = epilogue_call(marked, expected, *matrices(SIZES), **operands, keep=rng.random((70, 72)) < 0.7)
    check(device, HOPPER, call)


@pytest.mark.full
@pytest.mark.parametrize("shapes", [{"skip": (1, 72), "gain": (1,)}, {"skip": (70, 1), "shift": (1,)}], ids=str)
def test_an_axis_of_length_one_broadcasts(device, shapes):
    call, draw = relu_call(SIZES), Draw(np.float16, seed=1)
    changes = {name: draw(*shape, dtype=call.operands[name].dtype) for name, shape in shapes.items()}
    check(device, HOPPER, call.but(**changes))


@pytest.mark.full
def test_a_scalar_may_be_an_array_with_no_axes(device):
    for floor in (1, -1):
        check(device, HOPPER, relu_call(SIZES).but(floor=np.array(floor, np.float32)))


def test_new_values_compile_nothing(device, monkeypatch):
    first, _ = check(device, HOPPER, relu_call(SIZES))
    monkeypatch.setattr(cache, "_compile", lambda *_: pytest.fail("a kernel was compiled"))
    for seed, floor in enumerate([0.0, 1.0, -2.5, np.float16(0.5), np.float64(-1), -np.inf]):
        report, _ = check(device, HOPPER, relu_call(SIZES, seed=seed).but(floor=floor))
        assert report.ptx == first.ptx


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS))
def test_a_repeated_call_reads_its_own_operands(device, name):
    arrays, kept = framework(name), []
    for seed, floor in enumerate([0.5, 0.5, 0.5, -1.0, 0.5]):
        call = statistics_call(SIZES, seed=seed).but(floor=floor)
        kept.append((call, call.moved(arrays.put).run(config=HOPPER.config)))
    for call, results in kept:
        assert {type(result) for result in results} == {arrays.result_type}
        call.assert_gives(tuple(map(arrays.get, results)))


@pytest.mark.parametrize("on_device", [(), ("a", "b"), ("skip",)], ids=str)
def test_host_operands_are_uploaded(device, on_device):
    call = relu_call(SIZES)
    got = call.run(**{name: nbkern.to_device(call.operands[name]) for name in on_device}, config=HOPPER.config)
    assert type(got) is (nbkern.DeviceArray if on_device else np.ndarray)
    call.assert_gives(nbkern.to_host(got))


@pytest.mark.full
def test_every_per_element_result_has_the_results_type(device):
    check(device, HOPPER, statistics_call(SIZES), dtype=np.float32)


@ways([*EACH_PATH, COOPERATIVE])
@pytest.mark.parametrize("name", ["skip", "a"])
def test_out_may_be_an_operand(device, way, name):
    call = relu_call((way.sizes[0], 136, 136), way.dtype)
    both = Guarded.holding(call.operands[name], "padded")
    with nbkern.options(arch=way.path):
        assert call.run(**{name: both.array}, out=both.array, config=way.config) is both.array
    call.assert_gives(both.read())


@pytest.mark.parametrize("view", [lambda x: x[8:], full(lambda x: x[:136].T)], ids=["shifted", "transposed"])
def test_out_may_overlap_a_per_element_operand_in_another_order(device, view):
    values = Draw(np.float16, seed=1)(144, 136)
    call, whole = relu_call((136, 136, 40)).but(skip=view(values)), Guarded.holding(values)
    call.run(skip=view(whole.array), out=whole.array[:136], config=HOPPER.config)
    call.assert_gives(whole.read()[:136])
    np.testing.assert_array_equal(whole.read()[136:], values[136:])


@ways([HOPPER, AMPERE], always=(HOPPER, AMPERE))
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_reductions(device, way, value):
    call = statistics_call(SIZES)
    call.operands["skip"][66, 3] = value
    _, (_, row_sum, _, _, _, column_max) = check(device, way, call)
    assert np.flatnonzero(~np.isfinite(row_sum)).tolist() == [66]
    assert np.flatnonzero(np.isnan(column_max)).tolist() == [3] * int(np.isnan(value))


def test_a_nan_shows_in_its_rows_maximum(device):
    call = statistics_call(SIZES)
    call.operands["shift"][70] = np.nan
    assert np.isnan(call.run(config=HOPPER.config)[3]).all()
