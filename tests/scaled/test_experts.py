"""mixture_of_experts."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.cards import A100, H100, assert_compiles_cleanly, unfilled
from support.checking import PATHS, bfloat16, random_array
from support.experts import assert_experts, assert_gradients, kept_and_gradients, random_layer
from support.marks import full

import nbkern
from nbkern.ops.experts.training import experts_backward, experts_forward
from nbkern.ops.gemm.grouped.padding import Padding, padded_rows

WIDTHS = 64, 96, 72


def check(device, path, arrays, layout="padded", arch=None):
    """All is on the device, and so unchecked."""
    inputs = [Guarded.holding(it, layout) for it in arrays]
    out = Guarded((*arrays[0].shape[:-1], arrays[-1].shape[1]), arrays[0].dtype, layout)
    with nbkern.options(arch=arch or path):
        report = nbkern.explain(nbkern.mixture_of_experts, *(it.array for it in inputs), out=out.array)
        assert nbkern.mixture_of_experts(*(it.array for it in inputs), out=out.array) is out.array
    assert (report.device, place_of(out.array), report.path) == (device, device, path)
    assert_experts(out.read(), *arrays)
    for it in inputs:
        it.assert_untouched()
    return report


@pytest.mark.parametrize("path", [it if it == "sm90" else full(it) for it in PATHS])
@pytest.mark.parametrize("tokens", [1, 70])
def test_on_every_path(device, path, tokens):
    report = check(device, path, random_layer(tokens, 3, 5, WIDTHS, bfloat16))
    assert sum("gemm" in launch.kernel for launch in report.launches) == (3 if path == "portable" else 2)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_other_types(device, dtype):
    arrays = random_layer(9, 2, 3, (20, 13, 7), dtype)
    assert_experts(nbkern.mixture_of_experts(*arrays), *arrays)


def test_an_expert_out_of_range_adds_nothing(device):
    x, experts, shares, *weights = random_layer(6, 3, 5, WIDTHS, bfloat16)
    experts = experts.astype(np.int64) % 4
    experts[0], experts[1, 0], experts[2, 1], experts[3, 2] = -1, 5, 2**32, -(2**40)
    x[0] = shares[experts < 0] = np.nan
    for weight in weights:
        weight[4] = np.nan  # no token picks it
    check(device, "sm90", [x, experts, shares, *weights])


@pytest.mark.full
@pytest.mark.parametrize("layout", ["padded", "transposed", "stepped"])
def test_gradients_leave_out_idle_experts_and_bad_picks(device, layout):
    x, experts, shares, *weights = random_layer(150, 3, 5, WIDTHS, bfloat16)
    experts, grad = experts.astype(np.int64) % 4, random_array(np.random.default_rng(1), (150, 72), bfloat16)
    experts[0], experts[1, 0], experts[2, 1] = -1, 5, 2**32
    x[0] = grad[0] = shares[experts < 0] = np.nan
    for weight in weights:
        weight[4] = np.nan
    arrays = grad, x, experts, shares, *weights
    upstream, *layer = (Guarded.holding(it, layout).array for it in arrays)
    result, *kept = experts_forward(*layer)
    assert_experts(nbkern.to_host(result), *arrays[1:])
    got = list(map(nbkern.to_host, experts_backward(upstream, *kept, *layer)))
    assert_gradients(got, kept_and_gradients(*arrays)[1], bfloat16)
    assert not any(it[4].any() for it in got[2:])


@pytest.mark.full
@pytest.mark.parametrize(("card", "spilled"), [(H100, (8, 0)), (A100, (0, 128))], ids=["H100", "A100"])
def test_the_kernels_of_training_spill_next_to_nothing(card, spilled):
    def layer():
        picks = unfilled((8192, 2), np.int64), unfilled((8192, 2), np.float32)
        return unfilled((8192, 1024), bfloat16), *picks, *[unfilled((8, 1024, 1024), bfloat16)] * 3

    def backward():
        shapes = (8192, 1024), (padded_rows(16384, 8), 3072), (padded_rows(16384, 8), 1024)
        order = unfilled((Padding.length(16384, 8),), np.int32)
        experts_backward(*(unfilled(it, bfloat16) for it in shapes), order, *layer())

    assert_compiles_cleanly(card, lambda: experts_forward(*layer()), spilled[0])
    assert_compiles_cleanly(card, backward, spilled[1])


@pytest.mark.full
def test_float16_holds_what_fits_in_the_end(device):
    """The hidden values, and each expert's result, are far beyond its range."""
    x, experts, shares, *weights = random_layer(5, 2, 3, WIDTHS, np.float16)
    x[1:] *= 2000
    shares[1:] *= 1e-5
    check(device, "sm90", [x, experts, shares, *weights])


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(device, "sm90", random_layer((2, 3), 2, 3, WIDTHS, bfloat16), layout)


@pytest.mark.full
def test_more_picks_than_a_block_has_threads(device):
    check(device, "sm90", random_layer(700, 4, 7, (16, 32, 8), bfloat16))


@pytest.mark.parametrize("format", ["int4", full("mxfp4"), full("2:4")])
def test_packed_weights(device, format):
    x, experts, shares, *weights = random_layer(5, 2, 3, (128, 128, 64), bfloat16)
    packed = [nbkern.pack_weight(it, format, prune=format == "2:4") for it in weights]
    out = nbkern.mixture_of_experts(x, experts, shares, *packed)
    assert_experts(out, x, experts, shares, *(nbkern.to_host(it.unpack(bfloat16)) for it in packed))


def test_a_graph_replays_in_place_with_new_picks(device):
    arrays = random_layer(6, 3, 5, (64, 96, 64), bfloat16)
    x, experts, *others = map(nbkern.to_device, arrays)
    step = nbkern.capture(lambda: nbkern.mixture_of_experts(x, experts, *others, out=x))
    for picks in (arrays[1], np.full((6, 3), 2, np.int32)):
        x[...], experts[...] = arrays[0], picks
        assert_experts(nbkern.to_host(step()), arrays[0], picks, *arrays[2:])


@pytest.mark.full
@pytest.mark.parametrize(
    ("tokens", "k", "widths"),
    [(0, 2, WIDTHS), ((), 2, WIDTHS), (3, 0, WIDTHS), (3, 2, (0, 8, 8)), (3, 2, (8, 0, 8)), (3, 2, (8, 8, 0))],
)
def test_empty_axes(device, tokens, k, widths):
    arrays = random_layer(tokens, k, 3, widths, bfloat16)
    assert_experts(nbkern.mixture_of_experts(*arrays), *arrays)


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (1, lambda it: it + 5, ValueError, r"experts\[0, 0\] is \d; it must be 0 or more, and less than 5"),
        (1, lambda it: it / 1, TypeError, "experts has dtype float64"),
        (2, lambda it: it[:, :2], ValueError, r"shares \(4, 2\); they must be"),
        (2, lambda it: it.astype(int), TypeError, "shares has dtype int64"),
        (4, lambda it: it[:, 1:], ValueError, r"both must be \(experts, hidden, 64\)"),
        (5, lambda it: it.mT, ValueError, r"it must be \(5, outputs, 96\)"),
        (0, lambda it: it.astype(np.complex64), TypeError, "complex64"),
    ],
)
def test_refusals(device, place, change, error, message):
    arrays = random_layer(4, 3, 5, WIDTHS, np.float16)
    arrays[place] = change(arrays[place])
    with pytest.raises(error, match=message):
        nbkern.mixture_of_experts(*arrays)
