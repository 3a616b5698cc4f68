"""A custom operation drops a tangent in silence, so each way in which one can arrive is refused."""

import pytest
from support.pytorch import random_tensors, torch

import nbkern.torch as nt

forward_ad = torch.autograd.forward_ad


def square(x):
    return nt.matmul(x, x)


def with_a_later_layer_s_tangent(x):
    with forward_ad.dual_level():
        torch.autograd.grad((square(x) * forward_ad.make_dual(x.detach(), x.detach())).sum(), x)


def with_jvp_in_compiled_code(x):
    torch.compile(lambda y: torch.func.jvp(square, (y,), (y,)), backend="eager")(x.detach())


def with_a_dual_given_to_compiled_code(x):
    compiled = torch.compile(square, backend="eager")
    compiled(x.detach())
    with forward_ad.dual_level():
        compiled(forward_ad.make_dual(x.detach(), x.detach()))


def with_jvp_of_functionalized_code(x):
    torch.func.jvp(torch.func.functionalize(square), (x.detach(),), (x.detach(),))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's own, as it loads its forward-mode formulas
@pytest.mark.parametrize(
    "differentiate",
    [
        with_a_later_layer_s_tangent,
        with_jvp_in_compiled_code,
        with_a_dual_given_to_compiled_code,
        with_jvp_of_functionalized_code,
    ],
)
def test_a_tangent_is_refused(place, differentiate):
    torch.compiler.reset()
    with pytest.raises(nt.UnsupportedError, match="has a tangent"):
        differentiate(*random_tensors(place, torch.float64, (3, 3)))
