import pytest
from support.pytorch import LEVELS, check_gradients, deformable_operands, plain_deformable, torch

import nbkern.torch as nt


def sample(value, locations, weights):
    return nt.deformable_attention(value, LEVELS, locations, weights)


@pytest.mark.parametrize("form", ["list", "host", "beside"])
def test_gradients_with_each_form_of_the_shapes(place, paths, form):
    shapes = LEVELS if form == "list" else torch.tensor(LEVELS, device="cpu" if form == "host" else place)
    check_gradients(
        lambda value, *points: nt.deformable_attention(value, shapes, *points),
        plain_deformable,
        *deformable_operands(place),
    )
    assert set(paths) == {"deformable_attention", "deformable_attention_backward"}


def test_mmcvs_call_with_a_batch_that_im2col_step_does_not_divide(place):
    shapes, starts = torch.tensor(LEVELS, device=place), torch.tensor([0, 12], device=place)
    value, locations, weights = deformable_operands(place, batch=3)
    check_gradients(
        lambda value, *points: nt.MultiScaleDeformableAttnFunction.apply(value, shapes, starts, *points, 2),
        plain_deformable,
        value,
        locations,
        weights.detach().bfloat16().requires_grad_(),
        precision=torch.bfloat16,
    )


@pytest.mark.full
def test_gradcheck(place):
    operands = deformable_operands(place, torch.float64)
    assert torch.autograd.gradcheck(sample, operands, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.full
def test_autocast_narrows_the_values_and_not_the_locations(place):
    value, locations, weights = deformable_operands(place)
    with torch.autocast(place, torch.bfloat16):
        result = check_gradients(sample, plain_deformable, value, locations, weights)
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, sample(value.bfloat16(), locations, weights))


def test_the_backward_pass_owns_up_to_its_atomics(place, deterministic):
    value, *points = deformable_operands(place)
    deterministic(True)
    result = sample(value, *points)
    upstream = torch.ones_like(result)
    with pytest.raises(RuntimeError, match="deformable_attention_backward does not have a deterministic"):
        result.backward(upstream, retain_graph=True)
    assert value.grad is None
    deterministic(True, warn_only=True)
    with pytest.warns(UserWarning, match="does not have a deterministic"):
        result.backward(upstream)
    assert value.grad.any()


def test_what_it_refuses(place):
    value, *points = deformable_operands(place)
    with pytest.raises(ValueError, match="must list each level's"):
        nt.deformable_attention(value, [3, 4], *points)
    with pytest.raises(TypeError, match=r"spatial_shapes is .* as integers"):
        nt.deformable_attention(value, [(3.0, 4.0), (2, 2)], *points)
    with pytest.raises(ValueError, match="adds up to 13 pixels"):
        nt.deformable_attention(value, [(3, 4), (1, 1)], *points)
    result = sample(value, *points)
    (grad,) = torch.autograd.grad(result, value, torch.ones_like(result), create_graph=True)
    with pytest.raises(nt.UnsupportedError, match="second derivatives of deformable_attention"):
        grad.sum().backward()
