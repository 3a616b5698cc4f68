"""`nbkern.torch.conv2d` and its kin, against PyTorch's in float64."""

from functools import partial

import numpy as np
import pytest
from support.conv import drawn_layer
from support.marks import full
from support.pytorch import assert_near, check_gradients, random_tensors, torch

import nbkern.torch as nt

F = torch.nn.functional
CALLS = {
    "conv2d": ((2, 4, 5, 6), (4, 1, 3, 3), (1, 1, 1, 4)),
    "conv_transpose1d": ((2, 2, 5), (2, 3, 3), (2, 1, 1)),
    "conv1d": ((3, 9), (2, 3, 4), (1, "same", 2)),
    "conv3d": ((1, 2, 3, 4, 3), (2, 2, 2, 2, 2), ((1, 2, 1), (0, 1, 1))),
    "conv_transpose2d": ((1, 4, 3, 3), (4, 1, 2, 3), ([2, 1], 0, (1, 0), 2, 2)),
    "conv_transpose3d": ((2, 2, 2, 2), (2, 2, 2, 2, 2), ()),
}
EACH = pytest.mark.parametrize("name", [it if at < 2 else full(it) for at, it in enumerate(CALLS)])


def operands_of(place, name, dtype):
    x, weight, numbers = CALLS[name]
    filters = getattr(F, name)(torch.zeros(x), torch.zeros(weight), None, *numbers).shape[1 - len(weight)]
    return random_tensors(place, dtype, x, weight, (filters,))


def both(name):
    return [lambda *it, own=own: getattr(own, name)(*it, *CALLS[name][2]) for own in (nt, F)]


@pytest.mark.parametrize("seed", range(20))
def test_the_tests_own_reference_is_pytorch_s(seed):
    layer = drawn_layer(np.random.default_rng(seed), [1, 2, 3])
    arrays, rank = layer.drawn(np.float64), len(layer.size)
    x, weight, grad = (torch.from_numpy(it).requires_grad_() for it in arrays)
    pads, keywords = [it for pair in layer.pads[::-1] for it in pair], layer.keywords | {"padding": 0}
    if layer.transposed:
        result = F.pad(getattr(F, f"conv_transpose{rank}d")(x, weight, **keywords), [-it for it in pads])
    else:
        del keywords["output_padding"]
        result = getattr(F, f"conv{rank}d")(F.pad(x, pads), weight, **keywords)
    ours = layer.forward(*arrays[:2]), *layer.gradients(arrays[2], *arrays[:2])
    for got, expected in zip(ours, (result, *torch.autograd.grad(result, (x, weight), grad)), strict=False):
        np.testing.assert_allclose(got, expected.detach(), atol=1e-12)


@EACH
def test_pytorch_s_arguments(place, paths, name):
    check_gradients(*both(name), *operands_of(place, name, torch.float16))
    assert paths[name] == paths["conv_backward"] == {"portable"}


@pytest.mark.parametrize("name", [full(it) for it in CALLS])
def test_second_derivatives(place, name):
    assert torch.autograd.gradgradcheck(both(name)[0], operands_of(place, name, torch.float64), fast_mode=True)


@pytest.mark.parametrize("formats", [(1, 1), full((0, 1)), full((1, 0)), full((0, 0))], ids=str)
def test_an_activation_and_a_residual_in_each_memory_format(place, paths, formats):
    x, weight, bias, residual = random_tensors(
        place, torch.float16, (2, 64, 5, 6), (64, 64, 3, 3), (64,), (2, 64, 5, 6)
    )
    x, weight = (
        it.detach()
        .mul(0.2)
        .contiguous(memory_format=(torch.contiguous_format, torch.channels_last)[is_last])
        .requires_grad_()
        for it, is_last in zip((x, weight), formats, strict=True)
    )
    result = check_gradients(
        lambda *it: nt.conv2d(*it[:3], padding=1, activation="silu", residual=it[3]),
        lambda *it: F.silu(F.conv2d(*it[:3], padding=1) + it[3]),
        *(x, weight, bias, residual),
    )
    assert result.is_contiguous(memory_format=torch.channels_last) == any(formats) and paths["conv2d"] == {"sm90"}
    assert torch.autograd.grad(nt.conv2d(x, weight).relu_().sum(), weight)[0].stride() == weight.stride()


def test_autocast(place):
    operands = operands_of(place, "conv2d", torch.float32)
    with torch.autocast(place, torch.float16):
        result = check_gradients(*both("conv2d"), *operands)
    assert result.dtype == torch.float16


def test_wide_operands_get_sums_that_the_result_s_type_cannot_hold(place):
    x, weight, bias, residual = random_tensors(place, torch.float32, (1, 1, 300), (1, 1, 1), (1,), (1, 1, 1))
    with torch.autocast(place, torch.float16):
        results = nt.conv1d(x, weight, bias, residual=residual), nt.linear(x.mT, weight[0], bias, residual=residual)
    for result in results:
        gradients = torch.autograd.grad(result, (bias, residual), torch.full_like(result, 301))
        assert [it.item() for it in gradients] == [90300, 90300]


@pytest.mark.full
@pytest.mark.parametrize("weight", [(4, 4, 1, 1), (4, 1, 3, 3), (4, 4, 3, 3)])
@pytest.mark.parametrize("formats", [(0, 0), (0, 1), (1, 0)], ids=str)
def test_the_result_has_pytorch_s_strides(place, weight, formats):
    x, weight = (
        it.to(memory_format=(torch.contiguous_format, torch.channels_last)[is_last])
        for it, is_last in zip(random_tensors(place, torch.float32, (2, 4, 5, 6), weight), formats, strict=True)
    )
    groups, rows = 4 // weight.shape[1], x[:, :, 0]
    assert nt.conv2d(x, weight, groups=groups).stride() == F.conv2d(x, weight, groups=groups).stride()
    assert nt.conv1d(rows, weight[:, :, 0], groups=groups).is_contiguous()


@pytest.mark.parametrize("is_last", [True, full(False)])
def test_opcheck(place, is_last):
    x, weight, bias = operands_of(place, "conv2d", torch.float16)
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_() if is_last else x
    settings, ops = ([1], [1] * 4, None, [0], [1], 4, False, "nchw", None), torch.ops.nbkern
    outcomes = torch.library.opcheck(ops.convolution.default, (x, weight, bias, None, None, None, *settings))
    assert set(outcomes.values()) == {"SUCCESS"}
    arguments = *(it.detach() for it in (x, x, weight)), [True, True, False], None, *settings
    torch.library.opcheck(ops.convolution_backward.default, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole(place, dynamic):
    def block(convolve, x, weight, bias):
        return convolve(convolve(x, weight, bias, padding=1, groups=4).tanh(), weight, stride=2, groups=4)

    compiled = torch.compile(partial(block, nt.conv2d), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for size in ((5, 6), (29, 28)):
        x, weight, bias = random_tensors(place, torch.float32, (2, 4, *size), (4, 1, 3, 3), (4,))
        x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=dynamic and size != (5, 6)):
            check_gradients(compiled, partial(block, F.conv2d), x, weight, bias)


def test_a_batch_of_none(place):
    x, weight = random_tensors(place, torch.float16, (0, 4, 5, 6), (4, 1, 3, 3))
    result = nt.conv2d(x, weight, groups=4)
    assert result.shape == (0, 4, 3, 4)
    assert_near(torch.autograd.grad(result.sum(), weight)[0], torch.zeros(weight.shape), torch.float16)


def test_refusals(place):
    x, weight, bias = operands_of(place, "conv2d", torch.float16)
    for keywords, words in (
        ({"bias": bias[:1]}, "bias has shape"),
        ({"stride": 0}, "stride is"),
        ({"groups": 3}, "groups"),
        ({"groups": None}, "groups is None"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": ((1, 2, 3), (1,))}, "2 pairs"),
    ):
        with pytest.raises(ValueError, match=words):
            nt.conv2d(x, weight, **{"groups": 4} | keywords)
    with pytest.raises(ValueError, match="1 of taps"):
        nt.conv1d(x, weight)
    (grad,) = torch.autograd.grad(nt.conv2d(x, weight, groups=4, activation="tanh").sum(), x, create_graph=True)
    with pytest.raises(nt.UnsupportedError, match="a convolution with an activation"):
        grad.sum().backward()
