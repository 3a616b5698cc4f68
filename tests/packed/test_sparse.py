"""2:4 sparse weights."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from support.arrays import Guarded
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.checking import PATHS, assert_product, bfloat16, kernels_of, random_array
from support.marks import full
from support.packed import Sparse, check_linear, random_codes, random_sparse

import nbkern
from nbkern import GemmConfig, PackedWeight, pack_weight, to_host
from nbkern.plan.card import A100, H100, RTX_4090

e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
DTYPES = np.float16, bfloat16, e4m3, e5m2, np.int8


def test_a_known_answer(device):
    weight = pack_weight(np.float16([[1, 0, 2, 0], [0, 3, 0, 4]]), "2:4")
    x = np.tile(np.float16([1, 2, 3, 4])[:, None, None], (1, 3, 2)).T
    np.testing.assert_array_equal(nbkern.linear(x, weight), np.tile([7, 22], (2, 3, 1)))


@pytest.mark.parametrize("dtype", [np.float16, *map(full, DTYPES[1:])], ids=lambda it: it.__name__)
def test_pruning_keeps_the_two_largest_and_the_first_of_equals(device, dtype):
    dense = np.random.default_rng(0).integers(-4, 5, (2, 11, 75)).astype(dtype)
    dense[0, 0, :4] = -128, 1, 2, 3
    fours = np.pad(dense.astype(float), [(0, 0), (0, 0), (0, 1)]).reshape(2, 11, 19, 4)
    np.put_along_axis(fours, np.argsort(-np.abs(fours), stable=True)[..., 2:], 0, -1)
    weight, expected = pack_weight(dense, "2:4", prune=True), fours.reshape(2, 11, 76)[..., :75]
    np.testing.assert_array_equal(to_host(weight.unpack()), expected)
    codes, *others = weight.to_codes()
    assert (codes.dtype, others, weight.format) == (dtype, [None, None], "2:4")
    np.testing.assert_array_equal(to_host(PackedWeight.from_codes(codes, None, format="2:4").unpack()), expected)
    np.testing.assert_array_equal(to_host(pickle.loads(pickle.dumps(weight)).unpack()), expected)


@pytest.mark.parametrize(
    ("path", "tile"),
    [
        ("sm90", None),
        full("sm80", None),
        full("portable", None),
        *(full("sm90", it) for it in ((128, 256), (256, 128), (128, 128), (128, 64), (64, 64), (64, 32))),
        *(full("sm80", it) for it in ((128, 128), (64, 64))),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["padded", full("transposed")])
def test_in_16_bits(device, path, tile, layout):
    weight, rows = random_sparse((264, 301) if tile else (77, 573), bfloat16), tile[1] + 8 if tile else 8
    with nbkern.options(sms=2):
        report = check_linear(
            device, path, weight, rows, bfloat16, layouts=(layout, "padded"), config=GemmConfig(tile=tile)
        )
    assert kernels_of(report)[0] == f"gemm_{path}"


@pytest.mark.full
@pytest.mark.parametrize(
    ("of_x", "of_weight"), [(np.float32, np.float16), (np.float16, bfloat16), (bfloat16, np.int8), (np.float16, e4m3)]
)
def test_other_types_than_the_activations_take_the_portable_path(device, of_x, of_weight):
    check_linear(device, "portable", random_sparse((20, 70), of_weight), 5, of_x, arch="auto", tf32=True)


@pytest.mark.parametrize(
    ("path", "of_a", "of_b", "block"),
    [
        ("sm90", e5m2, e4m3, None),
        full("sm90", e4m3, e4m3, 128),
        *(full(path, np.int8, np.int8, None) for path in PATHS),
        full("sm80", np.int8, np.int8, 128),
        full("sm80", e4m3, e5m2, None),
        full("portable", e4m3, e4m3, None),
        full("portable", np.int8, e4m3, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [7, full(270)])
def test_with_scales(device, path, of_a, of_b, block, rows):
    rng, weight = np.random.default_rng(3), random_sparse((144, 300), of_b)
    a, out = rng.integers(-4, 5, (rows, 300)).astype(of_a), Guarded((rows, 144), np.float32, "padded")
    scale_a, scale_b = (rng.choice(np.float32([0.5, 1, 4]), it) for it in ((rows, 1), (3 if block else 1, 144)))
    keywords = {"block_b": block and (block, 1), "out": out.array}
    with nbkern.options(arch="auto" if of_a != of_b and path == "portable" else path):
        assert nbkern.explain(nbkern.scaled_matmul, a, weight.packed().T, scale_a, scale_b, **keywords).path == path
        nbkern.scaled_matmul(a, weight.packed().T, scale_a, scale_b, **keywords)
    b = weight.codes.astype(float).T * scale_b.repeat(block or 300, 0)[:300]
    np.testing.assert_array_equal(out.read(), a.astype(float) * scale_a @ b)


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_experts(device, path):
    weight, x, sizes = (
        random_sparse((3, 70, 96)),
        random_array(np.random.default_rng(1), (30, 96), np.float16),
        [9, 0, 21],
    )
    with nbkern.options(arch=path):
        got = nbkern.grouped_matmul(x, weight.packed().mT, sizes, gather=np.arange(30)[::-1])
    assert_product(got[:, None], x[::-1, None], weight.codes.repeat(sizes, 0).mT)


@pytest.mark.full
def test_k_is_shared_out(device):
    check_linear(device, "sm90", random_sparse((70, 2100)), 4, config=GemmConfig(schedule="split_k", splits=3))


def test_refusals(device):
    dense, bytes_ = np.zeros((3, 14), np.float16), random_sparse((8, 128), np.int8)
    dense[2, 8:11] = np.nan, 1, -1
    for call, kind, words in (
        (Sparse(dense).packed, ValueError, r"weight\[2, 8:12\] has 3 non-zeros"),
        (Sparse(dense.astype(np.float32)).packed, TypeError, "weight has dtype float32"),
        (lambda: pack_weight(dense, "2:4", group=32), ValueError, "group is given"),
        (lambda: nbkern.matmul(bytes_.codes, bytes_.packed().T), TypeError, "in scaled_matmul"),
        (
            lambda: nbkern.grouped_matmul(bytes_.codes, Sparse(bytes_.codes[None]).packed().mT, [8]),
            ValueError,
            "no scale_a",
        ),
        (
            lambda: nbkern.scaled_matmul(bytes_.codes, random_codes((8, 128)).packed().T, 1.0, 1.0),
            TypeError,
            "only a 2:4",
        ),
        (lambda: pack_weight(dense, "int4", prune=True), ValueError, "only '2:4' prunes"),
        (
            lambda: nbkern.scaled_matmul(
                bytes_.codes, bytes_.packed().T, 1.0, np.ones((2, 8), np.float32), block_b=(64, 1)
            ),
            ValueError,
            "multiple of 128 deep",
        ),
    ):
        with pytest.raises(kind, match=words):
            call()


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS, ids=lambda it: it.target)
@pytest.mark.parametrize("dtype", [bfloat16, e4m3, np.int8], ids=lambda it: it.__name__)
def test_kernels_fit_every_card(card, dtype):
    with nbkern.options(device="emulator"):
        weight = random_sparse((256, 256), dtype).packed().T
    function = (
        nbkern.matmul if dtype == bfloat16 else lambda *it, config: nbkern.scaled_matmul(*it, 1.0, 1.0, config=config)
    )
    wide = [(128, 128)] if dtype == e4m3 else [(128, 256), (256, 128)]
    for tile in [*wide, (128, 64), (64, 16)] if card is H100 else [None]:
        config = GemmConfig(tile=tile)
        report, images = compiled_for(card, lambda it=config: function(unfilled((256, 256), dtype), weight, config=it))
        assert card not in (H100, RTX_4090, A100) or (report.path == "portable") == (card is A100 and dtype == e4m3)
        for image in images:
            assert_clean(image, card)
