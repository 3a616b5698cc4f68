"""Each rule against the unsharded result in float64. Odd sizes make the shards uneven."""

import functools
import math
import os

import pytest
from support.marks import full
from support.processes import ROOT, run_script
from support.pytorch import LEVELS, assert_near, band, plain_attention, plain_deformable, random_tensors, torch
from support.ranks import on_each_rank
from support.sharding import check_sharded, dtensor, placements, spread, whole

import nbkern
import nbkern.torch as nt
from nbkern.torch.hidden import gated_mlp

F = torch.nn.functional
X, SKIP = (2, 5, 32), (2, 5, 48)
LINEAR = X, (48, 32), (48,), SKIP
MLP = X, (47, 32), (48, 47), (47,), (48,), SKIP
GATED = X, (48, 32), (48, 32)
HEADS = (2, 4, 6, 16), (2, 2, 6, 16), (2, 2, 6, 16)
ANGLES = torch.arange(20.0)[:, None] * torch.linspace(0.1, 1, 8)
POSITIONS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
TARGETS = torch.tensor([[3, -100, -100, 46, 24], [23, 0, 7, 40, 9]])
KEEP = torch.arange(6) < torch.tensor([6, 4]).view(2, 1, 1, 1)


def linear(x, weight, bias=None, residual=None, **keywords):
    return nt.linear(x, weight, bias, residual=residual, **keywords)


def plain_rope(x, positions=None):
    angles = (ANGLES[: x.shape[-2]] if positions is None else ANGLES[positions][:, None]).double()
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def plain_lse(q, k):
    return (q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / 4).logsumexp(-1)


def by_position(function):
    return lambda *operands: function(*(it.transpose(-2, -3) for it in operands)).transpose(-2, -3)


def losses(targets=TARGETS, softcap=None, **keywords):
    def plain(x, weight, bias=None):
        logits = F.linear(x, weight, bias)
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return F.cross_entropy(logits.mT, targets, **keywords)

    def ours(x, weight, bias=None):
        return nt.linear_cross_entropy(x, weight, targets, bias=bias, softcap=softcap, **keywords)

    return ours, plain


@nt.elementwise
def snake(x, rate):
    return x + math.sin(rate * x), x * rate


@nbkern.epilogue
def doubled(total):
    return 2 * total


@nbkern.score_mod
def by_head(score, batch, head, i, j):
    return score * head


CALLS = {
    "matmul": (nt.matmul, torch.matmul, (X, (32, 47))),
    "batched": (nt.matmul, torch.matmul, ((3, 1, 5, 32), (2, 32, 48))),
    "matrix_vector": (nt.matmul, torch.matmul, (X, (32,))),
    "vector_matrix": (nt.matmul, torch.matmul, ((32,), (2, 32, 48))),
    "plain_linear": (linear, F.linear, LINEAR[:2]),
    "linear": (linear, lambda x, w, b, skip: F.linear(x, w, b) + skip, LINEAR),
    "broadcast": (linear, lambda x, w, b, skip: F.linear(x, w, b) + skip, (*LINEAR[:3], (5, 1))),
    "one_row": (linear, F.linear, ((1, 32), (48, 32))),
    "after_mean": (lambda x, w: linear(x.mean(0), w), lambda x, w: F.linear(x.mean(0), w), LINEAR[:2]),
    "after_maximum": (lambda x, w: linear(x.amax(0), w), lambda x, w: F.linear(x.amax(0), w), LINEAR[:2]),
    "after_embedding": (
        lambda table, w: linear(F.embedding(spread(POSITIONS, table.device_mesh, "R"), table), w),
        lambda table, w: F.linear(table[POSITIONS], w),
        ((10, 32), (48, 32)),
    ),
    "activated": (
        functools.partial(linear, activation="silu"),
        lambda x, w, b, skip: F.silu(F.linear(x, w, b)) + skip,
        LINEAR,
    ),
    "gated": (nt.gated_linear, lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T), GATED),
    "gated_mlp": (
        lambda *operands: gated_mlp(*operands, None, "silu"),
        lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T,
        (*GATED, (32, 48)),
    ),
    "mlp": (
        lambda *operands: nt.mlp(*operands[:-1], activation="silu", residual=operands[-1]),
        lambda x, w0, w1, b0, b1, skip: F.linear(F.silu(F.linear(x, w0, b0)), w1, b1) + skip,
        MLP,
    ),
    "rms_norm": (nt.rms_norm, lambda x, weight: F.rms_norm(x, (32,), weight, 1e-6), (X, (32,))),
    "layer_norm": (
        lambda x, weight, bias, skip: nt.layer_norm(x, weight, bias, residual=skip),
        lambda x, weight, bias, skip: (F.layer_norm(x + skip, (32,), weight, bias), x + skip),
        (X, (32,), (32,), X[1:]),
    ),
    "rope": (lambda x: nt.rope(x, ANGLES.cos(), ANGLES.sin()), plain_rope, ((2, 3, 5, 16),)),
    "rope_bshd": (
        lambda x: nt.rope(x, ANGLES.cos(), ANGLES.sin(), layout="bshd"),
        by_position(plain_rope),
        ((2, 5, 3, 16),),
    ),
    "rope_at": (
        lambda x: nt.rope(x, ANGLES.cos(), ANGLES.sin(), POSITIONS),
        lambda x: plain_rope(x, POSITIONS),
        ((2, 3, 5, 16),),
    ),
    "gqa": (
        functools.partial(nt.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        lambda *qkv: plain_attention(*qkv, band(6, 6)),
        HEADS,
    ),
    "bshd": (
        functools.partial(nt.attention, layout="bshd"),
        by_position(plain_attention),
        [(batch, length, heads, dim) for batch, heads, length, dim in HEADS],
    ),
    "one_key_head": (nt.attention, plain_attention, ((2, 3, 6, 16), (2, 1, 6, 16), (2, 1, 6, 16))),
    "three_key_heads": (nt.attention, plain_attention, ((2, 6, 6, 16), (2, 3, 6, 16), (2, 3, 6, 16))),
    "three_heads": (nt.attention, plain_attention, [(2, 3, 6, 16)] * 3),
    "lse": (
        functools.partial(nt.attention, return_lse=True),
        lambda q, k, v: (plain_attention(q, k, v), plain_lse(q, k)),
        HEADS,
    ),
    "padded": (lambda *qkv: nt.attention(*qkv, KEEP), lambda *qkv: plain_attention(*qkv, KEEP), HEADS),
    "lengths": (lambda *qkv: nt.attention(*qkv, kv_lengths=[6, 4]), lambda *qkv: plain_attention(*qkv, KEEP), HEADS),
    "biased": (
        lambda q, k, v, bias, sinks: nt.attention(q, k, v, bias, sinks=sinks),
        lambda q, k, v, bias, sinks: plain_attention(q, k, v, bias=bias, sinks=sinks),
        (*HEADS, (4, 6, 6), (4,)),
    ),
    "varlen": (
        lambda *qkv: nt.attention_varlen(*qkv, [0, 2, 6], [0, 2, 6]),
        by_position(lambda *qkv: plain_attention(*qkv, torch.block_diag(torch.ones(2, 2), torch.ones(4, 4)))),
        [(length, heads, dim) for _, heads, length, dim in HEADS],
    ),
    "loss": (*losses(), (X, (47, 32))),
    "summed_loss": (*losses(reduction="sum"), (X, (47, 32))),
    "each_loss": (*losses(reduction="none", label_smoothing=0.1, softcap=8.0), (X, (47, 32), (47,))),
    "conv": (
        lambda x, w, b, skip: nt.conv2d(x, w, b, padding=1, activation="relu", residual=skip),
        lambda x, w, b, skip: F.relu(F.conv2d(x, w, b, padding=1) + skip),
        ((3, 4, 4, 4), (4, 4, 3, 3), (4,), (3, 4, 4, 4)),
    ),
    "channels_last": (
        lambda x, w: nt.conv2d(x.permute(0, 3, 1, 2), w),
        lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w),
        ((2, 4, 4, 4), (4, 4, 3, 3)),
    ),
    "deformable": (
        lambda value, at, weights: nt.deformable_attention(value, LEVELS, at.sigmoid(), weights),
        lambda value, at, weights: plain_deformable(value, at.sigmoid(), weights),
        ((2, 16, 2, 8), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2)),
    ),
    "elementwise": (snake, lambda x, rate: (x + (rate * x).sin(), x * rate), (X, (32,))),
}
QUICK = {
    "plain_linear": ["R 0 -> 2", "2 1 -> P", "1 R -> 1", "1 0 -> 2", "P R -> R", "P 0 -> 2"],
    "after_mean": ["0 0 -> 1", "0 1 -> P"],
    "after_maximum": ["0 0 -> 1"],
    "after_embedding": ["0 0 -> 2"],
    "rms_norm": ["1 R -> 1", "2 0 -> R", "P R -> R"],
    "rope_bshd": ["1 -> 1", "2 -> 2"],
    "loss": ["1 R -> R", "R 0 -> R"],
}
OTHERS = {
    "matmul": ["R 1 -> 2", "2 0 -> P", "1 R -> 1", "0 R -> 0", "R R -> R"],
    "batched": ["0 R -> 0", "R 0 -> 1", "1 R -> R"],
    "matrix_vector": ["1 R -> 1", "2 0 -> P"],
    "vector_matrix": ["R 2 -> 1", "R 0 -> 0", "0 R -> P"],
    "linear": ["R 0 0 2 -> 2", "2 1 R R -> P", "2 1 0 1 -> 2", "2 1 R 1 -> P", "2 1 P P -> P", "0 R R 0 -> 0"],
    "broadcast": ["R 0 R R -> 2", "2 1 R R -> P", "1 R R R -> 1", "0 R R R -> 0"],
    "one_row": ["0 R -> R"],
    "activated": ["R 0 0 R -> 2", "2 1 R R -> R", "P R R R -> R", "1 R R R -> 1"],
    "gated": ["R 0 0 -> 2", "1 R R -> 1", "2 1 1 -> R"],
    "gated_mlp": ["R 0 0 1 -> P", "1 0 0 1 -> P", "0 R R R -> 0"],
    "mlp": ["R 0 1 0 R R -> P", "1 R R R R 1 -> 1", "R R 0 R 0 R -> 2"],
    "layer_norm": ["1 R R 0 -> 1 1", "0 R R R -> 0 0", "P 0 R P -> R R"],
    "rope": ["0 -> 0", "1 -> 1", "2 -> 2", "3 -> R"],
    "rope_at": ["0 -> 0", "2 -> 2"],
    "gqa": ["1 1 1 -> 1", "0 0 0 -> 0", "1 R R -> 1", "2 2 2 -> R", "3 P R -> R"],
    "bshd": ["2 2 2 -> 2", "1 1 1 -> R"],
    "one_key_head": ["1 R R -> 1"],
    "three_key_heads": ["1 1 1 -> R"],
    "three_heads": ["1 1 1 -> 1"],
    "lse": ["1 1 1 -> 1 1", "0 0 0 -> 0 0"],
    "padded": ["0 0 0 -> 0", "1 1 1 -> 1"],
    "lengths": ["0 0 0 -> 0", "1 1 1 -> 1"],
    "biased": ["1 1 1 0 0 -> 1", "1 1 1 R R -> 1", "0 0 0 R R -> 0", "1 1 1 - - -> 1", "0 0 0 - - -> 0"],
    "varlen": ["1 1 1 -> 1", "0 0 0 -> R"],
    "loss": ["0 R -> R", "1 0 -> R", "2 1 -> R"],
    "summed_loss": ["1 R -> R", "R 0 -> R"],
    "each_loss": ["1 R R -> 1", "R 0 0 -> R"],
    "conv": ["0 R R 0 -> 0", "3 0 R R -> R"],
    "channels_last": ["0 R -> 0"],
    "deformable": ["0 0 0 -> 0", "2 2 2 -> R"],
    "elementwise": ["1 R -> 1 1", "2 0 -> 2 2", "P R -> R R"],
}
ON_A_SQUARE = {
    "linear": ["0R R0 R0 02 -> 02", "02 R1 RR 0R -> 0P", "22 11 RR RR -> PP", "00 RR RR RR -> 0R"],
    "rope": ["12 -> 12", "22 -> 22"],
    "gqa": ["01 01 01 -> 01", "11 11 11 -> 1R"],
    "loss": ["1R R0 -> RR", "RR 00 -> RR", "01 RR -> RR"],
}


def cases(table, mark=pytest.param):
    return [mark(name, words) for name, all_words in table.items() for words in all_words]


@pytest.mark.parametrize(("call", "words"), cases(QUICK) + cases(OTHERS, full))
@on_each_rank
def test_results_placements_and_gradients(mesh, call, words):
    check_sharded(mesh, *CALLS[call], words)


@pytest.mark.parametrize(("call", "words"), cases(ON_A_SQUARE, full))
@on_each_rank
def test_on_a_mesh_with_two_axes(square, call, words):
    check_sharded(square, *CALLS[call], words)


@pytest.mark.full
@pytest.mark.parametrize(
    ("call", "words"), cases({"linear": ["2 1 R R -> P"], "rope": ["2 -> 2"], "loss": ["1 R -> R", "R 0 -> R"]})
)
@on_each_rank
def test_compiled(mesh, call, words):
    function, *others = CALLS[call]
    torch.compiler.reset()
    check_sharded(mesh, torch.compile(function, backend="aot_eager", fullgraph=True), *others, words)


@pytest.mark.full
@pytest.mark.parametrize("words", ["R 0 -> 2", "2 1 -> P"])
@on_each_rank
def test_in_fp8_and_under_autocast(mesh, words):
    def narrow(x, weight, **keywords):
        with torch.autocast("cpu", torch.bfloat16):
            result = nt.linear(x, weight, **keywords)
        assert result.dtype == torch.bfloat16
        return result

    check_sharded(mesh, narrow, F.linear, LINEAR[:2], words, roundings=2**-6 / 2e-6)
    check_sharded(mesh, functools.partial(narrow, fp8=True), F.linear, LINEAR[:2], words, roundings=2**-3 / 2e-6)


@pytest.mark.full
@pytest.mark.parametrize("seed", [None, 7])
@on_each_rank
def test_dropout_differs_between_shards_and_not_between_copies(mesh, seed):
    q, v = torch.zeros(2, 2, 16, 16), torch.eye(16).expand(2, 2, 16, 16).contiguous().requires_grad_()
    for word in "01R":
        torch.manual_seed(mesh.get_rank() if word == "R" else 0)
        queries, values = spread(q, mesh, word), spread(v, mesh, word)
        weights = nt.attention(queries, queries, values, dropout_p=0.5, seed=seed)
        first, second = dtensor.DTensor.from_local(
            weights.to_local().detach()[None], mesh, placements("0")
        ).full_tensor()
        assert torch.equal(first, second) == (word == "R")
        assert 0.4 < (first == 0).float().mean() < 0.6
        weights.full_tensor().sum().backward()
        assert_near(whole(values.grad)[..., 0], whole(weights).sum(-2), torch.float32)


@pytest.mark.parametrize("words", ["1R", "R0"])
@on_each_rank
def test_a_loss_with_no_target_is_nan_and_has_no_gradient(mesh, words):
    operands = [
        spread(it, mesh, word)
        for it, word in zip(random_tensors("cpu", torch.float32, X, (47, 32)), words, strict=True)
    ]
    loss = nt.linear_cross_entropy(*operands, spread(torch.full((2, 5), -100), mesh, "0"))
    loss.backward()
    assert math.isnan(loss.item())
    assert not any(whole(it.grad).any() for it in operands)


@pytest.mark.full
@on_each_rank
def test_a_shard_of_classes_that_a_bias_rules_out(mesh):
    bias = torch.zeros(47).masked_fill(torch.arange(47) >= 24, -math.inf)
    ours, plain = losses(TARGETS.clamp(max=23))
    pair = (lambda *it: ours(*it, spread(bias, mesh, "0"))), (lambda *it: plain(*it, bias.double()))
    check_sharded(mesh, *pair, (X, (47, 32)), "R 0 -> R")


@on_each_rank
def test_refusals(mesh):
    x, weight = random_tensors("cpu", torch.float32, X, (48, 32))
    rows, columns = spread(x, mesh, "R"), spread(weight, mesh, "0")
    for operands in ((rows, columns.mT), (x.detach(), columns.mT), (spread(x[:0], mesh, "R"), weight.detach().mT)):
        with pytest.raises(TypeError, match=r"is a DTensor; use nbkern\.torch"):
            nbkern.matmul(*operands)
    with pytest.raises(TypeError, match="weight is a DTensor and x is not"):
        nt.linear(x, columns)
    with pytest.raises(TypeError, match="weight is a DTensor and x is not"):
        nt.linear_cross_entropy(x, columns, TARGETS)
    with pytest.raises(nt.UnsupportedError, match="grouped_matmul has no sharding rule"):
        nt.grouped_matmul(rows[0], spread(weight.mT[None], mesh, "R"), [5])
    with pytest.raises(nt.UnsupportedError, match="matmul has no sharding rule"):
        nt.matmul(rows, columns.mT, epilogue=doubled)
    with pytest.raises(nt.UnsupportedError, match="score_mod_attention has no sharding rule"):
        nt.attention(rows, rows, rows, score_mod=by_head)
    with pytest.raises(nt.UnsupportedError, match="second derivatives"):
        torch.autograd.grad(nt.linear(rows, columns).full_tensor().sum(), rows, create_graph=True)
    with pytest.raises(ValueError, match=r"\(48, 30\)"):  # and not a shard's shape
        nt.linear(spread(x, mesh, "2"), spread(weight[:, :30], mesh, "1"))
    with pytest.raises(ValueError, match="reduction"):
        nt.linear_cross_entropy(rows, columns, TARGETS, reduction="all")
    with pytest.raises(ValueError, match="from 0 to 47"):
        nt.linear_cross_entropy(rows, columns, TARGETS + 2)
    other = torch.distributed.DeviceMesh.from_group(mesh.get_group(), "cpu", mesh_dim_names=("other",))
    with pytest.raises(ValueError, match="must share a mesh"):
        nt.linear(spread(x, other, "R"), columns)


@pytest.mark.full
@on_each_rank
def test_the_manual_s_program(mesh):
    program, names = (ROOT / "docs" / "distributed.md").read_text().split("```")[1].removeprefix("text"), {}
    exec(program.replace('"cuda"', '"cpu"'), names)
    x, up, down, head = (whole(names[it]).double() for it in ("x", "up", "down", "head"))
    logits = (x + F.silu(F.rms_norm(x, (32,), eps=1e-6) @ up.T) @ down.T) @ head.T
    assert_near(whole(names["loss"]), F.cross_entropy(logits.mT, names["targets"]), torch.float32)


@pytest.mark.full
@on_each_rank
def test_shards_on_the_kernels_own_device(mesh):
    """It needs no collective, since gloo lacks some for CUDA tensors."""
    place = "cuda" if os.environ["NBKERN_DEVICE"] == "gpu" else "cpu"
    there = torch.distributed.DeviceMesh.from_group(torch.distributed.group.WORLD, place)
    x, weight = random_tensors("cpu", torch.float32, X, (64, 32))
    columns, exact = spread(weight.detach().to(place).requires_grad_(), there, "0"), weight.detach().double()
    q = nt.linear(spread(x.detach().to(place) / 8, there, "R"), columns).view(2, 5, 4, 16).transpose(1, 2)
    q = nt.rope(q, ANGLES.cos().to(place), ANGLES.sin().to(place))
    out = nt.attention(q, q, q).to_local()
    out.sum().backward()
    q = plain_rope(F.linear(x.detach().double() / 8, exact.requires_grad_()).view(2, 5, 4, 16).transpose(1, 2))
    (meant := plain_attention(q, q, q)).sum().backward()
    assert out.device.type == place
    assert_near(out, meant.chunk(2, 1)[mesh.get_rank()], torch.float32, 16)
    assert_near(columns.grad.to_local(), exact.grad.chunk(2)[mesh.get_rank()], torch.float32, 16)


@pytest.mark.full
def test_ordinary_tensors_need_no_torch_distributed():
    script = """
        import sys, torch
        torch.distributed.is_available = lambda: False
        sys.modules["torch.distributed.tensor"] = None
        import nbkern.torch
        x = torch.ones(2, 32, device="meta")
        print(nbkern.torch.linear_cross_entropy(nbkern.torch.linear(x, x), x[:, :2], x[:, 0].long()).ndim)
    """
    assert run_script(script) == "0"
