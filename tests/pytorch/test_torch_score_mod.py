"""`nbkern.torch.attention` with a `score_mod`, whose operands train too."""

import pytest
from support.marks import full
from support.pytorch import band, check_gradients, plain_attention, random_tensors, torch
from support.user_functions import relative, sloped
from torch.utils.checkpoint import checkpoint

import nbkern
import nbkern.torch as nt


def operands_of(place, dtype=torch.float16, length=9, dim=64):
    """q, k, v, and those of `relative`."""
    qkv = random_tensors(place, dtype, (2, 2, length, dim), (2, 1, length, dim), (2, 1, length, dim))
    return *qkv, *random_tensors(place, torch.promote_types(dtype, torch.float32), (2, 7), (2,), (2,), (), seed=3)


def ours(q, k, v, table, slope, share, gain, **keywords):
    mod = relative(table=table, slope=slope, share=share, gain=gain)
    return nt.attention(q, k, v, score_mod=mod, is_causal=True, **keywords)


def plain(q, k, v, table, slope, share, gain):
    ahead = torch.arange(q.shape[-2]) - torch.arange(q.shape[-2])[:, None]
    bias = share[:, None, None, None] * table[:, ahead.clamp(-3, 3) + 3] - slope[:, None, None] * ahead.abs() / 64
    return plain_attention(q * gain, k, v, band(*ahead.shape), bias=bias)


def test_every_operand_has_a_gradient(place, paths):
    check_gradients(ours, plain, *operands_of(place))
    assert paths["attention"] == paths["attention_backward"] == {"sm90"}


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_only_the_wanted_gradients_are_asked_for(place, monkeypatch, deterministic, is_deterministic):
    q, k, v, _, slope, *_ = operands_of(place)
    asked = []

    def backward(grad_out, q, k, v, *_, **keywords):
        asked.append(keywords)
        return q, k, v

    monkeypatch.setattr(nbkern, "attention", lambda q, *_, **__: (q.clone(), q[..., 0].float()))
    monkeypatch.setattr(nbkern, "attention_backward", backward)
    deterministic(is_deterministic)
    nt.attention(q, k, v, score_mod=sloped(slope=slope.detach())).sum().backward()
    assert [(it["return_grad_operands"], it["deterministic"]) for it in asked] == [([], is_deterministic)]


@pytest.mark.parametrize("how", ["plain", "reentrant"])
def test_checkpointing(place, how):
    operands = operands_of(place)
    checkpoint(ours, *operands, use_reentrant=how == "reentrant").sum().backward()
    for it, expected in zip(operands, torch.autograd.grad(ours(*operands).sum(), operands), strict=True):
        assert torch.equal(it.grad, expected)


def test_autocast_narrows_q_k_and_v(place):
    def cast(*operands):
        with torch.autocast(place, torch.float16):
            return ours(*operands)

    assert check_gradients(cast, plain, *operands_of(place, torch.float32)).dtype == torch.float16


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "aot_eager"},
        full({"backend": "aot_eager", "dynamic": True}),
        full({"options": {"compile_threads": 1}}),
    ],
    ids=["static", "dynamic", "inductor"],
)
def test_a_whole_graph_compiles(place, compile_afresh, settings):
    check_gradients(compile_afresh(ours, **settings), plain, *operands_of(place))


def test_packed_sequences(place):
    def packed(q, k, v, table, slope, share, gain):
        offsets = torch.tensor([0, 9, 18], dtype=torch.int32, device=place)
        qkv = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        mod = relative(table=table, slope=slope, share=share, gain=gain)
        out = nt.attention_varlen(*qkv, offsets, offsets, score_mod=mod, is_causal=True)
        return out.unflatten(0, (2, 9)).transpose(1, 2)

    check_gradients(packed, plain, *operands_of(place))


def test_explain_reports_the_forward_pass(place):
    assert nbkern.explain(ours, *operands_of(place)).path == "sm90"


@pytest.mark.full
def test_gradcheck(place):
    def beside_all_else(*operands):
        *operands, bias, sinks = operands
        return ours(*operands, attn_mask=bias, sinks=sinks, softcap=2.0, dropout_p=0.3, seed=1, return_lse=True)

    operands = *operands_of(place, torch.float64, 4, 3), *random_tensors(place, torch.float64, (4, 4), (2,))
    assert torch.autograd.gradcheck(beside_all_else, operands, fast_mode=True)


@pytest.mark.full
def test_opcheck(place):
    tensors, kinds = list(operands_of(place)), "ttt------tttt"
    settings = relative.key, True, None, None, None, None, None, 0.0, "bhsd"
    forward, backward = (getattr(torch.ops.nbkern, f"score_mod_attention{it}").default for it in ("", "_backward"))
    assert set(torch.library.opcheck(forward, (tensors, None, kinds, *settings)).values()) == {"SUCCESS"}
    tensors = [it.detach() for it in (*tensors, *2 * forward(tensors, None, kinds, *settings))]
    call = tensors, None, kinds + "tttt", len(kinds) + 2, [1, 9, 10, 11, 12], *settings
    outcomes = torch.library.opcheck(backward, call, test_utils=("test_schema", "test_faketensor"))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_graph_reads_the_operands_at_each_replay(place):
    operands = operands_of(place)

    def step():
        leaves = [it.detach().requires_grad_() for it in operands]
        result = ours(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, result.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        operands[3].detach().mul_(-1.5)
        graph.replay()
        assert all(map(torch.equal, replayed, step()))


def test_what_is_not_a_marked_function_or_a_tensor_is_refused(place):
    q, k, v, *_ = operands_of(place)
    with pytest.raises(TypeError, match=r"marked with @nbkern\.score_mod"):
        nt.attention(q, k, v, score_mod=lambda score, *_: score)
    with pytest.raises(TypeError, match="slope"):
        nt.attention(q, k, v, score_mod=sloped(slope=[1.0, 2.0]))
