"""Judges `nbkern.torch` by PyTorch's own float64 arithmetic on the CPU. Importing this skips a test without PyTorch."""

import math

import pytest

torch = pytest.importorskip("torch")

LEVELS = [(3, 4), (2, 2)]


def random_tensors(place, dtype, *shapes, seed=0):
    """Leaves that require gradients."""
    generator = torch.Generator().manual_seed(seed)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return [torch.randn(shape, dtype=wide, generator=generator).to(place, dtype).requires_grad_() for shape in shapes]


def assert_near(got, expected, dtype, roundings=4):
    """Within some roundings to `dtype` of the largest element."""
    assert got.shape == expected.shape
    expected = expected.detach().cpu()
    unit = max(torch.finfo(dtype).eps, 1e-14 if torch.finfo(dtype).bits == 64 else 2e-6)
    largest = expected.abs().max().item() if expected.numel() else 0.0
    torch.testing.assert_close(got.detach().cpu().to(expected.dtype), expected, rtol=0, atol=roundings * unit * largest)


def check_gradients(function, reference, *operands, precision=None):
    """Compares the result and every operand's gradient, and returns the result."""
    exact = [x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_() for x in operands]
    result, expected = function(*operands), reference(*exact)
    assert result.device == operands[0].device
    precision = precision or result.dtype
    assert_near(result, expected, precision)
    (upstream,) = random_tensors(result.device, result.dtype, result.shape, seed=1)
    grads = torch.autograd.grad(result, operands, upstream.detach())
    expected_grads = torch.autograd.grad(expected, exact, upstream.detach().cpu().to(expected.dtype))
    for operand, grad, expected_grad in zip(operands, grads, expected_grads, strict=True):
        assert grad.dtype == operand.dtype
        assert_near(grad, expected_grad, precision)
    return result


def band(queries, keys, left=math.inf, right=0, shift=0):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    return (-left <= ahead) & (ahead <= right)


def plain_attention(q, k, v, keep=None, *, bias=None, scale=None, softcap=None, sinks=None, factors=1):
    """(..., heads, length, dim). A row with no key gives zeros."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores if bias is None else scores + bias.cpu()
    weights = scores.exp() if keep is None else scores.exp() * keep.cpu()
    totals = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights * factors / totals.clamp_min(1e-100) @ v


def plain_deformable(value, locations, weights):
    """Over LEVELS. Each pixel counts by a tent around the sample."""
    result = 0
    for level, ((height, width), pixels) in enumerate(
        zip(LEVELS, value.split([h * w for h, w in LEVELS], 1), strict=True)
    ):
        across, down = (
            (1 - (locations[..., level, :, axis, None] * side - 0.5 - torch.arange(side)).abs()).relu()
            for axis, side in enumerate((width, height))
        )
        image = pixels.unflatten(1, (height, width))
        result = result + torch.einsum("bqhp,bqhpy,bqhpx,byxhc->bqhc", weights[..., level, :], down, across, image)
    return result.flatten(2)


def deformable_operands(place, dtype=torch.float32, batch=2):
    """Some samples lie outside the image."""
    samples = (batch, 3, 2, len(LEVELS), 2)
    value, locations, weights = random_tensors(place, dtype, (batch, 16, 2, 8), (*samples, 2), samples)
    return value, (0.5 + 0.3 * locations.detach()).requires_grad_(), weights


def nbkern_nodes(result):
    """The names of nbkern's operations in its autograd graph."""
    nodes, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [it for it, _ in node.next_functions]
    return {it.name()[7:].removesuffix("Backward") for it in nodes if it.name().startswith("nbkern_")}


def assert_same_gradients(model, reference, precision, roundings=4):
    """Each within some roundings of the largest of all, since some are rightly zero but for rounding."""
    grads = [
        {name: it.grad for name, it in each.named_parameters() if it.grad is not None} for each in (model, reference)
    ]
    assert grads[0].keys() == grads[1].keys()
    assert_near(*(torch.cat([it.flatten() for it in each.values()]) for each in grads), precision, roundings)
