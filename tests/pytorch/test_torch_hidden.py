import functools

import pytest
from support.marks import full
from support.pytorch import assert_near, check_gradients, random_tensors, torch

import nbkern.torch as nt
from nbkern.torch.hidden import gated_mlp

F = torch.nn.functional
DTYPES = [torch.float64, full(torch.bfloat16), full(torch.float32)]


def operands(place, dtype, *shapes):
    return [(it.detach() / 4).requires_grad_() for it in random_tensors(place, dtype, *shapes)]


def plain_mlp(x, weight0, weight1, bias0, bias1, skip):
    return F.linear(F.gelu(F.linear(x, weight0, bias0)), weight1, bias1) + skip


def our_mlp(*tensors):
    return nt.mlp(*tensors[:-1], activation="gelu", residual=tensors[-1])


def plain_gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mlp(place, dtype):
    tensors = operands(place, dtype, (2, 35, 24), (72, 24), (16, 72), (72,), (16,), (35, 16))
    trained = check_gradients(our_mlp, plain_mlp, *tensors)
    with torch.no_grad():
        assert_near(our_mlp(*tensors), trained, dtype)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gated_linear(place, dtype):
    check_gradients(nt.gated_linear, plain_gated, *operands(place, dtype, (2, 35, 24), (72, 24), (72, 24)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gated_mlp(place, dtype):
    tensors = operands(place, dtype, (2, 35, 24), (72, 24), (72, 24), (16, 72), (16,))
    ours = functools.partial(gated_mlp, activation="silu")
    check_gradients(ours, lambda *its: F.linear(plain_gated(*its[:3]), *its[3:]), *tensors)


@pytest.mark.full
@pytest.mark.parametrize("frozen", range(6))
def test_only_one_tensor_trains(place, frozen):
    tensors = [it.detach() for it in operands(place, torch.float64, (5, 4), (6, 4), (3, 6), (6,), (3,), (1, 3))]

    def with_others(function, place):
        return lambda it: function(*(it if at == frozen else x.to(place) for at, x in enumerate(tensors)))

    check_gradients(
        with_others(our_mlp, place), with_others(plain_mlp, "cpu"), tensors[frozen].clone().requires_grad_()
    )


@pytest.mark.full
def test_compiled(place):
    x, gate, up, down = operands(place, torch.float64, (5, 4), (6, 4), (6, 4), (4, 6))

    def ours(x, gate, up, down):
        return nt.gated_linear(nt.mlp(gated_mlp(x, gate, up, down, None, "silu"), gate, down), gate, up)

    def theirs(x, gate, up, down):
        return plain_gated(F.linear(F.linear(F.linear(plain_gated(x, gate, up), down), gate).relu(), down), gate, up)

    check_gradients(torch.compile(ours, backend="aot_eager", fullgraph=True), theirs, x, gate, up, down)
