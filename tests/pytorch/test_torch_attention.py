import functools
import itertools

import pytest
from support.pytorch import assert_near, band, check_gradients, plain_attention, random_tensors, torch

import nbkern
import nbkern.torch as nt

sdpa = torch.nn.functional.scaled_dot_product_attention
DTYPE = torch.bfloat16  # the emulator runs its kernels far faster than float64's
ON_HOPPER = {"attention": {"sm90"}, "attention_backward": {"sm90"}}
SHAPES = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 16)
GROUPED = functools.partial(nt.scaled_dot_product_attention, enable_gqa=True)


@pytest.mark.parametrize(
    ("keywords", "keep"),
    [
        ({}, None),
        ({"is_causal": True, "causal_align": "top_left", "scale": 0.2}, band(5, 7)),
        ({"is_causal": True, "causal_align": "bottom_right"}, band(5, 7, shift=2)),
        ({"window": [1, 2], "causal_align": "top_left"}, band(5, 7, 1, 2)),
        ({"kv_lengths": [3, 0]}, torch.arange(7) < torch.tensor([3, 0]).view(2, 1, 1, 1)),
        pytest.param({"softcap": 0.7}, None, marks=pytest.mark.full),
    ],
    ids=lambda it: "+".join(it) or "plain" if isinstance(it, dict) else "",
)
def test_each_keyword_reaches_both_passes(place, paths, keywords, keep):
    scoring = {name: keywords.get(name) for name in ("scale", "softcap")}
    check_gradients(
        functools.partial(nt.attention, **keywords),
        functools.partial(plain_attention, keep=keep, **scoring),
        *random_tensors(place, DTYPE, *SHAPES),
    )
    assert paths == ON_HOPPER


def test_the_bshd_layout_and_its_lse(place):
    q, k, v = random_tensors(place, DTYPE, *SHAPES)

    def by_position(*operands, **keywords):
        return nt.attention(*(x.transpose(1, 2) for x in operands), layout="bshd", **keywords)

    check_gradients(by_position, lambda *operands: plain_attention(*operands).transpose(1, 2), q, k, v)
    _, lse = by_position(q, k, v, return_lse=True)
    assert_near(lse, (q.double() @ k.double().repeat_interleave(2, 1).mT / 8**0.5).logsumexp(-1), torch.float32)


def in_two_halves(q, k, v):
    """As ring attention merges the results for parts of the keys."""
    (first, lse1), (second, lse2) = (
        nt.attention(q, k[..., part, :], v[..., part, :], return_lse=True) for part in (slice(3), slice(3, None))
    )
    share = torch.sigmoid(lse1 - lse2)[..., None]
    return (share * first + (1 - share) * second).to(q.dtype)


def test_two_halves_of_the_keys_give_one_call_s_gradients(place, paths):
    check_gradients(in_two_halves, plain_attention, *random_tensors(place, DTYPE, *SHAPES))
    assert paths == ON_HOPPER


@pytest.mark.parametrize("transform", ["grad", "compile", pytest.param("vmap", marks=pytest.mark.full)])
def test_the_lse_has_its_gradient_under_transforms(place, transform):
    def loss(q, k, v):
        return in_two_halves(q, k, v).float().sin().sum() + nt.attention(q, k, v, return_lse=True)[1].square().sum()

    operands = random_tensors(place, DTYPE, *SHAPES)
    if transform == "compile":
        torch.compiler.reset()
        got = torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(*operands), operands)
    else:
        gradient = torch.func.grad(loss, (0, 1, 2))
        got = (torch.func.vmap(gradient) if transform == "vmap" else gradient)(*operands)
    for pair in zip(got, torch.autograd.grad(loss(*operands), operands), strict=True):
        assert_near(*pair, DTYPE)


def test_the_lse_alone_of_packed_sequences(place):
    """The second sequence has no key, and the values have no part."""
    q, k, v, weights = random_tensors(place, DTYPE, (7, 2, 8), (6, 2, 8), (6, 2, 16), (2, 7))
    offsets = (torch.tensor(it, dtype=torch.int32, device=place) for it in ([0, 5, 7], [0, 6, 6]))
    values = (v * torch.nan).detach().requires_grad_()
    _, lse = nt.attention_varlen(q, k, values, *offsets, return_lse=True)
    *got, dv = torch.autograd.grad(lse, (q, k, values), weights.detach().float())
    assert not dv.any()
    exact = torch.einsum("ihd,jhd->hij", q[:5].double(), k.double()).mul(8**-0.5).logsumexp(-1)
    for pair in zip(got, torch.autograd.grad(exact, (q, k), weights.detach().double()[:, :5]), strict=True):
        assert_near(*pair, DTYPE)


def test_an_unused_lse_gets_no_array_of_zeros(place, monkeypatch):
    told = []

    def note(grad_out, q, k, v, *_, grad_lse, **keywords):
        told.append(grad_lse)
        return tuple(map(torch.zeros_like, (q, k, v)))

    monkeypatch.setattr(nbkern, "attention_backward", note)
    nt.attention(*random_tensors(place, DTYPE, *SHAPES), return_lse=True)[0].sum().backward()
    assert told == [None]


def test_an_lse_of_fifty_million(place):
    """All seven keys are tied, and the lse has no bit left to say so."""
    q, k = (torch.full(shape, 4200.0, dtype=DTYPE, device=place) for shape in SHAPES[:2])
    assert nt.attention(q, k, k, return_lse=True)[1].min() > 4.9e7
    check_gradients(
        lambda v: nt.attention(q, k, v),
        lambda v: sdpa(q.cpu().double(), k.cpu().double(), v, enable_gqa=True),
        *random_tensors(place, DTYPE, SHAPES[2]),
    )


@pytest.mark.parametrize("form", ["tensor", pytest.param("list", marks=pytest.mark.full)])
def test_packed_sequences(place, paths, form):
    offsets = [0, 3, 3, 7]
    given = offsets if form == "list" else torch.tensor(offsets, dtype=torch.int32, device=place)
    keep = torch.block_diag(*(band(end - start, end - start) for start, end in itertools.pairwise(offsets)))
    check_gradients(
        lambda *operands: nt.attention_varlen(*operands, given, given, max_seqlen_q=4, is_causal=True),
        lambda *operands: plain_attention(*(x.transpose(0, 1) for x in operands), keep).transpose(0, 1),
        *random_tensors(place, DTYPE, (7, 4, 8), (7, 2, 8), (7, 2, 16)),
    )
    assert set(paths) == {"attention_varlen", "attention_varlen_backward"}


@pytest.mark.full
def test_gradcheck(place):
    operands = random_tensors(place, torch.float64, (1, 2, 3, 4), (1, 1, 4, 4), (1, 1, 4, 2))
    causal = functools.partial(nt.attention, is_causal=True, causal_align="bottom_right")
    assert torch.autograd.gradcheck(causal, operands, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        (SHAPES, {"enable_gqa": True, "is_causal": True}),
        (((5, 8), (7, 8), (7, 16)), {"scale": 0.5}),
        (((2, 3, 5, 8), (1, 1, 7, 8), (2, 3, 7, 16)), {}),
        (((1, 5, 8), (2, 3, 7, 8), (7, 16)), {}),
        (((1, 8, 5, 8), (1, 4, 7, 8), (1, 2, 7, 16)), {"enable_gqa": True}),
        (((6, 5, 8), (2, 7, 8), (3, 7, 16)), {"enable_gqa": True}),
    ],
    ids=["grouped", "matrices", "one key head", "one query head", "fewer value heads", "coprime heads"],
)
def test_sdpa_is_pytorchs(place, shapes, keywords):
    functions = (functools.partial(it, **keywords) for it in (nt.scaled_dot_product_attention, sdpa))
    check_gradients(*functions, *random_tensors(place, DTYPE, *shapes))


def test_sdpa_understands_a_causal_bias(place):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    operands = random_tensors(place, DTYPE, *SHAPES)
    for make, shift in ((causal_lower_right, 2), (causal_upper_left, 0)):
        expected = plain_attention(*(x.cpu().double() for x in operands), band(5, 7, shift=shift))
        assert_near(GROUPED(*operands, make(5, 7)), expected, DTYPE)


@pytest.mark.full
def test_rows_with_no_key_give_zeros_and_finite_gradients(place):
    keep = torch.zeros(8, 8, dtype=torch.bool, device=place)
    keep[:4, :4] = True
    operands = random_tensors(place, DTYPE, *[(1, 1, 8, 8)] * 3)
    result = check_gradients(
        functools.partial(nt.scaled_dot_product_attention, attn_mask=keep),
        functools.partial(plain_attention, keep=keep),
        *operands,
    )
    assert not result[..., 4:, :].any()


@pytest.mark.full
def test_autocast_takes_float32_operands_to_the_tensor_cores(place, paths):
    *operands, bias = random_tensors(place, torch.float32, (1, 4, 40, 64), *[(1, 2, 56, 64)] * 2, (4, 40, 56))
    bias = bias.detach().half()
    with torch.autocast(place, torch.bfloat16):
        result = check_gradients(
            functools.partial(GROUPED, attn_mask=bias), functools.partial(plain_attention, bias=bias), *operands
        )
    assert result.dtype == torch.bfloat16
    assert paths == ON_HOPPER


def test_the_backward_pass_is_told_when_it_must_be_deterministic(place, deterministic, monkeypatch):
    told = []

    def note(grad_out, q, k, v, *_, deterministic, **keywords):
        told.append(deterministic)
        return tuple(map(torch.zeros_like, (q, k, v)))

    monkeypatch.setattr(nbkern, "attention_backward", note)
    result = nt.attention(*random_tensors(place, DTYPE, *SHAPES))
    for mode in (False, True):
        deterministic(mode)
        result.sum().backward(retain_graph=True)
    assert told == [False, True]


@pytest.mark.gpu
def test_deterministic_gradients_have_the_same_bits(place, paths, deterministic):
    operands = random_tensors(place, torch.bfloat16, (2, 4, 1024, 64), *[(2, 2, 1024, 64)] * 2)
    deterministic(True)
    check_gradients(nt.attention, plain_attention, *operands)
    result = nt.attention(*operands)
    first, *others = (torch.autograd.grad(result, operands, result.detach(), retain_graph=True) for _ in range(10))
    assert all(torch.equal(*pair) for grads in others for pair in zip(first, grads, strict=True))
    assert paths == ON_HOPPER


def test_what_it_refuses(place):
    q, k, v = random_tensors(place, DTYPE, *SHAPES)
    with pytest.raises(ValueError, match=r"dropout_p is 1\.1"):
        GROUPED(q, k, v, dropout_p=1.1)
    for name in ("scale", "softcap"):
        with pytest.raises(nt.UnsupportedError, match=f"{name} requires gradients"):
            nt.attention(q, k, v, **{name: torch.tensor(0.5, requires_grad=True)})
    with pytest.raises(ValueError, match="each must divide query's 4"):
        GROUPED(q, k, v[:, [0, 1, 1]])
    with pytest.raises(ValueError, match="enable_gqa=True"):
        nt.scaled_dot_product_attention(q, k, v)
    with pytest.raises(ValueError, match="causal_align is None"):
        nt.attention(q, k, v, is_causal=True)
    with pytest.raises(ValueError, match="window is 3"):
        nt.attention(q, k, v, window=3)
    for name, value in {"scale": "1", "layout": 3, "window": (1.5, 2)}.items():  # nor do these fit PyTorch's schema
        with pytest.raises(ValueError, match=f"{name} is"):
            nt.attention(q, k, v, **{name: value})
    with pytest.raises(ValueError, match=r"kv_lengths\[1\] is 8"):
        nt.attention(q, k, v, kv_lengths=[1, 8])
    with pytest.raises(TypeError, match="both must be given"):
        nt.attention_varlen(q[0], k[0], v[0], None, None)
    result = nt.attention(q, k, v)
    (grad,) = torch.autograd.grad(result, q, torch.ones_like(result), create_graph=True)
    with pytest.raises(nt.UnsupportedError, match="second derivatives of attention"):
        grad.sum().backward()
