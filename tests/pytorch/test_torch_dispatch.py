"""Eager calls skip PyTorch's dispatcher, and whatever watches or transforms a call still meets the operation."""

import warnings

import pytest
from support.pytorch import assert_near, band, plain_attention, random_tensors, torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nbkern.torch as nt


def factors(place):
    return random_tensors(place, torch.float64, (3, 4), (4, 2))


def test_eager_calls_skip_the_dispatcher(place, paths, monkeypatch):
    dispatched = []
    monkeypatch.setattr(torch.library.CustomOpDef, "__call__", lambda *call: dispatched.append(call))
    a, b = factors(place)
    with torch.no_grad():
        assert_near(nt.matmul(a, b), a @ b, torch.float64)
    (grad,) = torch.autograd.grad(nt.matmul(a, b).sum(), a)
    assert_near(grad, b.sum(1).expand(3, 4), torch.float64)
    assert not dispatched
    assert set(paths) == {"matmul"}


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_operation(place, kind):
    seen = []

    class Watching(kind):
        def watch(self, function, _types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

        __torch_dispatch__ = __torch_function__ = watch

    a, b = factors(place)
    with Watching():
        result = nt.matmul(a, b)
    assert torch.ops.nbkern.matmul.default in seen
    assert_near(result, a @ b, torch.float64)


def test_tensors_that_the_kernels_cannot_read_go_through_the_dispatcher(place):
    class Tagged(torch.Tensor):
        pass

    a, b = factors(place)
    assert type(nt.matmul(a.as_subclass(Tagged), b)) is Tagged
    assert_near(nt.matmul(torch._neg_view(a), b), -a @ b, torch.float64)
    on_meta = nt.matmul(a.to("meta"), b.to("meta"))
    assert (on_meta.device.type, on_meta.shape, on_meta.requires_grad) == ("meta", (3, 2), True)


def test_a_jit_trace_records_the_operation(place):
    a, b = (x.detach() for x in factors(place))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        traced = torch.jit.trace(lambda a, b: nt.matmul(a, b), (a, b), check_trace=False)
    assert_near(traced(a.cos(), b), a.cos() @ b, torch.float64)


def test_batched_gradients_of_a_plain_call(place):
    a, b = factors(place)
    jacobians = [torch.autograd.functional.jacobian(f, (a, b), vectorize=True)[0] for f in (nt.matmul, torch.matmul)]
    assert_near(*jacobians, torch.float64)


def causal(q, k, v):
    return nt.attention(q, k, v, is_causal=True)


def test_gradients_for_each_sample_by_torch_func(place, paths):
    q, k, v = (x.detach() for x in random_tensors(place, torch.bfloat16, (2, 2, 5, 8), (2, 5, 8), (2, 5, 8)))

    def by_sample(function, *operands):
        gradient = torch.func.grad(lambda *sample: function(*sample).square().sum(), argnums=(0, 1, 2))
        return torch.vmap(gradient, (0, None, None))(*operands)

    expected = by_sample(lambda *it: plain_attention(*it, band(5, 5)), *(x.cpu().double() for x in (q, k, v)))
    for pair in zip(by_sample(causal, q, k, v), expected, strict=True):
        assert_near(*pair, torch.bfloat16)
    assert paths == {"attention": {"sm90"}, "attention_backward": {"sm90"}}


def test_functionalizing_works_and_a_hessian_is_refused(place):
    a, b = (x.detach() for x in factors(place))
    assert_near(torch.func.functionalize(nt.matmul)(a, b), a @ b, torch.float64)
    with pytest.raises(nt.UnsupportedError, match="forward-mode"):
        torch.func.hessian(lambda a: nt.matmul(a, b).square().sum())(a)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(place, use_reentrant):
    a, b = factors(place)
    checkpoint(nt.matmul, a, b, use_reentrant=use_reentrant).square().sum().backward()
    assert_near(a.grad, 2 * a @ b @ b.mT, torch.float64)
