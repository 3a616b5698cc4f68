"""A user's function on arrays gives what Python gives for each element."""

import math

import numpy as np
import pytest
from support.arithmetic import assert_as_numpy, placed
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16
from support.marks import full

import nbkern

GAIN = 2.0


@nbkern.elementwise
def leaky(x, shift, slope=0.25, *, limit=None):
    y = x + shift if x + shift > 0 else slope * (x + shift)
    return y if limit is None else min(y, limit)


@nbkern.elementwise
def polar(x, y):
    return math.hypot(x, y), x > y


@nbkern.elementwise
def halved(n):
    return n / 2


def operands(shape=(37, 48), dtype=np.float32):
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape).astype(dtype), rng.standard_normal(shape[-1]).astype(dtype)


def leaky_formula(x, shift, slope=0.25):
    total = x.astype(np.float64) + shift
    return np.where(total > 0, total, slope * total)


@pytest.mark.parametrize("layout", [it if it in ("padded", "transposed", "misaligned") else full(it) for it in LAYOUTS])
def test_any_layout_of_an_operand_and_of_out(device, layout):
    x, shift = operands()
    out = Guarded(x.shape, x.dtype, layout)
    assert leaky(placed(x, layout), placed(shift), out=out.array) is out.array
    np.testing.assert_array_equal(out.read(), leaky_formula(x, shift).astype(np.float32))
    assert_as_numpy(device, leaky(placed(x, layout), placed(shift)), out.read())


@pytest.mark.parametrize("count", [0, 1, 7, 8, 2048, 2055, 5000])
def test_whole_vectors_and_the_elements_after_them(device, count):
    (x, shift), out = operands((count,), bfloat16), Guarded((count,), bfloat16)
    arguments = placed(x), placed(shift)
    leaky(*arguments, out=out.array)
    np.testing.assert_array_equal(out.read(), leaky_formula(x, shift).astype(bfloat16))  # rounded once
    launches = nbkern.explain(leaky, *arguments).launches
    assert len(launches) == bool(count) and all("ld.global.v4" in it.ptx for it in launches if count > 1)


def test_keywords_defaults_and_host_arrays(device):
    x, shift = operands()
    found = leaky(x, limit=1, slope=0.5, shift=shift)
    assert type(found) is np.ndarray and found.dtype == np.float32
    np.testing.assert_array_equal(found, np.minimum(leaky_formula(x, shift, 0.5), 1).astype(np.float32))
    expected = leaky_formula(x, shift).astype(np.float32)
    assert leaky(x, shift, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_tensors_give_a_tensor(device):
    torch = pytest.importorskip("torch")
    x, shift = operands()
    tensors = [torch.from_numpy(it).to("cuda" if device == "gpu" else "cpu") for it in (x, shift)]
    found = leaky(*tensors)
    assert found.device == tensors[0].device
    np.testing.assert_array_equal(found.cpu().numpy(), leaky_formula(x, shift).astype(np.float32))


def test_a_tuple_gives_several_results_of_the_promoted_or_given_types(device):
    x, y = operands(dtype=np.float16)
    size, is_larger = polar(placed(x), y.astype(np.float32), dtype=(None, bool))
    assert_as_numpy(device, size, np.hypot(x.astype(np.float64), y).astype(np.float32), units=3)
    assert_as_numpy(device, is_larger, x > y)
    assert [it.dtype for it in polar(3, 4.0)] == [np.float64] * 2 and polar(3, 4.0) == (5, 0)


def test_integers_are_exact_and_the_function_never_sees_padding(device):
    @nbkern.elementwise
    def collatz_steps(n):
        steps = 0
        while n != 1:  # it would never end for 0
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    starts = np.array([1, 27, 2**60 + 1])
    assert_as_numpy(device, collatz_steps(placed(starts)), [collatz_steps.__wrapped__(int(n)) for n in starts])


def test_a_float_is_not_cut_to_an_integer_unless_that_is_asked_for(device):
    n = np.array([3, 2**24 + 1], np.int32)
    with pytest.raises(nbkern.Error, match=r"^[^\n]*test_elementwise.*\nhalved gives a float.*int32.*np\.float32$"):
        halved(n)
    np.testing.assert_array_equal(halved(n, dtype=np.float64), n / 2, strict=True)
    np.testing.assert_array_equal(halved(n, dtype=np.int32), n // 2, strict=True)


def test_only_plain_functions_can_be_called_from_one(device):
    with pytest.raises(nbkern.Error, match="halved is marked"):
        nbkern.elementwise(lambda x: halved(x))(1.0)


def test_a_changed_global_takes_effect(device, monkeypatch):
    gained, x = nbkern.elementwise(lambda x: GAIN * x), placed(np.ones(4, np.float32))
    assert_as_numpy(device, gained(x), np.full(4, 2, np.float32))
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert_as_numpy(device, gained(x), np.full(4, 5, np.float32))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nbkern.elementwise(math.sin), "marks a Python function"),
        (lambda: nbkern.elementwise(lambda *values: 0), r"no \* or \*\*"),
        (lambda: nbkern.elementwise(lambda x, out: 0), "none called out"),
        (lambda: leaky(1.0), "missing a required argument: 'shift'"),
        (lambda: leaky(1.0, None), "shift is None"),
        (lambda: leaky(1.0, "2"), "shift is a str"),
        (lambda: leaky(1.0, 2j), "only real numbers"),
        (lambda: polar(1.0, 2.0, dtype=(bool,)), "has 2 results"),
        (lambda: polar(1.0, 2.0, out=(np.empty(()),) * 2), "out is a tuple"),
        (lambda: halved(np.ones(2), out=np.ones(2, np.float32)), "out has dtype float32"),
        (lambda: nbkern.matmul(np.ones((2, 2)), np.ones((2, 2)), epilogue=halved), "@nbkern.epilogue"),
    ],
)
def test_misuse_is_explained(device, misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()
