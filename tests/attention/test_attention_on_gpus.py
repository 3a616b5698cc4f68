"""What only hardware can show: the same bits each time, graphs, frameworks' streams, and PyTorch's error."""

import numpy as np
import pytest
from support.attention import assert_attention, offsets_of, on_every_path, random_qkv
from support.checking import bfloat16
from support.streams import keep_busy

import nbkern
from nbkern import attention, attention_varlen

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(device):
    import torch

    torch.manual_seed(0)
    return torch


def to_torch(torch, x):
    return torch.from_numpy(x.astype(np.float32)).to("cuda", getattr(torch, x.dtype.name))


def assert_path(path, function, *arguments, **keywords):
    report = nbkern.explain(function, *arguments, **keywords)
    assert (report.device, report.path) == ("gpu", path)


@on_every_path
@pytest.mark.parametrize(("batch", "queries", "keys"), [(4, 1000, 1000), (2, 2, 8000)], ids=["tiles", "split keys"])
def test_the_same_bits_200_times(torch, path, batch, queries, keys):
    q, k, v = (torch.randn(batch, *shape, 64).half().cuda() for shape in ((8, queries), (2, keys), (2, keys)))
    keywords = {"is_causal": True, "causal_align": "bottom_right", "return_lse": True}
    with nbkern.options(arch=path):
        assert_path(path, attention, q, k, v, **keywords)
        first = attention(q, k, v, **keywords)
        differences = torch.zeros(2, dtype=torch.int64, device="cuda")
        for _ in range(200):
            again = attention(q, k, v, out=torch.full_like(q, torch.nan), **keywords)
            differences += torch.stack([(one != other).sum() for one, other in zip(first, again, strict=True)])
    assert differences.tolist() == [0, 0]
    assert_attention(*(x[-1, -1:].cpu().numpy() for x in (*first, q, k, v)), **keywords)


@on_every_path
@pytest.mark.parametrize(("dtype", "dim"), [("float16", 64), ("bfloat16", 128), ("float16", 256)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_error_is_at_most_twice_pytorch_s(torch, path, dtype, dim, is_causal):
    q, k, v = (torch.randn(2, 8, 1100, dim, device="cuda", dtype=getattr(torch, dtype)) for _ in range(3))
    scores = q.double() @ k.double().mT / dim**0.5
    if is_causal:
        scores += torch.full((1100, 1100), -torch.inf, device="cuda").triu(1)
    exact = scores.softmax(-1) @ v.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal) - exact
    with nbkern.options(arch=path):
        assert_path(path, attention, q, k, v, is_causal=is_causal)
        ours = attention(q, k, v, is_causal=is_causal) - exact
    assert ours.norm().item() <= 2 * theirs.norm().item()
    assert ours.abs().max().item() <= 2 * theirs.abs().max().item()


def captured(torch, call):
    """A graph of the call, and its results."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def replayed(torch, graph, results, dtype):
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    out, lse = (result.float().cpu().numpy() for result in results)
    return out.astype(dtype), lse


@on_every_path
@pytest.mark.parametrize("keys", [200, 4000])
def test_a_graph_reads_kv_lengths_at_each_replay(torch, path, keys):
    qkv = random_qkv(3, 4, 2, keys, dtype=bfloat16, key_heads=2)
    there, lengths = [to_torch(torch, x) for x in qkv], torch.zeros(3, dtype=torch.int32, device="cuda")
    keywords = {"is_causal": True, "causal_align": "bottom_right", "return_lse": True}
    with nbkern.options(arch=path):
        assert_path(path, attention, *there, kv_lengths=lengths, **keywords)
        graph, results = captured(torch, lambda: attention(*there, kv_lengths=lengths, **keywords))
    for counts in ([keys, 1, 130], [0, keys - 1, 64]):
        lengths.copy_(torch.tensor(counts))
        assert_attention(*replayed(torch, graph, results, bfloat16), *qkv, kv_lengths=counts, **keywords)


@on_every_path
def test_a_graph_reads_offsets_at_each_replay(torch, path):
    qkv = random_qkv((), 2, 400, 400)
    there = [to_torch(torch, x).transpose(0, 1) for x in qkv]
    offsets = torch.zeros(4, dtype=torch.int32, device="cuda")
    keywords = {"is_causal": True, "return_lse": True}
    with nbkern.options(arch=path):
        assert_path(path, attention_varlen, *there, offsets, offsets, **keywords)
        graph, results = captured(torch, lambda: attention_varlen(*there, offsets, offsets, max_seqlen_q=1, **keywords))
    for starts in map(offsets_of, ([100, 200, 100], [0, 399, 0], [1, 1, 1])):
        offsets.copy_(torch.from_numpy(starts))
        out, lse = replayed(torch, graph, results, np.float16)
        assert_attention(out.swapaxes(0, 1), lse, *qkv, offsets=(starts, starts), **keywords)


def test_a_graph_freezes_a_list_and_refuses_a_host_array(torch):
    qkv, counts = random_qkv(2, 2, 3, 100, dtype=bfloat16), [17, 99]
    there = [to_torch(torch, x) for x in qkv]

    def call():
        if torch.cuda.is_current_stream_capturing():
            with pytest.raises(ValueError, match="kv_lengths is on the host"):
                attention(*there, kv_lengths=np.array(counts), return_lse=True)
        return attention(*there, kv_lengths=counts, return_lse=True)

    graph, results = captured(torch, call)
    counts[0] = 50
    assert_attention(*replayed(torch, graph, results, bfloat16), *qkv, kv_lengths=[17, 99])


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_call_follows_the_work_on_a_side_stream(device, name):
    library = pytest.importorskip(name)
    stream = library.cuda.Stream() if name == "torch" else library.cuda.Stream(non_blocking=True)
    with library.cuda.stream(stream) if name == "torch" else stream:
        x = library.zeros((2, 2, 64, 64), dtype=library.float16, **({"device": "cuda"} if name == "torch" else {}))
        for value in (1, 2):  # the long way, which may compile, and then the short one
            keep_busy(stream)
            x[...] = value
            out, lse = attention(x, x, x, return_lse=True)
            assert type(out) is type(lse) is type(x)
            assert bool((out == value).all()) and float(abs(lse - (8 * value**2 + np.log(64))).max()) < 1e-4


@on_every_path
def test_heads_that_start_beyond_2_to_the_31_elements(torch, path):
    q, k, v = random_qkv(2, 1, 70, 70)
    memory = torch.empty_strided((2, 4, 1, 70, 64), (2**31 + 128, 4480, 4480, 64, 1), dtype=torch.half, device="cuda")
    for part, x in enumerate((q, k, v, np.full_like(q, np.nan))):
        memory[:, part] = torch.from_numpy(x).cuda()
    *there, out = memory.unbind(1)
    with nbkern.options(arch=path):
        assert_path(path, attention, *there)
        assert_attention(attention(*there).cpu().numpy(), None, q, k, v)
        near = [to_torch(torch, x) for x in (q, k, v)]
        assert_attention(attention(*near, out=out).cpu().numpy(), None, q, k, v)
