"""Blocks, layouts and batches."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16, kernels_of
from support.marks import full
from support.quantize import E4M3, E5M2, INT8, assert_quantized, check, spread_values

import nbkern
from nbkern.runtime.device_array import array_in

ONE_PASS, STRIPS, TWO_PASSES = ["quantize"], ["quantize_strips"], ["repack", "measure", "round_measured"]


def moves_vectors(report):
    return "one by one" not in " ".join(report.reasons) and "ld.global.v4" in report.ptx


@pytest.mark.parametrize(
    ("shape", "block", "layout", "kernels"),
    [
        ((70, 256), (1, 128), "contiguous", ONE_PASS),
        ((2, 70, 200), (1, 128), "padded", ONE_PASS),
        ((2, 200, 264), (128, 128), "contiguous", ONE_PASS),
        ((200, 136), (128, 1), "contiguous", ONE_PASS),
        ((136, 200), (1, 128), "transposed", ONE_PASS),
        ((3, 3000), (1, None), "contiguous", ONE_PASS),
        ((1100, 40), (None, 1), "contiguous", STRIPS),
        ((520, 24), (None, 1), "contiguous", TWO_PASSES),
        ((3, 140, 136), None, "padded", TWO_PASSES),
        full((200, 264), (128, 128), "transposed", ONE_PASS),
        full((200, 136), (128, 1), "transposed", ONE_PASS),
        full((70, 96), (1, 32), "contiguous", ONE_PASS),
        full((24, 136), (1, 1), "contiguous", ONE_PASS),
        full((24, 136), (1, 1), "transposed", ONE_PASS),
        full((2, 32768), (1, None), "contiguous", ONE_PASS),
        full((2, 40000), (1, None), "contiguous", TWO_PASSES),
        full((2, 140, 136), (None, None), "contiguous", TWO_PASSES),
        full((520, 136), (None, 1), "contiguous", STRIPS),
        full((2, 2500, 72), (1200, 1), "padded", STRIPS),
        full((136, 600), (1, None), "transposed", STRIPS),
        full((2, 40, 2104), (1, None), "transposed", STRIPS),
        full((600, 136), (None, 1), "transposed", STRIPS),
        full((2104, 40), (None, 1), "transposed", STRIPS),
        full((600, 24), (None, 1), "transposed", TWO_PASSES),
        full((300, 520), (200, 200), "contiguous", TWO_PASSES),
        full((3, 120, 128), None, "contiguous", TWO_PASSES),
        full((16, 3, 24), None, "fortran", TWO_PASSES),
    ],
    ids=str,
)
def test_usual_blocks_move_in_runs(device, shape, block, layout, kernels):
    report, _, _ = check(device, spread_values(shape, bfloat16), E4M3, block, layout)
    assert kernels_of(report) == kernels
    assert moves_vectors(report)


@pytest.mark.full
@pytest.mark.parametrize(("rows", "sms", "kernels"), [(8192, 8, STRIPS), (8200, 8, TWO_PASSES), (2500, 2, TWO_PASSES)])
def test_a_strip_must_fit_a_cluster(device, rows, sms, kernels):
    with nbkern.options(sms=sms):
        report, _, _ = check(device, spread_values((rows, 32), np.float16), INT8, (None, 1))
    assert kernels_of(report) == kernels


@pytest.mark.parametrize(
    ("source", "target", "block"),
    [
        (np.float16, INT8, (1, 128)),
        (np.float32, E5M2, (128, 128)),
        (np.float64, E4M3, (1, 128)),
        full(np.float16, E5M2, (128, 1)),
        full(np.float32, INT8, (128, 1)),
        full(bfloat16, INT8, (128, 128)),
        full(np.float64, INT8, (128, 128)),
    ],
)
def test_types(device, source, target, block):
    check(device, spread_values((130, 136), source), target, block)


@pytest.mark.parametrize(
    "layout", [it if it in ("stepped", "reversed", "byte_swapped") else full(it) for it in LAYOUTS]
)
def test_any_layout_of_either_array(device, layout):
    x = spread_values((2, 11, 37), np.float16)
    check(device, x, E4M3, (3, 5), layout)
    check(device, x, E4M3, (3, 5), out_layout=layout)


def test_values_can_be_written_column_major(device):
    report, _, _ = check(device, spread_values((200, 136), bfloat16), E4M3, (128, 1), out_layout="transposed")
    assert moves_vectors(report)


@pytest.mark.parametrize(
    ("rows", "block", "kernels"),
    [(1101, (None, 1), STRIPS), full(207, (128, 1), ONE_PASS), full(3, (1, None), ONE_PASS), full(9, None, ONE_PASS)],
    ids=str,
)
def test_padded_columns_may_end_within_a_vector(device, rows, block, kernels):
    x = spread_values((rows, 40), bfloat16)
    padded = nbkern.to_device(np.full((40, rows - rows % -16), 3, E4M3))
    keywords = {"block": block, "out": padded[:, :rows].T}
    report = nbkern.explain(nbkern.quantize, x, E4M3, **keywords)
    values, scales = map(nbkern.to_host, nbkern.quantize(x, E4M3, **keywords))
    assert_quantized(values, scales, x, E4M3, block)
    assert (nbkern.to_host(padded)[:, rows:] == 3).all()
    assert kernels_of(report) == kernels
    assert moves_vectors(report)


def test_new_results_are_contiguous_and_of_the_inputs_kind(device):
    x = spread_values((200, 136), bfloat16).T
    values, scales = nbkern.quantize(x, "float8_e4m3fn", block=[1, np.int64(128)])
    assert (values.flags.c_contiguous, scales.flags.c_contiguous, scales.shape) == (True, True, (136, 2))
    assert_quantized(values, scales, x, E4M3, (1, 128))
    on_device = nbkern.to_device(x)
    for _ in range(2):  # the second call takes the short way
        again = nbkern.quantize(on_device, E4M3, block=(1, 128))
        assert [nbkern.to_host(it).tobytes() for it in again] == [values.tobytes(), scales.tobytes()]


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_a_single_number(device, shape):
    _, values, scales = check(device, np.full(shape, -3, np.float32), E4M3, None)
    assert (scales.shape, values.item()) == ((), -448)


@pytest.mark.parametrize(
    ("shape", "block", "expected"),
    [
        ((0,), None, ()),
        ((3, 0), (1, None), (3, 1)),
        ((3, 0), (1, 128), (3, 0)),
        ((0, 4, 4), (None, None), (0, 1, 1)),
        ((2, 0, 5), (None, 2), (2, 1, 3)),
    ],
)
def test_an_empty_block_has_a_scale_of_one(device, shape, block, expected):
    values, scales = nbkern.quantize(np.zeros(shape, np.float32), E4M3, block=block)
    assert (values.shape, values.dtype) == (shape, E4M3)
    np.testing.assert_array_equal(scales, np.ones(expected, np.float32), strict=True)


def test_a_broadcast_input(device):
    x = np.broadcast_to(spread_values((1, 1, 256), bfloat16), (2, 5, 256))
    assert_quantized(*nbkern.quantize(x, E4M3, block=(1, 128)), x, E4M3, (1, 128))


@pytest.mark.full
@pytest.mark.parametrize("block", [(1, 4), (2, 3), None])
def test_many_batch_axes(device, block):
    check(device, spread_values((2, 3, 2, 3, 2, 5, 8), np.float32), INT8, block, "fortran")


def test_out_may_overlap_x(device):
    x = spread_values((70, 256), bfloat16)
    given = Guarded.holding(x)
    out = Guarded(x.shape, E4M3).array
    out = array_in(given.array._allocation, out._layout, given.array._address + x.size)
    values, scales = nbkern.quantize(given.array, E4M3, block=(1, 128), out=out)
    assert_quantized(nbkern.to_host(values), nbkern.to_host(scales), x, E4M3, (1, 128))


@pytest.mark.parametrize("seed", [seed if seed < 3 else full(seed) for seed in range(60)])
def test_random_calls(device, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    unit = pick(1, 8, 8)
    shape = (*pick((), (), (2,), (2, 3)), *(unit * rng.integers(1, pick(24, 200) // unit, 2)).tolist())
    block = tuple(pick(1, 1, None, 128, unit * int(rng.integers(1, 12))) for _ in range(2))
    layouts = [pick("contiguous", "transposed", "padded", pick(*LAYOUTS)) for _ in range(2)]
    x = spread_values(shape, pick(np.float16, bfloat16, np.float32, np.float64), seed)
    check(device, x, pick(E4M3, E5M2, INT8), pick(block, block, block, None), *layouts)
