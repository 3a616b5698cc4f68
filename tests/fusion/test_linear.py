"""gemm, linear and gated_linear."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.cards import H100
from support.dry_runs import DryRuns, phantom
from support.fusion import (
    AMPERE,
    COOPERATIVE,
    DOUBLE,
    EACH_PATH,
    HOPPER,
    PORTABLE,
    TF32,
    Draw,
    assert_same_bits,
    built_in,
    check,
    gated_call,
    gemm_call,
    linear_call,
    tensor_core_launches,
    ways,
)
from support.fusion_reference import ACTIVATIONS
from support.kernels import computes_in_float64
from support.marks import full

import nbkern
from nbkern import GemmConfig

SIZES = 70, 72, 40
GATED_SIZES = 141, 200, 136


@pytest.mark.full
def test_gemm(device):
    check(device, HOPPER, gemm_call(HOPPER.sizes, batch=(2,)))


@pytest.mark.full
def test_gemms_alpha_and_beta_default_to_one(device):
    a, b, c = (gemm_call(SIZES).operands[name] for name in "abc")
    check(device, HOPPER, built_in("gemm", a=a, b=b, c=c))
    check(device, HOPPER, built_in("gemm", a=a, b=b))


@ways(EACH_PATH)
def test_with_a_beta_of_zero_c_is_not_read(device, way):
    ones = np.ones((16, 16), np.float16)
    _, (got,) = check(device, way, built_in("gemm", a=ones, b=ones, c=np.full_like(ones, np.nan), beta=0))
    assert (got == 16).all()


@ways(EACH_PATH)
@pytest.mark.parametrize(
    "as_given", [float, lambda x: nbkern.to_device(np.array(x, np.float32))], ids=["number", "0-d"]
)
def test_with_an_alpha_of_zero_nan_in_a_and_b_is_left_out(device, way, as_given):
    a, b = (np.full((16, 16), value, np.float16) for value in (np.nan, np.inf))
    c = np.arange(256, dtype=np.float16).reshape(16, 16)
    with nbkern.options(arch=way.path):
        got = nbkern.gemm(a, b, c, alpha=as_given(0), beta=as_given(2), config=way.config)
        zeros = nbkern.gemm(a, b, a, alpha=as_given(0), beta=as_given(0), config=way.config)
    np.testing.assert_array_equal(nbkern.to_host(got), 2 * c)
    assert not nbkern.to_host(zeros).any()


def test_gemm_adds_c_before_the_bias_so_that_a_finite_result_does_not_overflow(device):
    ones, huge = np.ones((16, 16), np.float32), np.full((16, 16), 2.0**127, np.float32)
    call = built_in("gemm", a=ones, b=huge / 16, c=huge, beta=-1.0, bias=huge[0])
    np.testing.assert_array_equal(call.run(config=PORTABLE.config), huge)


def test_a_sum_of_no_terms_gives_the_activation_of_the_bias(device):
    a, b, bias = np.empty((2, 0), np.float32), np.empty((0, 3), np.float32), np.float32([-1, 0.5, 2])
    _, (got,) = check(device, HOPPER.unconfigured, built_in("gemm", a=a, b=b, bias=bias, activation="relu"))
    assert got.tolist() == [[0, 0.5, 2]] * 2


@ways([HOPPER, AMPERE])
def test_linear_adds_its_residual_after_the_activation_in_one_launch(device, way):
    report, _ = check(device, way, linear_call(way.sizes, way.dtype, batch=(2,)))
    assert len(report.launches) == 1
    assert not computes_in_float64(report.ptx)


def over_the_whole_range(activation, dtype):
    """The sums are near 1, and the biases go from where an activation is linear to where its exponentials overflow."""
    sizes = np.geomspace(1e-3, 3e4, 36)
    bias = np.concatenate([sizes, -sizes]).astype(np.promote_types(dtype, np.float32))
    return linear_call(SIZES, dtype).but(bias=bias, activation=activation, residual=None)


@pytest.mark.full
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_each_activation_is_as_good_as_float32(device, activation):
    check(device, HOPPER, over_the_whole_range(activation, np.float16), dtype=np.float32)


@pytest.mark.full
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_activations_in_float64(device, activation):
    check(device, DOUBLE, over_the_whole_range(activation, np.float64))


def test_a_nan_passes_through_an_activation(device):
    call = linear_call(SIZES)
    call.operands["x"][5, 7] = np.nan
    _, (got,) = check(device, HOPPER, call)
    assert np.isnan(got).sum() == 72


@pytest.mark.full
@pytest.mark.parametrize("make", [linear_call, gated_call], ids=["linear", "gated"])
def test_x_may_be_a_vector(device, make):
    call = make((1, 200, 136))
    vectors = {name: call.operands[name][0] for name in ("x", "residual") if name in call.operands}
    check(device, HOPPER.unconfigured, call.but(**vectors))


@ways([*EACH_PATH, COOPERATIVE, TF32])
def test_gated_linear(device, way):
    report, _ = check(device, way.unconfigured, gated_call(GATED_SIZES, way.dtype))
    assert report.path == way.path
    if way in (HOPPER, COOPERATIVE, AMPERE):
        assert len(report.launches) == tensor_core_launches(report) == 1


def test_gated_linear_takes_only_clusters_that_can_share_each_half(monkeypatch):
    with nbkern.options(device="emulator", card=H100):
        dry = DryRuns(monkeypatch)
        for rows, columns in itertools.product((200, 512, 2000), (72, 200, 520)):
            x, weight = phantom(rows, 72), phantom(columns, 72)
            events = dry.events_of(functools.partial(nbkern.gated_linear, x, weight, weight))
            assert not isinstance(events[-1], str), events[-1]


def test_gated_linear_gives_the_same_bits_each_time(device):
    assert_same_bits(device, HOPPER.unconfigured, gated_call(GATED_SIZES))


@pytest.mark.full
@pytest.mark.parametrize("sizes", [(4, 200, 136), (129, 67, 65), (70, 72, 0), (0, 72, 8)], ids=str)
def test_gated_linear_with_few_rows_and_ragged_edges(device, sizes):
    check(device, HOPPER.unconfigured, gated_call(sizes, batch=(2,)))


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_gated_linear_with_shared_steps(device, schedule):
    way = replace(HOPPER, config=GemmConfig(schedule=schedule))
    check(device, way, gated_call((60, 56, 1000)))


@pytest.mark.parametrize("rows", [GATED_SIZES[0], full(4)])
@pytest.mark.parametrize(("large", "small"), [("gate_weight", "up_weight"), ("up_weight", "gate_weight")])
def test_one_product_of_gated_linear_may_overflow_float16(device, rows, large, small):
    (_, n, k), draw = GATED_SIZES, Draw(np.float16)
    x, weights = draw(rows, k, spread=8), {large: draw(n, k, spread=500), small: draw(n, k, spread=2e-4)}
    assert np.abs(x.astype(float) @ weights[large].T.astype(float)).max() > 1e5
    _, (got,) = check(device, HOPPER.unconfigured, built_in("gated_linear", x=x, **weights))
    assert np.isfinite(got).all()


@pytest.mark.full
@pytest.mark.parametrize("layouts", [{"gate_weight": "transposed"}, {"up_weight": "misaligned"}], ids=str)
def test_the_weights_of_gated_linear_may_differ_in_layout(device, layouts):
    check(device, HOPPER.unconfigured, gated_call(GATED_SIZES), layouts=layouts)


@pytest.mark.full
def test_gated_linear_takes_another_activation(device):
    check(device, HOPPER.unconfigured, gated_call(GATED_SIZES).but(activation="gelu"))
