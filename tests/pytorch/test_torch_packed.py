"""`nbkern.torch.linear` with a packed weight."""

import numpy as np
import pytest
from support.marks import full
from support.packed import random_codes
from support.pytorch import check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt

F = torch.nn.functional


@pytest.mark.parametrize(("activation", "is_reordered"), [(None, False), full("silu", True)])
def test_gradients_in_panels(place, monkeypatch, activation, is_reordered):
    monkeypatch.setattr("nbkern.torch.packed._PANEL_BYTES", 1)
    codes = random_codes((24, 320), group=64)
    codes = codes.reordered(np.random.default_rng(0)) if is_reordered else codes
    weight, exact, after = codes.packed(), torch.from_numpy(codes.weights), F.silu if activation else torch.positive
    check_gradients(
        lambda x, bias, residual: nt.linear(x, weight, bias, activation=activation, residual=residual),
        lambda x, bias, residual: after(F.linear(x, exact, bias)) + residual,
        *random_tensors(place, torch.float16, (2, 3, 320), (24,), (3, 24)),
    )


@pytest.mark.full
def test_autocast_and_compile(place):
    x, dense = random_tensors(place, torch.float32, (3, 64), (16, 64))
    weight = nbkern.pack_weight(dense.detach().bfloat16(), "int8")
    exact = torch.from_numpy(nbkern.to_host(weight.unpack(np.float64)))
    for function in (
        lambda x: nt.linear(x, weight),
        torch.compile(lambda x: nt.linear(x.relu(), weight), backend="aot_eager"),
    ):
        with torch.autocast(place, torch.bfloat16):
            assert (
                check_gradients(function, lambda x: x @ exact.T, x.detach().abs().requires_grad_()).dtype
                == torch.bfloat16
            )


def test_second_derivatives_and_transforms_are_refused(place):
    weight, (x,) = random_codes((24, 320), group=64).packed(), random_tensors(place, torch.float16, (3, 320))
    with pytest.raises(nt.UnsupportedError, match="second derivatives"):
        torch.autograd.grad(nt.linear(x, weight).sum(), x, create_graph=True)
    with pytest.raises(nt.UnsupportedError, match="transforms"):
        torch.func.grad(lambda x: nt.linear(x, weight).sum())(x)
