"""Assignment, conversion, indexing by arrays and concatenation."""

import itertools

import numpy as np
import pytest
from support.arithmetic import DTYPES, FLOATS, assert_as_numpy, drawn_values, on_host, placed
from support.arrays import Guarded
from support.marks import full

import nbkern
from nbkern.plan.dtypes import BY_NAME

VALUES = np.random.default_rng(0).standard_normal((40, 48), np.float32)


@pytest.mark.parametrize(
    "statement",
    [
        "x[3:, 4:8] = 0.1",
        "x[-1, 2] = np.int8(7)",
        "x[::2] = np.arange(48)",
        "x[0, :3] = [1, 2, 3]",
        "x[0] = x[None, 1]",
        "x[1:] = x[:-1]",
        "x[...] = x[::-1, ::-1]",
        "x[:, :40] = x[:, :40].T",
        "x[:] = x[:, :1]",
        "x[5:5] = x[0]",
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", full("transposed"), full("byte_swapped")])
def test_assignment_is_numpys_overlaps_included(device, statement, layout):
    guarded, expected = Guarded.holding(VALUES, layout), VALUES.copy()
    for x in (guarded.array, expected):
        exec(statement, {"x": x, "np": np})
    np.testing.assert_array_equal(guarded.read(), expected)


@pytest.mark.parametrize(
    "statement",
    ["x[:] = new", "x[3:7] = new[:4]", "x[2, 5:] = new[0, 5:]", "x[1, 1] = new[0, 0, ...]", "x[0, :2] = [1, 0.1]"],
)
@pytest.mark.parametrize("layout", ["contiguous", "misaligned"])
def test_host_data_that_lies_as_its_target_does_takes_no_kernel_or_memory(device, monkeypatch, statement, layout):
    guarded, expected = Guarded.holding(VALUES, layout), VALUES.copy()
    with monkeypatch.context() as patch:
        patch.setattr("nbkern.ops.arrays.copies.run", None)
        for x in (guarded.array, expected):
            exec(statement, {"x": x, "new": -VALUES})
    np.testing.assert_array_equal(guarded.read(), expected)


def test_an_assignment_of_host_data_is_only_rehearsed_or_refused_where_any_call_is(device):
    guarded = Guarded(VALUES.shape, np.float32)
    arguments = guarded.array.__setitem__, ..., VALUES
    nbkern.explain(*arguments)
    nbkern.precompile(arguments[0], [arguments[1:]])
    with pytest.raises(ValueError, match="the value is on the host"):
        nbkern.capture(*arguments)
    other = "gpu" if device == "emulator" else "emulator"
    with nbkern.options(device=other), pytest.raises(ValueError, match="the options say"):
        guarded.array[:] = VALUES
    graph = nbkern.capture(guarded.array.__setitem__, ..., VALUES.tolist())
    guarded.assert_untouched()
    graph()
    np.testing.assert_array_equal(guarded.read(), VALUES)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int8", -1.7), ("uint64", [2**63 + 1, 1]), full("bool", 0.5), full("complex64", 2)],
)
def test_an_assigned_number_is_converted_as_numpy_does(device, dtype, value):
    guarded, expected = Guarded((2,), dtype), np.empty(2, BY_NAME[dtype].numpy)
    guarded.array[:] = expected[:] = value
    assert guarded.read().tobytes() == expected.tobytes()


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), full("float8_e5m2", 57344)])
def test_an_assigned_number_saturates_fp8_as_a_list_does(device, dtype, largest):
    values, x = [1e6, -np.inf, np.nan, 2], Guarded((2, 4), dtype)
    x.array[0] = values
    for at, value in enumerate(values):
        x.array[1, at] = value
    np.testing.assert_array_equal(x.read().astype(np.float32), [[largest, -largest, np.nan, 2]] * 2)


@pytest.mark.parametrize(
    "dtype", [it if it.name in ("bfloat16", "complex64") else full(it) for it in BY_NAME.values()], ids=str
)
def test_copies_and_rows_keep_every_bit(device, dtype):
    raw = np.random.default_rng(1).integers(0, 2 if dtype.kind == "bool" else 256, (64, 64 * dtype.itemsize), np.uint8)
    values = raw.view(dtype.numpy)
    array = placed(values)
    for found, expected in ((array.copy(), values), (np.copy(array.T), values.T), (array[[5, -1]], values[[5, -1]])):
        assert found._address != array._address and found.strides == (64 * dtype.itemsize, dtype.itemsize)
        assert nbkern.to_host(found).tobytes() == expected.tobytes()


def conversions():
    usual = {("float64", "float16"), ("float32", "uint8"), ("int64", "bfloat16"), ("float16", "bool")}
    for pair in itertools.permutations(DTYPES, 2):
        names = tuple(it.name for it in pair)
        yield pytest.param(*pair, id="-".join(names), marks=[pytest.mark.full] * (names not in usual))


@pytest.mark.parametrize(("source", "target"), list(conversions()))
def test_astype(device, source, target):
    is_cut = source in FLOATS and target not in FLOATS and target.kind != "b"  # beyond its range, C leaves that open
    values = drawn_values(np.random.default_rng(0), 203, source, corners=0 if is_cut else 0.3)
    values = abs(values) if is_cut and target.kind == "u" else values
    array = placed(values)
    assert_as_numpy(device, array.astype(target), on_host(values.astype, target))
    assert np.astype(array, source, copy=False) is array


@pytest.mark.parametrize(
    "expression",
    ["x[i]", "x[:, 0][i]", "x[i[0, 0], 4:]", "x[[]]", "x[np.array([39, -40]), ..., None]", full("x.T[i, ::-2]")],
)
def test_rows_by_index(device, expression):
    indices = np.random.default_rng(0).integers(-40, 40, (3, 70), np.int32)
    found = eval(expression, {"np": np, "x": placed(VALUES), "i": placed(indices)})
    assert_as_numpy(device, found, eval(expression, {"np": np, "x": VALUES, "i": indices}))


@pytest.mark.parametrize("indices", [np.array([40, -41, 2**32, -(2**63), 1]), full(np.uint64([2**64 - 1] * 4 + [1]))])
def test_a_bad_index_on_the_device_reads_as_zeros(device, indices):
    assert_as_numpy(device, placed(VALUES)[placed(indices)], np.pad(VALUES[1:2], ((4, 0), (0, 0))))


@pytest.mark.parametrize("axis", [0, -1, None])
def test_concatenate(device, axis):
    parts = [VALUES[:40, :40], VALUES.T[:40].astype(np.float16), np.zeros((0, 40) if axis == 0 else (40, 0), np.int8)]
    found = np.concatenate([placed(parts[0]), *parts[1:]], axis)
    assert_as_numpy(device, found, np.concatenate(parts, axis))


def test_concatenate_into_an_out_that_holds_its_parts(device):
    guarded = Guarded.holding(VALUES)
    np.concatenate([guarded.array[7:], guarded.array[:7]], out=guarded.array)
    np.testing.assert_array_equal(guarded.read(), np.roll(VALUES, -7, 0))
