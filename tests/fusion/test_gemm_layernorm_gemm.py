"""Two products with LayerNorm or RMSNorm between them."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import bfloat16
from support.fusion import (
    COOPERATIVE,
    DOUBLE,
    EACH_PATH,
    HOPPER,
    PORTABLE,
    SLICED,
    Draw,
    assert_same_bits,
    check,
    layernorm_call,
    tensor_core_launches,
    ways,
)
from support.fusion_reference import unfused_layernorm_chain, wide
from support.kernels import computes_in_float64
from support.marks import full

import nbkern

SIZES = 70, 72, 40
HIDDEN = 136


@ways([*EACH_PATH, COOPERATIVE, DOUBLE])
def test_layer_norm(device, way):
    report, _ = check(device, way, layernorm_call(way.sizes, way.dtype))
    assert tensor_core_launches(report) == (0 if way == PORTABLE else 2)
    assert computes_in_float64(report.ptx) == (way == DOUBLE)


@pytest.mark.full
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_biases_a_residual_and_the_hidden_matrix(device, norm):
    call, draw = layernorm_call(SIZES, batch=(2,)), Draw(np.float32, seed=1)
    addends = {"bias0": 1 + draw(HIDDEN), "bias1": draw(72), "residual": draw(2, 70, HIDDEN, dtype=np.float16)}
    beta = draw(HIDDEN) if norm == "layer" else None
    check(device, HOPPER, call.but(**addends, gamma=draw(HIDDEN), beta=beta, norm=norm, return_hidden=True))


@pytest.mark.full
@pytest.mark.parametrize(("norm", "layout"), [("layer", "padded"), ("layer", "misaligned"), ("rms", "transposed")])
def test_with_many_rows_of_bfloat16_the_gain_is_folded_into_b1(device, norm, layout):
    call, draw = layernorm_call(SIZES, bfloat16, batch=(2,)), Draw(np.float32, seed=1)
    options = {"norm": norm, "beta": draw(HIDDEN) if norm == "layer" else None, "eps": np.array(0.5, np.float32)}
    report, _ = check(
        device, HOPPER, call.but(**options, bias0=1 + draw(HIDDEN), bias1=draw(72)), layouts={"b1": layout}
    )
    assert "put the gain into b1" in [launch.purpose for launch in report.launches]


@pytest.mark.full
def test_layer_norm_with_no_beta(device):
    check(device, HOPPER, layernorm_call(SIZES).but(beta=None))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_variance_that_overflows_gives_beta_as_in_float32_and_a_nan_stays(device, dtype):
    operands = layernorm_call(SIZES, dtype).operands
    operands["a"][3] *= 1e25
    operands["a"][4, 0] = np.nan
    result = wide(nbkern.gemm_layernorm_gemm(**operands))
    beta, b1 = wide(operands["beta"]), wide(operands["b1"])
    np.testing.assert_allclose(result[3], beta @ b1, atol=2**-7 * (abs(beta) @ abs(b1)).max())
    assert np.isnan(result[4]).all() and np.isfinite(np.delete(result, 4, 0)).all()


@pytest.mark.parametrize("eps", [1e-5, 2.0])
def test_eps_is_added_to_the_variance_so_a_row_of_zeros_gives_beta(device, eps):
    call = layernorm_call(SIZES)
    call.operands["a"][3] = 0
    check(device, HOPPER, call.but(eps=eps))


@pytest.mark.parametrize(
    ("way", "mean"),
    [
        *((HOPPER, mean) for mean in (0, 10, 30)),
        *(full(COOPERATIVE, mean) for mean in (0, 10, 30)),
        full(EACH_PATH[1], 30),
        full(PORTABLE, 1000),
    ],
    ids=lambda it: getattr(it, "name", None),
)
def test_each_row_has_at_most_twice_the_unfused_chains_error(device, way, mean):
    call = layernorm_call((70, 264, 40), way.dtype, hidden=264)
    call.operands["a"][:, -1], call.operands["b0"][-1] = mean * np.resize([1, -1], 70), 1
    _, (got,) = check(device, way, call)
    exact = call.expected()[0][0].value
    ours, theirs = (np.linalg.norm(wide(x) - exact, axis=-1) for x in (got, unfused_layernorm_chain(**call.operands)))
    assert (ours / theirs).max() <= 2


@pytest.mark.parametrize("layout", ["padded", full("transposed")])
def test_in_slices_a_mean_that_b0_gives_every_row_costs_no_accuracy(device, layout):
    call = layernorm_call((70, 72, 72), np.float32, hidden=HIDDEN)
    call.operands["a"][:, -1], call.operands["b0"][-1] = 1000, 1
    report, (got,) = check(device, SLICED, call, layouts={"b0": layout})
    assert "centre the rows of b0" in [launch.purpose for launch in report.launches]
    exact = call.expected()[0][0].value
    ours, theirs = (np.linalg.norm(wide(x) - exact, axis=-1) for x in (got, unfused_layernorm_chain(**call.operands)))
    assert (ours / theirs).max() <= 0.1


@pytest.mark.full
@pytest.mark.parametrize("options", [{"norm": "rms", "beta": None}, {"return_hidden": True}], ids=str)
def test_b0_is_not_centred_where_the_mean_counts(device, options):
    check(device, SLICED, layernorm_call((70, 72, 72), np.float32).but(**options))


@ways(EACH_PATH)
@pytest.mark.parametrize("size", [8000, 8e6], ids=["squares overflow float16", "values overflow float16"])
def test_a_hidden_row_that_alternates_is_normalised_to_plus_and_minus_one(device, way, size):
    call, signs = layernorm_call((70, HIDDEN, 40)), np.resize([1, -1], HIDDEN)
    values = {"a": 200, "b0": signs * size / 8000, "gamma": 1, "beta": 0, "b1": np.identity(HIDDEN)}
    for name, value in values.items():
        call.operands[name][...] = value
    _, (got,) = check(device, way, call)
    np.testing.assert_allclose(got, np.broadcast_to(signs, got.shape), atol=2**-10)


@ways(EACH_PATH)
def test_rows_and_columns_of_very_different_sizes(device, way):
    call = layernorm_call(SIZES)
    call.operands["a"] *= np.geomspace(1e-2, 1e4, 70).astype(np.float16)[:, None]
    call.operands["b0"][:, 100:] *= 1000
    assert np.abs(wide(call.operands["a"]) @ wide(call.operands["b0"])).max() > 1e7
    check(device, way, call)


def test_gamma_times_b1_may_overflow_float16(device):
    """The columns that it applies to are near their row's mean, so the result fits."""
    call, signs = layernorm_call(SIZES), np.resize([1, -1], HIDDEN)
    call.operands["b0"][...] = call.operands["b0"][:, :1] * signs * np.where(np.arange(HIDDEN) < 2, 0.01, 1)
    call.operands["gamma"][0], call.operands["b1"][0] = 400, 300
    _, (got,) = check(device, HOPPER, call)
    assert np.isfinite(got).all()


def test_a_nan_spoils_only_its_row(device):
    call = layernorm_call(SIZES)
    call.operands["a"][66, 3] = np.nan
    _, (got,) = check(device, HOPPER, call)
    assert np.isnan(got).sum() == 72


@pytest.mark.parametrize("hidden", [8, 72, 520, full(67), full(1)])
def test_any_hidden_width(device, hidden):
    check(device, HOPPER, layernorm_call((65, 72, 24), batch=(2,), hidden=hidden))


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_shared_steps(device, schedule):
    report, _ = check(device, HOPPER.scheduled(schedule), layernorm_call((60, 56, 600), hidden=584))
    assert report.config.schedule == schedule


@pytest.mark.full
@pytest.mark.parametrize("sizes", [(1, 200, 72), (70, 72, 0), (0, 72, 8)], ids=str)
def test_thin_and_empty_products(device, sizes):
    check(device, HOPPER.unconfigured, layernorm_call(sizes))


def test_out_may_be_a(device):
    call = layernorm_call((141, 72, 72))
    both = Guarded.holding(call.operands["a"], "padded")
    call.run(a=both.array, out=both.array, config=HOPPER.config)
    call.assert_gives(both.read())


def test_the_same_bits_each_time(device):
    assert_same_bits(device, HOPPER, layernorm_call(HOPPER.sizes))
