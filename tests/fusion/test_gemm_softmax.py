"""gemm_softmax: in one kernel, through stored distances or scores, and in two passes of the product."""

import numpy as np
import pytest
from support.checking import bfloat16, kernels_of
from support.fusion import (
    AMPERE,
    DOUBLE,
    HOPPER,
    PORTABLE,
    assert_same_bits,
    check,
    softmax_call,
    tensor_core_launches,
    ways,
)
from support.kernels import computes_in_float64
from support.marks import full

import nbkern

CHOSEN = HOPPER.unconfigured
IN_A_BLOCK, IN_A_CLUSTER, WIDE, WIDE_AND_DEEP = (1100, 200, 72), (120, 776, 72), (70, 2568, 40), (6, 2568, 520)
each_method = pytest.mark.parametrize("sizes", [IN_A_CLUSTER, full(IN_A_BLOCK), WIDE, full(WIDE_AND_DEEP)], ids=str)


@pytest.fixture(autouse=True)
def eight_sms(device):
    """So that the sizes take the same ways on any GPU."""
    with nbkern.options(sms=8):
        yield


@pytest.mark.parametrize(
    ("sizes", "blocks"),
    [
        ((120, 776, 72), 8),
        full(IN_A_BLOCK, 1),
        full((1100, 8, 72), 1),
        full((141, 200, 72), 4),
        full((64, 2048, 200), 8),
    ],
    ids=str,
)
def test_a_row_that_fits_a_block_or_a_cluster_takes_one_kernel(device, sizes, blocks):
    report, _ = check(device, CHOSEN, softmax_call(sizes))
    assert (report.path, len(report.launches), report.config.cluster) == ("sm90", 1, (1, blocks))
    assert not computes_in_float64(report.ptx)


def test_wide_rows_are_finished_in_place(device):
    report, _ = check(device, CHOSEN, softmax_call(WIDE), layouts={"out": "contiguous"})
    assert kernels_of(report) == ["gemm_sm90", "softmax_of_distances"]
    assert sum(report.scratch) < WIDE[0] * WIDE[1] // 8
    assert not computes_in_float64(report.ptx)


@pytest.mark.parametrize("scale", [20.0, full(1.0), full(1000.0)])
def test_distances_keep_all_of_bfloat16s_range(device, scale):
    report, (got,) = check(device, CHOSEN, softmax_call(WIDE, bfloat16).but(scale=scale))
    assert kernels_of(report)[-1] == "softmax_of_distances"
    assert scale == 1 or got[got > 0].min() < 1e-36


@pytest.mark.full
@pytest.mark.parametrize("layout", ["transposed", "stepped", "reversed"])
@pytest.mark.parametrize(("width", "batch"), [(2568, ()), (2057, (2,))], ids=str)
def test_distances_with_any_width_and_layout(device, width, batch, layout):
    call = softmax_call((70, width, 40), batch=batch)
    bias = np.random.default_rng(1).standard_normal((*batch, 70, width)).astype(np.float16)
    report, _ = check(device, CHOSEN, call.but(bias=bias), layouts={"out": layout})
    assert kernels_of(report)[-1] == "softmax_of_distances"


@pytest.mark.parametrize("sizes", [WIDE, full(WIDE_AND_DEEP)], ids=str)
def test_rows_with_an_infinity_or_with_no_column_left_are_nan(device, sizes):
    call = softmax_call(sizes)
    bias = np.zeros(sizes[:2], np.float16)
    bias[3], bias[5, 700] = -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        _, (got,) = check(device, CHOSEN, call.but(bias=bias))
    assert np.isnan(got).sum() == 2 * sizes[1]


@pytest.mark.full
def test_a_wider_result_of_few_terms_is_multiplied_twice_and_no_scores_are_stored(device):
    report, _ = check(device, CHOSEN, softmax_call(WIDE), dtype=np.float32)
    assert (report.path, tensor_core_launches(report)) == ("sm90", 2)
    assert sum(report.scratch) < WIDE[0] * WIDE[1]


@pytest.mark.full
@pytest.mark.parametrize(("sizes", "last"), [(WIDE_AND_DEEP, "softmax"), ((3, 8201, 520), "apply")], ids=str)
def test_few_rows_of_many_terms_store_their_scores(device, sizes, last):
    report, _ = check(device, CHOSEN, softmax_call(sizes))
    assert (report.path, tensor_core_launches(report), kernels_of(report)[-1]) == ("sm90", 1, last)


@ways([AMPERE, PORTABLE, DOUBLE])
def test_other_paths_and_types(device, way):
    report, _ = check(device, way.unconfigured, softmax_call((70, 264, 40), way.dtype, batch=(2,)))
    assert report.path == way.path


@pytest.mark.parametrize("width", [full(513), 781])
def test_equal_scores_give_one_over_the_width(device, width):
    call = softmax_call((141, width, 72))
    call.operands["a"][...] = call.operands["bias"][...] = 0
    _, (got,) = check(device, CHOSEN, call)
    assert (got == np.float16(1 / width)).all()


@each_method
def test_minus_infinity_in_the_bias_excludes_a_column(device, sizes):
    call = softmax_call(sizes)
    excluded = (np.arange(sizes[1]) < 0.7 * sizes[1]) | (np.arange(sizes[1]) % 3 == 0)  # whole tiles too
    call.operands["bias"][excluded] = -np.inf
    _, (got,) = check(device, CHOSEN, call)
    assert not got[:, excluded].any()


@each_method
@pytest.mark.parametrize(("scale", "shift"), [(100.0, 0), (-100.0, 0), (1.0, 500), (1.0, -500), (0.0, 0)])
def test_large_scores_do_not_overflow_and_padding_is_no_maximum(device, sizes, scale, shift):
    call = softmax_call(sizes)
    _, (got,) = check(device, CHOSEN, call.but(scale=scale, bias=call.operands["bias"] + shift))
    np.testing.assert_allclose(got.sum(-1, dtype=np.float64), 1, atol=2e-3)


@each_method
def test_a_nan_spoils_only_its_row(device, sizes):
    call = softmax_call(sizes)
    call.operands["a"][5, 3] = np.nan
    _, (got,) = check(device, CHOSEN, call)
    assert np.isnan(got).sum() == sizes[1]


@pytest.mark.parametrize("sizes", [IN_A_CLUSTER, *map(full, (IN_A_BLOCK, WIDE, WIDE_AND_DEEP))], ids=str)
def test_the_same_bits_each_time(device, sizes):
    assert_same_bits(device, CHOSEN, softmax_call(sizes))


@pytest.mark.full
def test_batches_with_their_own_b_and_no_bias(device):
    call = softmax_call(IN_A_BLOCK, batch=(2,))
    b = np.stack([call.operands["b"], -call.operands["b"]])
    check(device, CHOSEN, call.but(b=b, bias=None))


@pytest.mark.full
@pytest.mark.parametrize("sizes", [(1, 200, 72), (70, 1, 72), (70, 72, 0), (0, 72, 8), (70, 0, 8)], ids=str)
def test_thin_and_empty_products(device, sizes):
    check(device, CHOSEN, softmax_call(sizes))


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_shared_steps(device, schedule):
    check(device, HOPPER.scheduled(schedule), softmax_call((190, 184, 500)))
