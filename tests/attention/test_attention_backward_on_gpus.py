"""What only hardware can show of the gradients: the same bits each time, PyTorch's error, and graphs."""

import pytest
from support.attention import on_every_path

import nbkern

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def operands(torch, dtype, dim, key_heads=8, length=1100, **keywords):
    grad_out, q, k, v = (
        torch.randn(2, heads, length, dim, device="cuda", dtype=dtype) for heads in (8, 8, key_heads, key_heads)
    )
    return grad_out, q, k, v, *nbkern.attention(q, k, v, return_lse=True, **keywords)


def backward(path, arrays, **keywords):
    with nbkern.options(arch=path):
        report = nbkern.explain(nbkern.attention_backward, *arrays, **keywords)
        assert (report.device, report.path) == ("gpu", path)
        return nbkern.attention_backward(*arrays, **keywords)


def by_autograd(torch, back_end, grad_out, *qkv, is_causal):
    leaves = [x.detach().requires_grad_() for x in qkv]
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, back_end)):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=is_causal)
    return torch.autograd.grad(out, leaves, grad_out)


@on_every_path
def test_a_deterministic_call_gives_the_same_bits_50_times(torch, path):
    arrays = operands(torch, torch.float16, 64, key_heads=2, is_causal=True)
    first, *others = (backward(path, arrays, is_causal=True, deterministic=True) for _ in range(50))
    assert all(torch.equal(*pair) for again in others for pair in zip(first, again, strict=True))


@pytest.mark.parametrize("dim", [48, 128, 208])
def test_shared_tiles_give_the_same_dk_and_dv_50_times(torch, dim):
    arrays = operands(torch, torch.bfloat16, dim, key_heads=1, is_causal=True)
    report = nbkern.explain(nbkern.attention_backward, *arrays, is_causal=True)
    assert "add the parts of dk and dv" in [launch.purpose for launch in report.launches]
    first, *others = (backward("sm90", arrays, is_causal=True)[1:] for _ in range(50))
    assert all(torch.equal(*pair) for again in others for pair in zip(first, again, strict=True))


def test_wide_heads_give_the_same_bits_50_times(torch):
    keywords = {"is_causal": True, "window": (300, None), "softcap": 2.0}
    arrays = operands(torch, torch.bfloat16, 256, key_heads=4, **keywords)
    first, *others = (backward("sm90", arrays, **keywords) for _ in range(50))
    assert all(torch.equal(*pair) for again in others for pair in zip(first, again, strict=True))


@pytest.mark.parametrize(("path", "deterministic"), [("sm90", False), ("sm90", True), ("sm80", False)])
@pytest.mark.parametrize(("dtype", "dim"), [("float16", 64), ("bfloat16", 128), ("bfloat16", 256)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_error_is_at_most_twice_pytorch_s(torch, path, deterministic, dtype, dim, is_causal):
    arrays = operands(torch, getattr(torch, dtype), dim, is_causal=is_causal)
    exact = by_autograd(torch, "MATH", *(x.double() for x in arrays[:4]), is_causal=is_causal)
    theirs = by_autograd(torch, "FLASH_ATTENTION", *arrays[:4], is_causal=is_causal)
    ours = backward(path, arrays, is_causal=is_causal, deterministic=deterministic)
    for mine, other, right in zip(ours, theirs, exact, strict=True):
        assert (mine - right).norm() <= 2 * (other - right).norm()
        assert (mine - right).abs().max() <= 3 * (other - right).abs().max()  # one element's luck counts here


def test_each_replay_of_a_graph_clears_the_sums(torch):
    arrays = operands(torch, torch.float16, 64)
    expected, graph = backward("sm90", arrays), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = nbkern.attention_backward(*arrays)
    for _ in range(3):
        graph.replay()
    torch.testing.assert_close(got, expected)
