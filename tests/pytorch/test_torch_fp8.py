"""`linear(fp8=True)`, against float64 products of operands that PyTorch has rounded."""

import functools

import pytest
from support.checking import PATHS
from support.marks import full
from support.pytorch import assert_near, random_tensors, torch

import nbkern
import nbkern.torch as nt

F = torch.nn.functional
fp8_linear = functools.partial(nt.linear, fp8=True)


def rounded(rows):
    rows = rows.detach().cpu().float()
    scales = rows.abs().amax(-1, keepdim=True) / 448
    return (rows / scales).nan_to_num().to(torch.float8_e4m3fn).double() * scales.double()


def plain(grad, x, weight, bias, residual, activation):
    """The result and the four gradients. `grad` is of the result's type."""
    rows, residual = x.reshape(-1, x.shape[-1]), residual.detach().cpu().double()
    sums = (rounded(rows) @ rounded(weight).T + bias.detach().cpu().double()).requires_grad_()
    activated = getattr(F, activation)(sums) if activation else sums
    (inner,) = torch.autograd.grad(activated, sums, grad.cpu().double().view_as(sums))
    inner = inner.to(grad.dtype)
    grads = (rounded(inner) @ rounded(weight.T).T).view(x.shape), rounded(inner.T) @ rounded(rows.T).T
    return (
        activated.view(grad.shape) + residual,
        *grads,
        inner.double().sum(0),
        grad.double().sum_to_size(residual.shape),
    )


def check(place, function, tokens=(2, 24), widths=(64, 32), dtype=torch.bfloat16, stored=None, activation=None):
    """Rows and columns differ widely in size, so scales along the wrong axis would show."""
    (inputs, outputs), stored = widths, stored or dtype
    *operands, grad = random_tensors(
        place, dtype, (*tokens, inputs), (outputs, inputs), (outputs,), (*tokens[-1:], outputs), (*tokens, outputs)
    )
    for it in (*operands[:2], grad):
        it.data *= torch.logspace(-1, 1, it.shape[-1]).to(it)
    operands[1].data /= 16
    x, weight, bias, residual = operands
    grad, result = grad.detach().to(stored), function(x, weight, bias, residual=residual, activation=activation)
    got = result, *torch.autograd.grad(result, operands, grad)
    assert [it.dtype for it in got] == [stored, *[dtype] * 4]
    # Behind an activation, a last bit of the gradient may decide how it is rounded to FP8.
    for pair in zip(got, plain(grad, x.to(stored), weight.to(stored), bias, residual, activation), strict=True):
        assert_near(*pair, torch.bfloat16, roundings=3 if activation == "gelu" else 1)


@pytest.fixture
def products(device, monkeypatch):
    """The path and the operands' types of each, and their strides along K."""
    made, scaled_matmul = [], nbkern.scaled_matmul

    def noted(a, b, *scales, **keywords):
        report = nbkern.explain(scaled_matmul, a, b, *scales, **keywords)
        assert report.device == device
        made.append((report.path, a.dtype, b.dtype, a.stride(-1), b.stride(0)))
        return scaled_matmul(a, b, *scales, **keywords)

    monkeypatch.setattr(nbkern, "scaled_matmul", noted)
    return made


@pytest.mark.parametrize("path", [it if it == "sm90" else full(it) for it in PATHS])
def test_all_three_products_are_in_fp8(place, products, path):
    with nbkern.options(arch=path):
        check(place, fp8_linear)
    assert products == [(path, torch.float8_e4m3fn, torch.float8_e4m3fn, 1, 1)] * 3


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        {"activation": "relu"},
        {"activation": "gelu"},
        {"tokens": (37,), "widths": (20, 9)},
        {"tokens": ()},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
    ],
    ids=str,
)
def test_other_layers(place, case):
    check(place, fp8_linear, **case)


@pytest.mark.full
def test_no_tokens(place):
    x, weight = random_tensors(place, torch.bfloat16, (0, 16), (8, 16))
    fp8_linear(x, weight).sum().backward()
    assert (x.grad.shape, weight.grad.tolist()) == ((0, 16), [[0] * 16] * 8)


@pytest.mark.full
def test_autocast_in_a_compiled_graph(place):
    def narrow(*operands, **keywords):
        with torch.autocast(place, torch.bfloat16):
            return nt.linear(*operands, **keywords, fp8=True)

    torch.compiler.reset()
    check(place, torch.compile(narrow, backend="aot_eager", fullgraph=True), dtype=torch.float32, stored=torch.bfloat16)


@pytest.mark.full
def test_opcheck(place):
    operands = random_tensors(place, torch.bfloat16, (2, 24, 64), (32, 64), (32,), (24, 32))
    outcomes = torch.library.opcheck(torch.ops.nbkern.fp8_linear.default, (*operands, "relu", None))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.full
def test_a_small_network_learns_as_it_does_in_bfloat16(place):
    def last_loss(layer):
        x, teacher, *weights = (
            it.detach().div(8).requires_grad_()
            for it in random_tensors(place, torch.float32, (48, 64), *[(64, 64)] * 3)
        )
        optimizer, targets = torch.optim.Adam(weights, 0.01), (x @ teacher).argmax(1)
        for _ in range(8):
            with torch.autocast(place, torch.bfloat16):
                loss = F.cross_entropy(layer(layer(8 * x.detach(), weights[0]).relu(), weights[1]), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    expected = last_loss(F.linear)
    assert expected < 2  # from log(64)
    assert last_loss(fp8_linear) == pytest.approx(expected, rel=0.02)


def test_refusals(place):
    x, weight = random_tensors(place, torch.float32, (3, 16), (8, 16))
    with pytest.raises(TypeError, match=r"x is torch\.float64; with fp8=True"):
        fp8_linear(x.double(), weight)
    with pytest.raises(ValueError, match=r"must be \(..., inputs\) and \(outputs, inputs\)"):
        fp8_linear(x, weight.T)
    with pytest.raises(ValueError, match="activation is 'mish'"):
        fp8_linear(x, weight, activation="mish")
