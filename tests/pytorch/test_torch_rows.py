import pytest
from support.marks import full
from support.pytorch import check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt

F = torch.nn.functional


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (3, 23, 96)),
        full(torch.float16, (11, 1000)),
        full(torch.float32, (5, 33)),
        full(torch.float32, (3, 9000)),
        full(torch.float64, (6,)),
        full(torch.float64, (0, 6)),
    ],
    ids=str,
)
def test_the_norms(place, dtype, shape):
    """With one SM, each team takes several rows."""
    x, weight, bias = random_tensors(place, dtype, shape, shape[-1:], shape[-1:])
    with nbkern.options(sms=1):
        check_gradients(nt.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), x, weight)
        check_gradients(nt.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), x, weight, bias)


@pytest.mark.full
def test_a_large_mean_and_no_eps(place):
    x, weight = random_tensors(place, torch.float32, (5, 40), (40,))
    x = (x.detach() + 3e4).requires_grad_()
    check_gradients(lambda *its: nt.layer_norm(*its, eps=0.0), lambda x, w: F.layer_norm(x, (40,), w, eps=0), x, weight)


@pytest.mark.full
@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=str)
def test_both_results_of_a_norm_with_a_residual(place, used):
    def ours(x, skip):
        results = nt.rms_norm(x.transpose(0, 1), residual=skip)
        return sum(results[it] for it in used)

    def theirs(x, skip):
        results = F.rms_norm(x.transpose(0, 1) + skip, (8,), eps=1e-6), x.transpose(0, 1) + skip
        return sum(results[it] for it in used)

    check_gradients(ours, theirs, *random_tensors(place, torch.float64, (3, 2, 8), (3, 8)))


@pytest.mark.parametrize("interleaved", [False, full(True)])
def test_rope(place, interleaved):
    x, cos, sin = random_tensors(place, torch.float64, (2, 3, 4, 10), (6, 4), (6, 4))
    cos, sin, positions = cos.detach(), sin.detach(), torch.tensor([5, 0, 2, 2], device=place)

    def theirs(x):
        first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
        turned, c, s = x.clone(), cos[positions].cpu(), sin[positions].cpu()
        turned[..., first], turned[..., second] = (
            x[..., first] * c - x[..., second] * s,
            x[..., second] * c + x[..., first] * s,
        )
        return turned

    check_gradients(lambda x: nt.rope(x, cos, sin, positions, interleaved=interleaved), theirs, x)
    with pytest.raises(nt.UnsupportedError, match="rope's tables"):
        nt.rope(x, cos.requires_grad_(), sin)


@pytest.mark.full
def test_opcheck(place):
    x, weight, bias, table = random_tensors(place, torch.float64, (2, 3, 8), (8,), (8,), (3, 4))
    calls = {
        "norm": (x, weight, bias, None, 1e-5, True),
        "norm_of_sum": (x, weight, None, bias, 1e-5, False),
        "rope": (x, table.detach(), table.detach(), None, False, "bhsd", False),
    }
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.nbkern, name).default, arguments).values()) == {"SUCCESS"}
