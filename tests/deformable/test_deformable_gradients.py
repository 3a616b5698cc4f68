"""The backward pass against finite differences, and both passes against PyTorch's `grid_sample`."""

from dataclasses import replace

import numpy as np
import pytest
from support.deformable import (
    BACKWARD,
    GATHER,
    PORTABLE_BACKWARD,
    assert_results,
    check,
    operands_of,
    random_problem,
    run,
    ways,
)
from support.marks import full

import nbkern

DIFFERENTIABLE = ("value", "locations", "weights")


def by_grid_sample(problem):
    """The result and the three gradients, in float64."""
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(getattr(problem, name), dtype=torch.float64, requires_grad=True) for name in DIFFERENTIABLE]
    value, locations, weights = (leaf.transpose(1, 2).flatten(0, 1) for leaf in leaves)  # each head is an image
    out = 0
    for level, pixels in enumerate(value.split([height * width for height, width in problem.levels], 1)):
        image = pixels.mT.unflatten(2, problem.levels[level])
        samples = torch.nn.functional.grid_sample(image, 2 * locations[:, :, level] - 1, align_corners=False)
        out = out + torch.einsum("ncqp,nqp->nqc", samples, weights[:, :, level])
    out = out.unflatten(0, (len(problem.value), -1)).transpose(1, 2).flatten(2)
    out.backward(torch.tensor(problem.grad_out, dtype=torch.float64))
    return out.detach().numpy(), [leaf.grad.numpy() for leaf in leaves]


def test_the_reference_agrees_with_grid_sample():
    problem = random_problem(channels=3, dtypes=np.float64)
    out, gradients = by_grid_sample(problem)
    assert_results([out], problem)
    assert_results(gradients, problem)


@ways(BACKWARD, if_full=[PORTABLE_BACKWARD])
@pytest.mark.parametrize(("batch", "queries", "heads"), [(1, 10, 2), full(2, 300, 8)])
def test_float32_as_autograd_through_grid_sample(device, way, batch, queries, heads):
    problem = random_problem(batch, queries, heads, 32, [(12, 17), (6, 9), (3, 5), (2, 3)], 4, np.float32)
    _, gradients = check(device, way, problem)
    for got, expected in zip(gradients, by_grid_sample(problem)[1], strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_finite_differences_in_float64(device, name):
    """Each element is moved up and down in a batch entry of its own. Between pixels the result is linear in it."""
    problem, step = random_problem(1, 3, 1, 3, [(2, 3), (1, 1)], 2, np.float64, local=1, spread=0.4), 2.0**-16
    _, gradients = run(device, PORTABLE_BACKWARD, problem)
    gradient, array = gradients[DIFFERENTIABLE.index(name)], getattr(problem, name)
    moves = step * np.eye(array.size).reshape(-1, *array.shape[1:])
    copies = {it: getattr(problem, it).repeat(2 * array.size, 0) for it in (*DIFFERENTIABLE, "grad_out")}
    _, (out,) = run(device, GATHER, replace(problem, **copies | {name: array + np.concatenate([moves, -moves])}))
    up, down = (out * problem.grad_out).sum((1, 2)).reshape(2, *array.shape)
    assert np.count_nonzero(gradient) > gradient.size / 4
    np.testing.assert_allclose(gradient, (up - down) / (2 * step), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "dtypes", "path"),
    [
        ({}, {}, "sm90"),
        ({"arch": "sm80"}, {}, "portable"),
        ({"arch": "portable"}, {}, "portable"),
        ({}, {"dtypes": np.float64, "channels": 3}, "portable"),
    ],
)
def test_the_backward_path(device, options, dtypes, path):
    *operands, grad_out = operands_of(random_problem(**dtypes))
    with nbkern.options(**options):
        report = nbkern.explain(nbkern.deformable_attention_backward, grad_out, *operands)
    assert (report.device, report.path) == (device, path)


@ways(BACKWARD, if_full=[PORTABLE_BACKWARD])
def test_a_call_starts_from_zero_whatever_the_last_left(device, way):
    for seed in range(2):
        check(device, way, random_problem(1, 3, seed=seed))
