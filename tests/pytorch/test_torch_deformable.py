import numpy as np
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


def ragged_operands(place):
    """Three points in the first level and one in the second."""
    value, *points = deformable_operands(place)
    return value, *(x.detach().flatten(3, 4).requires_grad_() for x in points)


def plain_ragged(value, locations, weights):
    """Each level takes all four points, with no weight on the other's."""
    own = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 1]])
    return plain_deformable(value, torch.stack([locations] * 2, 3), weights[:, :, :, None] * own)


@pytest.mark.parametrize("form", [list, torch.tensor, np.array], ids=["list", "tensor", "array"])
def test_points_per_level_as_they_were_in_the_forward_pass(place, paths, form):
    def sample_then_change(value, *points):
        counts = form([3, 1])
        result = nt.deformable_attention(value, LEVELS, *points, points_per_level=counts)
        counts[0], counts[1] = 1, 3
        return result

    check_gradients(sample_then_change, plain_ragged, *ragged_operands(place))
    assert set(paths) == {"deformable_attention", "deformable_attention_backward"}


@pytest.mark.full
def test_points_per_level_when_compiled(place):
    def ragged(value, *points):
        return nt.deformable_attention(value, LEVELS, *points, points_per_level=(3, 1))

    compiled = torch.compile(ragged, backend="aot_eager", fullgraph=True)
    check_gradients(compiled, plain_ragged, *ragged_operands(place))
    arguments = (*ragged_operands(place), None, [3, 4, 2, 2], "auto", None, [3, 1])
    assert set(torch.library.opcheck(torch.ops.nbkern.deformable_attention.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("counts", "error"), [(4, ValueError), ([3.0, 1.0], TypeError), ([3, 2], ValueError)], ids=str)
def test_bad_points_per_level(place, counts, error):
    value, *points = ragged_operands(place)
    with pytest.raises(error, match="points_per_level"):
        nt.deformable_attention(value, LEVELS, *points, points_per_level=counts)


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
