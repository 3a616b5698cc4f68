"""Shapes, layouts and frameworks; inputs with known answers; and what is refused."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import PATHS, bfloat16, kernels_of
from support.conv import HOPPER, Layer, assert_close, check_backward, check_forward, held
from support.frameworks import WITH_ALLOCATORS, everywhere, framework
from support.marks import full

import nbkern
from nbkern import GemmConfig

PLAIN = Layer(2, 64, 64, (9, 7))
SMALL = Layer(2, 4, 4, (5, 6), groups=4)
# The GEMM on each path, and the direct kernels.
WAYS = pytest.mark.parametrize(
    ("path", "config"),
    [("sm90", GemmConfig(tile=(64, 64))), *(full(it, GemmConfig(tile=(64, 64))) for it in PATHS[1:]), ("auto", None)],
)


@nbkern.prologue
def plus_one(value):
    return value + 1


def assert_right(layer, got, x, weight):
    assert_close(got, layer.forward(x, weight), layer.forward(abs(x), abs(weight)), weight[0].size)


def is_channels_last(array):
    return np.moveaxis(array, 1, -1).flags.c_contiguous


@WAYS
def test_known_answers(device, path, config):
    with nbkern.options(arch=path):
        pixel = np.float16([0, 0, 0, 5]).reshape(1, 4, 1, 1)
        got = nbkern.conv2d(pixel, np.ones((16, 2, 1, 1), np.float16), groups=2, config=config)
        assert got.ravel().tolist() == [0] * 8 + [5] * 8
        x, weight, grad = np.ones((1, 1, 6), np.float16), np.float16([[[1, 2, 3]]]), np.ones((1, 1, 2), np.float16)
        gradients = nbkern.conv_backward(grad, x, weight, stride=2, config=config)
        assert [it.ravel().tolist() for it in gradients] == [[1, 2, 4, 2, 3, 0], [2, 2, 2], [2]]
        zeros, ones = np.zeros((1, 3, 3), np.float16), np.ones((1, 1, 3, 3), np.float16)
        got = nbkern.conv2d(zeros, ones, padding=1, prologue=plus_one, config=config)
        assert got.tolist() == [[[4, 6, 4], [6, 9, 6], [4, 6, 4]]]


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("sm90", replace(PLAIN, stride=(4, 1))),
        ("sm90", Layer(2, 112, 128, (9, 7), 3, (4, 1), groups=2)),
        ("sm90", Layer(2, 3, 64, (19, 17), 7, 2, 3)),
        ("auto", Layer(2, 40, 40, (9, 11), 3, 1, 0, groups=40)),
        ("auto", Layer(2, 40, 40, (9, 14), 3, 4, 0, groups=40)),
        full("sm90", Layer(2, 56, 64, (9, 7), 3, (4, 1))),
        full("sm80", Layer(2, 24, 64, (9, 7), 3, (4, 1), groups=2)),
        full("portable", Layer(2, 26, 64, (9, 7), 3, (4, 1), groups=2)),
    ],
    ids=str,
)
def test_nan_reaches_only_what_reads_it(device, path, layer):
    """Not the next image, group or pixel, nor through pixels that a stride leaves out."""
    x, weight, grad = layer.drawn()
    config = None if path == "auto" or layer.channels == 3 else GemmConfig(tile=(64, 64), swap=False, schedule="tiles")
    x[0, -1, 2, -1] = np.nan
    with nbkern.options(arch=path):
        check_backward(device, layer, arrays=(x, weight, grad), wanted=["weight"], config=config)
        x[1] = np.nan
        _, got = check_forward(device, layer, arrays=(x, weight), config=config)
    assert np.isfinite(got[0]).mean() > 0.5


@pytest.mark.parametrize(
    "keywords",
    [{"config": GemmConfig(tile=(64, 64, 32), cluster=(1, 1), ping_pong=False, stages=3)}, full({"tf32": True})],
    ids=str,
)
def test_float32_keeps_its_range_on_the_tensor_cores(device, keywords):
    x, weight, grad = PLAIN.drawn(np.float32)
    x[0, 3, 4, 0], x[1, 5, 8, 6] = np.finfo(np.float32).max, np.inf
    report, got = check_forward(device, PLAIN, arrays=(x, weight / 64), **keywords)
    assert report.path == "sm90" and np.isfinite(got[0]).all() and np.isinf(got[1, :, 7:, 5:]).all()
    if "tf32" in keywords:
        check_backward(device, PLAIN, arrays=(x, weight, grad / 64), **keywords)


@pytest.mark.parametrize("layout", [it if it in ("reversed", "misaligned") else full(it) for it in LAYOUTS])
@pytest.mark.parametrize("layer", [full(PLAIN), SMALL], ids=str)
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_any_strides(device, check, layer, layout):
    check(device, layer, layouts=(layout,) * 3)


def test_broadcast_operands(device):
    x, weight, _ = PLAIN.drawn()
    x, weight = np.broadcast_to(x[:1, :, :1], x.shape), np.broadcast_to(weight[:, :, :1, :1], weight.shape)
    assert_right(PLAIN, nbkern.conv2d(x, weight, padding=1, config=HOPPER), x, weight)


@pytest.mark.parametrize("name", [*everywhere(*WITH_ALLOCATORS), "numpy"])
def test_a_channels_last_x_gives_a_channels_last_result(device, name):
    x, weight, grad = SMALL.drawn()
    kind = None if name == "numpy" else framework(name)
    put, get = (kind.put, kind.get) if kind else (np.asarray, np.asarray)
    if name == "numba":  # whose arrays can be made with any strides, but not turned
        from numba import cuda

        moved = put(np.moveaxis(x, 1, -1).copy())
        strides = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1).strides
        last, get = cuda.devicearray.DeviceNDArray(x.shape, strides, x.dtype, gpu_data=moved.gpu_data), nbkern.to_host
    else:
        moved = put(np.moveaxis(x, 1, -1).copy())
        last = moved.permute(0, 3, 1, 2) if name == "torch" else moved.transpose(0, 3, 1, 2)

    def strides_of(array):
        return tuple(2 * it for it in array.stride()) if name == "torch" else tuple(array.strides)

    for _ in range(3):  # the later calls take the short way
        result = nbkern.conv2d(last, put(weight), **SMALL.keywords)
        assert type(result) is type(last) and strides_of(result) == strides_of(last)
        assert_right(SMALL, get(result), x, weight)
    grad_x, grad_weight, _ = nbkern.conv_backward(put(grad), last, put(weight), **SMALL.keywords)
    assert strides_of(grad_x) == strides_of(last) and strides_of(grad_weight) == weight.strides
    assert strides_of(nbkern.conv2d(put(x), put(weight), **SMALL.keywords)) == x.strides


def test_large_host_arrays_keep_their_order(device, monkeypatch):
    monkeypatch.setattr("nbkern.runtime.staging.STAGED_BYTES", 64)
    x, weight, _ = SMALL.drawn()
    got = nbkern.conv2d(np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1), weight, **SMALL.keywords)
    assert is_channels_last(got)
    assert_right(SMALL, got, x, weight)


@pytest.mark.parametrize("is_batched", [True, False])
def test_nhwc_moves_the_channels_of_x_the_residual_and_the_result(device, is_batched):
    layer = replace(SMALL, images=1 + is_batched)
    x, weight, other = layer.drawn()

    def moved(array):
        return np.moveaxis(array, 1, -1).copy()[slice(None) if is_batched else 0]

    keywords = layer.keywords | {"layout": "nhwc"}
    got = nbkern.conv2d(moved(x), weight, residual=moved(other), **keywords)
    assert got.flags.c_contiguous
    np.testing.assert_allclose(got, moved(layer.forward(x, weight) + other), atol=1e-2)
    of_x, *others = layer.gradients(other, x, weight)
    for got, expected in zip(
        nbkern.conv_backward(moved(other), moved(x), weight, **keywords), (moved(of_x), *others), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("same", ((1, 2), (3, 3))),
        ("valid", 0),
        ([1, 2], (1, 2)),
        ((2,), 2),
        (np.int64(1), 1),
        ([[0, 1], [2, 3]], ((0, 1), (2, 3))),
    ],
)
def test_ways_to_give_the_padding(device, given, meant):
    layer = Layer(1, 4, 4, (8, 9), (4, 3), 1, meant, (1, 3), 4)
    x, weight, _ = layer.drawn()
    assert_right(layer, nbkern.conv2d(x, weight, padding=given, dilation=[1, 3], groups=4), x, weight)


def test_out_may_be_an_input(device):
    x, weight, _ = SMALL.drawn()
    array = held(x)
    assert nbkern.conv2d(array.array, weight, residual=array.array, out=array.array, **SMALL.keywords) is array.array
    np.testing.assert_allclose(array.read(), SMALL.forward(x, weight) + x, atol=1e-2)
    array = held(x)
    _, got, _ = nbkern.conv_backward(array.array, x, weight, out=array.array, **SMALL.keywords)
    expected = SMALL.gradients(x, x, weight)
    np.testing.assert_allclose(array.read(), expected[0], atol=1e-2)
    np.testing.assert_allclose(nbkern.to_host(got), expected[1], rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    "changes", [{"images": 0}, {"channels": 0}, {"filters": 0}, {"size": (0, 4), "padding": 2}], ids=str
)
@pytest.mark.parametrize("transposed", [False, full(True)])
def test_empty_arrays(device, changes, transposed):
    layer = replace(Layer(2, 3, 5, (4, 4), transposed=transposed and "size" not in changes), **changes)
    bias = np.arange(layer.filters, dtype=np.float16)
    check_forward(device, layer)
    check_forward(device, layer, bias=bias, after=lambda it: it + bias[:, None, None])
    check_backward(device, layer)


def test_types_promote_and_the_result_may_be_wider(device):
    x, weight, _ = SMALL.drawn()
    assert check_forward(device, SMALL, dtype=np.float16)[1].dtype == np.float16
    for keywords, other in (({"dtype": np.float32}, weight), ({}, weight.astype(bfloat16))):
        got = nbkern.conv2d(x, other, **SMALL.keywords, **keywords)
        assert got.dtype == np.float32
        assert_right(SMALL, got, x, other.astype(np.float64))


@pytest.mark.parametrize("layer", [replace(PLAIN, images=6), replace(SMALL, size=(20, 30))], ids=str)
def test_the_gradients_have_the_same_bits_each_time(device, layer):
    keywords = {"config": replace(HOPPER, schedule="split_k") if layer.groups == 1 else None}
    runs = []
    for seed in range(2):
        with nbkern.options(seed=seed):
            runs.append(check_backward(device, layer, **keywords)[1])
    np.testing.assert_equal(*runs)


def test_other_image_sizes_compile_nothing(device, monkeypatch):
    for layer, config in ((PLAIN, HOPPER), (SMALL, None)):
        sizes = [(9, 7), (1, 1), (30, 4), (5, 17), (2, 2)]
        reports = [check_forward(device, replace(layer, size=it), config=config)[0] for it in sizes]
        assert len({report.launches[-1].ptx for report in reports}) == 1, list(map(kernels_of, reports))


def test_a_captured_step(device):
    x, weight, _ = SMALL.drawn()
    given, filters = held(x).array, nbkern.to_device(weight)
    graph = nbkern.capture(lambda: nbkern.conv2d(given, filters, **SMALL.keywords))
    given[...] = x[::-1]
    assert_right(SMALL, nbkern.to_host(graph()), x[::-1], weight)


def ones(*shape, dtype=np.float16):
    return np.broadcast_to(np.ones((), dtype), shape)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"groups": 4}, ValueError, "groups is 4, which does not divide the 6 channels of x"),
        ({"groups": 3}, ValueError, "does not divide the 4 channels of weight"),
        ({"groups": 2}, ValueError, "with 6 channels, and groups is 2"),
        ({"x": ones(2, 5, 7, 6)}, ValueError, "pass layout='nhwc'"),
        ({"groups": 0}, ValueError, "groups is 0"),
        ({"groups": True}, ValueError, "groups is True"),
        ({"weight": ones(4, 6, 3, 8)}, ValueError, "kernel is larger than the padded input: along axis 1"),
        ({"dilation": 3}, ValueError, "3 taps span 7 pixels, and x has 5"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": (1, 1, 1)}, ValueError, "stride is (1, 1, 1)"),
        ({"stride": 1.0}, ValueError, "stride is 1.0"),
        ({"dilation": (1, -1)}, ValueError, "dilation is (1, -1)"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": ((1, 1), 1)}, ValueError, "must be 2 pairs"),
        ({"padding": "full"}, ValueError, "'same' or 'valid'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"padding": 2**30 - 2**20}, ValueError, "over 1,073,217,536 pixels"),
        ({"x": ones(2**15, 6, 2**8, 2**8)}, ValueError, "All images together can have 1,073,217,536 pixels"),
        ({"output_padding": 1, "stride": 2}, ValueError, "only a transposed convolution"),
        ({"layout": "nlc"}, ValueError, "layout is 'nlc'"),
        ({"x": ones(5, 7)}, ValueError, "(images, channels, height, width)"),
        ({"weight": ones(4, 6, 3)}, ValueError, "taps of 2 axes"),
        ({"weight": ones(4, 6, 0, 3)}, ValueError, "weight has shape (4, 6, 0, 3)"),
        ({"bias": ones(6)}, ValueError, "bias has shape (6,)"),
        ({"residual": ones(2, 3, 5, 4)}, ValueError, "residual has shape"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"weight": ones(4, 6, 3, 3, dtype=np.int8)}, TypeError, "weight is int8"),
        ({"x": ones(2, 6, 5, 7, dtype=np.complex64)}, TypeError, "x is complex64"),
        ({"epilogue": plus_one}, TypeError, "marked with @nbkern.epilogue"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_changes_nothing(device, changes, error, words):
    out = Guarded((2, 4, 3, 5), np.float16)
    with pytest.raises(error, match=re.escape(words)):
        nbkern.conv2d(**{"x": ones(2, 6, 5, 7), "weight": ones(4, 6, 3, 3), "out": out.array} | changes)
    out.assert_untouched()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"output_padding": 1}, ValueError, "less than the stride"),
        ({"padding": 4}, ValueError, "the result has no pixels"),
        ({"weight": ones(4, 6, 3, 3)}, ValueError, "(channels, result's channels / groups)"),
        ({"weight": ones(6, 1, 99, 99), "stride": 98}, ValueError, "9,604 subgrids"),
    ],
)
def test_so_is_a_transposed_one(device, changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        nbkern.conv_transpose2d(**{"x": ones(2, 6, 5, 7), "weight": ones(6, 4, 3, 3)} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"grad_out": ones(2, 4, 5, 7)}, ValueError, "it must be the result's, (2, 4, 3, 5)"),
        ({"weight": ones(4, 6)}, ValueError, "one to three of taps"),
        ({"wanted": ["input"]}, ValueError, "wanted is ['input']"),
        ({"wanted": ()}, ValueError, "wanted is ()"),
        ({"transposed": "no"}, ValueError, "transposed"),
        ({"x": ones(2, 6, 5, 7, dtype=np.uint8)}, TypeError, "A gradient would be uint8"),
    ],
)
def test_so_are_its_gradients(device, changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        nbkern.conv_backward(
            **{"grad_out": ones(2, 4, 3, 5), "x": ones(2, 6, 5, 7), "weight": ones(4, 6, 3, 3)} | changes
        )
