"""From floats, codes and checkpoints to a PackedWeight, and back."""

import copy
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16
from support.marks import full
from support.packed import E2M1, FORMATS, in_words, random_codes

from nbkern import PackedWeight, pack_weight, to_host

EACH_FORMAT = pytest.mark.parametrize("format", ["int4", *map(full, FORMATS[1:])])


def assert_means(weight, codes):
    assert (weight.shape, weight.format) == (codes.codes.shape, codes.format)
    np.testing.assert_array_equal(to_host(weight.unpack()), codes.weights)


@EACH_FORMAT
@pytest.mark.parametrize("is_reordered", [False, full(True)])
def test_the_codes_come_back(device, format, is_reordered):
    codes = random_codes((2, 11, 300), format, 96, has_zeros="int" in format)
    codes = codes.reordered(np.random.default_rng(0)) if is_reordered else codes
    weight = codes.packed()
    assert_means(weight, codes)
    np.testing.assert_array_equal(to_host(weight.mT.unpack(bfloat16)), codes.weights.mT.astype(bfloat16))
    for got, given in zip(weight.mT.to_codes(), (codes.codes, codes.scales, codes.zeros), strict=True):
        np.testing.assert_array_equal(got if got is None else to_host(got), given)
    assert_means(
        PackedWeight.from_codes(*weight.to_codes(), format=format, group=weight.group, g_idx=weight.g_idx), codes
    )
    plain, transposed = pickle.loads(pickle.dumps([weight, weight.mT]))
    assert_means(plain, codes)
    assert_means(transposed.mT, codes)


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    codes = random_codes((5, 70), group=32, has_zeros=True)
    arrays = (Guarded.holding(it, layout).array for it in (codes.codes.astype(np.int16), codes.scales, codes.zeros))
    assert_means(PackedWeight.from_codes(*arrays, format="int4", group=32), codes)


@pytest.mark.parametrize(
    ("format", "group", "size"), [("int4", 128, 8448), full("mxfp4", 32, 8704), full("int8", None, 16640)]
)
def test_it_takes_the_packed_bytes(device, format, group, size):
    assert random_codes((64, 256), format, group).packed().nbytes == size


@EACH_FORMAT
@pytest.mark.parametrize("dtype", [np.float16, full(bfloat16), full(np.float32)], ids=lambda it: it.__name__)
def test_each_weight_gets_the_nearest_code(device, format, dtype):
    sizes = np.array([1, 0, 1e-4, 300])[:, None]
    weights = (np.random.default_rng(0).standard_normal((4, 150)) * sizes).astype(dtype)
    weight, exact = pack_weight(weights, format, group=32), weights.astype(float)
    scales = to_host(weight.to_codes()[1]).astype(float)
    scales = 2 ** (scales - 127) if format == "mxfp4" else scales
    fp8 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
    levels = {"int4": np.arange(8), "int8": np.arange(128), "fp8": fp8, "mxfp4": E2M1[:8]}[format]
    steps = np.abs(np.abs(exact[..., None]) - scales.repeat(32, 1)[:, :150, None] * levels).min(-1)
    assert (np.abs(to_host(weight.unpack()) - exact) <= steps + 1e-6 * np.abs(exact)).all()
    fitted = np.maximum.reduceat(np.abs(exact), range(0, 150, 32), 1) / levels[-1]
    most, least = (1.5, 0.75) if format == "mxfp4" else (1.01, 0.99)
    assert ((least * fitted <= scales) & (scales <= most * fitted + 2.0**-24)).all()


@pytest.mark.parametrize(
    ("version", "format", "is_reordered"), [(1, "int4", True), full(2, "int4", False), full(1, "int8", False)]
)
def test_gptq(device, version, format, is_reordered):
    codes, bits = random_codes((24, 576), format, has_zeros=True), int(format[3:])
    codes = codes.reordered(np.random.default_rng(0)) if is_reordered else codes
    codes.zeros[:2, 0] = 0, 3
    ones = in_words(np.full((1, 32 // bits), 2 - version), bits, 1)
    arrays = in_words(codes.codes.T, bits, 0), in_words(codes.zeros.T, bits, 1) - ones, codes.scales.T
    for g_idx in [codes.g_idx] if is_reordered else [None, np.arange(576) // 128]:
        assert_means(weight := PackedWeight.from_gptq(*arrays, g_idx, version=version), codes)
        assert (weight.g_idx is None) != is_reordered


def test_awq(device):
    word, zeros, scales = np.int32([[0x75316420]]), np.int32([[0]]), np.ones((1, 8), np.float16)
    assert to_host(PackedWeight.from_awq(word, zeros, scales).unpack()).ravel().tolist() == [*range(8)]
    codes, order = (
        random_codes((16, 128), group=64, has_zeros=True),
        np.add.outer([0, 8], [0, 2, 4, 6, 1, 3, 5, 7]).ravel(),
    )
    assert_means(
        PackedWeight.from_awq(*(in_words(it[order].T, 4, 1) for it in (codes.codes, codes.zeros)), codes.scales.T),
        codes,
    )


@pytest.mark.parametrize(("format", "zeros"), [("int4", "packed"), full("int4", "signed"), full("int8", None)])
def test_compressed_tensors(device, format, zeros):
    codes, bits = random_codes((13, 250), format, has_zeros=bool(zeros)), int(format[3:])
    points = zeros and (in_words(codes.zeros, bits, 0) if zeros == "packed" else (codes.zeros - 8).astype(np.int8))
    arrays = in_words(codes.codes, bits, 1), codes.scales, np.array([13, 250]), points, np.full(250, -1)
    assert_means(PackedWeight.from_compressed_tensors(*arrays, group=128), codes)


@pytest.mark.parametrize(("terms", "rival"), [(576, 256), (552, 224)], ids=["whole groups", "a short last group"])
def test_a_group_that_the_shapes_leave_open_is_asked_for(device, terms, rival):
    codes = random_codes((13, terms), group=192)
    arrays = in_words(codes.codes, 4, 1), codes.scales, [13, terms]
    with pytest.raises(ValueError, match=f"fits groups of 192 and of {rival}"):
        PackedWeight.from_compressed_tensors(*arrays)
    assert_means(PackedWeight.from_compressed_tensors(*arrays, group=192), codes)


@pytest.mark.full
def test_gptq_with_one_group_and_a_last_word_that_is_not_full(device):
    codes = random_codes((8, 100), group=None, has_zeros=True)
    arrays = in_words(codes.codes.T, 4, 0), in_words(codes.zeros.T, 4, 1), codes.scales.T
    assert_means(PackedWeight.from_gptq(*arrays, np.zeros(100, np.int32), version=2), codes)
    assert PackedWeight.from_gptq(*arrays, version=2, group=-1).shape == (8, 104)


@pytest.mark.full
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_the_largest_weight_stays_finite(device, format, dtype):
    largest = ml_dtypes.finfo(dtype).max
    got = to_host(pack_weight(np.full((1, 1), largest), format).unpack(dtype)).item()
    assert (0.74 if format == "mxfp4" else 0.98) * float(largest) < got <= float(largest)


def test_mxfp4(device):
    codes = random_codes((2, 3, 64), "mxfp4")
    codes.scales[0, 0] = 0, 250
    blocks = (codes.codes[..., ::2] | codes.codes[..., 1::2] << 4).reshape(2, 3, 2, 16)
    for it in (blocks, np.asfortranarray(blocks)):
        assert_means(PackedWeight.from_mxfp4(it, codes.scales), codes)


def test_symmetric_zero_points_are_not_stored(device):
    codes = random_codes((8, 128))
    weight = PackedWeight.from_gptq(in_words(codes.codes.T, 4, 0), np.int32([[0x77777777]]), codes.scales.T, version=1)
    assert_means(weight, codes)
    assert weight.nbytes == replace(codes, zeros=np.full((8, 1), 8)).packed().nbytes == codes.packed().nbytes


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_refusals(device):
    good, floats = random_codes((8, 64), group=32, has_zeros=True), np.ones((2, 40), np.float16)
    gptq = in_words(good.codes.T, 4, 0), in_words(good.zeros.T, 4, 1), good.scales.T
    for call, kind, words in (
        (
            replace(good, codes=changed(good.codes, (3, 9), 16)).packed,
            ValueError,
            r"codes\[3, 9\] is 16; it must be 0 to 15",
        ),
        (replace(good, zeros=changed(good.zeros, (2, 1), -1)).packed, ValueError, r"zeros\[2, 1\] is -1"),
        (replace(good, scales=changed(good.scales, (5, 1), np.nan)).packed, ValueError, r"scales\[5, 1\] is nan"),
        (
            lambda: PackedWeight.from_gptq(*gptq[:2], changed(gptq[2], (1, 5), -np.inf), version=2),
            ValueError,
            r"scales\[1, 5\] is -inf",
        ),
        (replace(good, zeros=good.scales).packed, TypeError, "zeros has dtype float16"),
        (replace(good, group=64).packed, ValueError, r"scales has shape \(8, 2\); it must be \(8, 1\)"),
        (replace(good, group=16).packed, ValueError, "group is 16"),
        (replace(good, format="fp8").packed, TypeError, "codes has dtype uint8; it must be float8_e4m3fn"),
        (replace(good, format="nf4").packed, ValueError, "format is 'nf4'"),
        (replace(good, codes=good.codes[:0]).packed, ValueError, r"codes has shape \(0, 64\)"),
        (
            lambda: PackedWeight.from_gptq(*gptq, changed(np.zeros(64, int), 5, 2), version=2),
            ValueError,
            r"g_idx\[5\] is 2",
        ),
        (lambda: PackedWeight.from_gptq(*gptq, version=3), ValueError, "version is 3"),
        (
            lambda: PackedWeight.from_gptq(gptq[0], np.zeros((2, 3), np.int32), gptq[2], version=1),
            ValueError,
            "neither 4 bits",
        ),
        (lambda: PackedWeight.from_awq(*gptq), ValueError, "scales has shape"),
        (
            lambda: PackedWeight.from_mxfp4(np.zeros((2, 1, 16), np.uint8), np.uint8([[1], [255]])),
            ValueError,
            r"scales\[1, 0\]",
        ),
        (lambda: pack_weight(changed(floats, (1, 33), np.inf), "int4"), ValueError, r"weight\[1, 33\] is inf"),
        (lambda: pack_weight(floats, "mxfp4", group=64), ValueError, "that of mxfp4 is 32"),
        (PackedWeight, TypeError, "pack_weight"),
    ):
        with pytest.raises(kind, match=words):
            call()
    assert_means(copy.deepcopy(good.packed()), good)
