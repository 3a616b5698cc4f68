"""`rope` against complex products in float64."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16, kernels_of, random_array
from support.marks import full
from support.rowwise import assert_turned, check_rope, tables

import nbkern


def heads(*shape, dtype=np.float16):
    return random_array(np.random.default_rng(0), shape, dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("layout", "dim", "half", "dtype", "vec"),
    [
        ("bhsd", 64, 32, bfloat16, 8),
        ("bshd", 56, 16, np.float16, 8),
        ("bshd", 9, 3, np.float32, 1),
        full("bhsd", 20, 8, np.float32, 4),
        full("bhsd", 10, 4, np.float64, 2),
        full("bshd", 2048, 1024, bfloat16, 8),
    ],
)
def test_pairs_turn_and_the_rest_is_copied(device, interleaved, layout, dim, half, dtype, vec):
    x, tokens = heads(2, 5, 7, dim, dtype=dtype), 7 if layout == "bhsd" else 5
    positions = np.random.default_rng(1).integers(0, 11, (2, tokens), np.int32)
    report = check_rope(device, x, *tables(11, half), positions, interleaved=interleaved, layout=layout)
    assert kernels_of(report) == ["rope"] and report.reasons[-1].endswith(f"vectors of {vec}.")


@pytest.mark.parametrize("shape", [(5, 17, 4096), full((2, 5, 35, 4096))], ids=str)
def test_long_heads_go_in_stretches_of_tokens(device, shape):
    positions = np.random.default_rng(1).integers(0, 9, (*shape[:-3], shape[-2]))
    check_rope(device, heads(*shape, dtype=np.float64), *tables(9, 2048), positions)


@pytest.mark.parametrize("shape", [(6, 16), (3, 6, 16), (2, 2, 3, 6, 16), (2, 0, 6, 16), (1, 0, 16)])
def test_positions_count_from_zero_at_any_rank(device, shape):
    x, (cos, sin) = heads(*shape), tables(6, 8, np.float64)
    assert_turned(nbkern.rope(x, cos, sin), x, cos, sin)


@pytest.mark.parametrize("shape", [(4,), (3, 1), full((2, 1, 4)), full(())])
def test_positions_broadcast(device, shape):
    positions = np.asarray(np.random.default_rng(1).integers(0, 9, shape))
    check_rope(device, heads(2, 3, 2, 4, 16), *tables(9, 8, np.float16), positions)


@pytest.mark.parametrize("batch", [(2,), full((2, 2, 2))])
@pytest.mark.parametrize("strides", [it if it == "fortran" else full(it) for it in LAYOUTS])
def test_any_layout(device, strides, batch):
    positions = np.random.default_rng(1).integers(0, 9, (*batch, 5))
    check_rope(device, heads(*batch, 3, 5, 16), *tables(9, 8), positions, strides=strides, out_layout=strides)


@pytest.mark.parametrize(
    ("dim", "half", "interleaved"), [(16, 8, False), (40, 8, False), full(40, 8, True), full(15, 5, False)]
)
def test_in_place(device, dim, half, interleaved):
    values, (cos, sin) = heads(5, 6, dim), tables(6, half, np.float64)
    x, keywords = Guarded.holding(values, "padded"), {"interleaved": interleaved}
    report = nbkern.explain(nbkern.rope, x.array, cos, sin, out=x.array, **keywords)
    assert kernels_of(report) == ["rope"] and not report.scratch
    assert nbkern.rope(x.array, cos, sin, out=x.array, **keywords) is x.array
    assert_turned(x.read(), values, cos, sin, **keywords)


def test_out_may_overlap_x(device):
    values, (cos, sin) = heads(6, 6, 16), tables(6, 8, np.float64)
    x = nbkern.to_device(values)
    nbkern.rope(x, cos, sin, out=x.transpose(1, 0, 2))
    assert_turned(nbkern.to_host(x).transpose(1, 0, 2), values, cos, sin)


def test_tables_with_no_columns_turn_nothing(device):
    x = heads(3, 6, 16)
    np.testing.assert_array_equal(nbkern.rope(x, *tables(6, 0)), x)


def test_a_bad_position_on_the_device_reads_nothing(device):
    x, (cos, sin) = heads(2, 4, 32), (Guarded.holding(it).array for it in tables(9, 8, np.float16))
    x[..., -1] = np.inf
    got = nbkern.to_host(nbkern.rope(x, cos, sin, nbkern.to_device(np.array([-1, 9, 2**32 + 1, 3]))))
    assert not got[:, :3, :16].any() and got[:, 3, :16].all()
    np.testing.assert_array_equal(got[..., 16:], x[..., 16:])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": heads(8)}, ValueError, r"must be \(..., heads, L, dim\)"),
        ({"x": heads(3, 8), "layout": "bshd"}, ValueError, r"must be \(..., L, heads, dim\)"),
        ({"x": heads(2, 3, 8, dtype=np.int8)}, TypeError, "x has dtype int8"),
        ({"x": heads(2, 6, 8)}, ValueError, "has 6 positions, but the tables have only 5"),
        ({"cos": np.ones((5, 8)), "sin": np.ones((5, 8))}, ValueError, "pass the first half"),
        ({"sin": np.ones((4, 4))}, ValueError, r"sin \(4, 4\)"),
        ({"positions": [0, 5, 1]}, ValueError, r"positions\[1\] is 5; the tables have rows 0 to 4"),
        ({"positions": [0, 1, -1]}, ValueError, r"positions\[2\] is -1"),
        ({"positions": [0, 1]}, ValueError, r"must broadcast to \(3,\)"),
        ({"positions": [0.0, 1.0, 2.0]}, TypeError, "positions has dtype float64"),
        ({"layout": "sbhd"}, ValueError, "layout is 'sbhd'"),
        ({"interleaved": "no"}, ValueError, "True or False"),
    ],
)
def test_refusals(device, change, error, message):
    out, (cos, sin) = Guarded((2, 3, 8), np.float16), tables(5, 4)
    with pytest.raises(error, match=message):
        nbkern.rope(**{"x": heads(2, 3, 8), "cos": cos, "sin": sin, "out": out.array} | change)
    out.assert_untouched()
