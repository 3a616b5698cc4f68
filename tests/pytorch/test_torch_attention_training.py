"""Dropout, which follows PyTorch's generator, and the gradients of a mask and of sinks."""

import functools

import numpy as np
import pytest
from support.dropout import pattern
from support.marks import full
from support.pytorch import assert_near, check_gradients, plain_attention, random_tensors, torch
from torch.utils.checkpoint import checkpoint

import nbkern.torch as nt

SHAPES = (2, 4, 5, 64), (2, 2, 7, 64), (2, 2, 7, 64)
dropping = functools.partial(nt.scaled_dot_product_attention, enable_gqa=True, dropout_p=0.3)


@pytest.fixture
def operands(place):
    return random_tensors(place, torch.float16, *SHAPES)


def twice(q, k, v):
    return dropping(q, k, v), dropping(q, k, v)


def assert_one_pattern(result, v):
    """The result is linear in v, so this holds only if the backward pass has dropped the same weights."""
    (gradient,) = torch.autograd.grad(result, v, result.detach(), retain_graph=True)
    assert_near((gradient.double() * v).sum(), result.double().square().sum(), torch.float16)


def test_a_given_seed_reaches_both_passes(operands):
    factors = torch.tensor(pattern(*np.ogrid[:2, :4, :5, :7], 0.3, 2**63 + 1)) / 0.7
    ours = functools.partial(nt.attention, dropout_p=0.3, seed=2**63 + 1)
    check_gradients(ours, functools.partial(plain_attention, factors=factors), *operands)


@pytest.mark.parametrize("backend", [None, full("aot_eager"), full("inductor")])
def test_the_seed_comes_from_pytorch_s_generator(operands, backend):
    torch.compiler.reset()
    function, results = torch.compile(twice, fullgraph=True, backend=backend) if backend else twice, []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        results.append(function(*operands))
    (first, second), (third, _), (again, _) = results
    assert torch.equal(first, again) and not torch.equal(first, second) and not torch.equal(first, third)
    assert_one_pattern(second, operands[2])


@pytest.mark.parametrize("how", ["plain", "reentrant", full("compiled")])
def test_a_checkpointed_call_drops_the_same_weights_again(operands, how):
    def checkpointed(*given):
        return checkpoint(dropping, *given, use_reentrant=how == "reentrant")

    torch.compiler.reset()
    function = torch.compile(checkpointed, fullgraph=True, backend="aot_eager") if how == "compiled" else checkpointed
    result, v = function(*operands), operands[2]
    result.backward(result.detach())
    assert_near((v.grad.double() * v).sum(), result.double().square().sum(), torch.float16)


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_a_pattern_of_its_own(operands):
    def step():
        q, k, v = (it.detach().requires_grad_() for it in operands)
        result = dropping(q, k, v)
        return result.detach(), *torch.autograd.grad(result, v, result.detach())

    step()
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        result, gradient = step()
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        results.append(result.clone())
        assert_near((gradient.double() * operands[2]).sum(), result.double().square().sum(), torch.float16)
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


@pytest.mark.parametrize("is_compiled", [False, full(True)])
def test_the_gradients_of_a_mask_and_of_sinks(place, is_compiled):
    def ours(q, k, v, bias, sinks):
        return nt.attention(q, k, v, bias, sinks=sinks)

    torch.compiler.reset()
    check_gradients(
        torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours,
        lambda q, k, v, bias, sinks: plain_attention(q, k, v, bias=bias, sinks=sinks),
        *random_tensors(place, torch.bfloat16, *SHAPES, (4, 5, 7), (4,)),
    )


@pytest.mark.full
def test_gradcheck(place):
    def ours(q, k, v, bias, sinks):
        return nt.attention(q, k, v, bias, sinks=sinks, softcap=2.0, dropout_p=0.3, seed=1, return_lse=True)

    operands = random_tensors(place, torch.float64, (1, 2, 3, 4), (1, 1, 4, 4), (1, 1, 4, 2), (3, 4), (2,))
    assert torch.autograd.gradcheck(ours, operands, fast_mode=True, nondet_tol=1e-12)
