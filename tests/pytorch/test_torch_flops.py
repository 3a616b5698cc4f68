"""`FlopCounterMode` against its own count for PyTorch's functions. Meta tensors need no kernel."""

import pytest
from support.pytorch import random_tensors, torch
from support.user_functions import sloped

import nbkern
import nbkern.torch as nt

F = torch.nn.functional
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


@nbkern.epilogue
def shifted(acc, bias: nbkern.PerColumn):
    return acc + bias


@nbkern.prologue
def scaled(x, gain: nbkern.PerRow):
    return x * gain


def counts(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


def flash(q, k, v):
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]


def by_experts(x, shares, gate, up, down):
    rows = x.repeat_interleave(2, 0)
    return F.linear(F.linear(rows, gate[0]) * F.linear(rows, up[0]), down[0]) * shares.reshape(-1, 1)


CASES = {
    "matmul": (nt.matmul, torch.matmul, (3, 5, 16), (3, 16, 24)),
    "broadcast": (nt.matmul, torch.matmul, (3, 1, 5, 16), (2, 16, 24)),
    "epilogue": (
        lambda a, b, c: nt.matmul(a, b, epilogue=shifted(bias=c)),
        lambda a, b, c: a @ b + c,
        (5, 16),
        (16, 24),
        (24,),
    ),
    "prologue": (
        lambda c, a, b: nt.matmul(a, b, prologue=scaled(gain=c)),
        lambda c, a, b: (a * c[:, None]) @ b,
        (5,),
        (5, 16),
        (16, 24),
    ),
    "linear": (lambda x, w: nt.linear(x, w, activation="gelu"), F.linear, (3, 5, 16), (24, 16)),
    "bias": (nt.linear, F.linear, (3, 5, 16), (24, 16), (24,)),
    "fp8": (lambda x, w: nt.linear(x, w, activation="gelu", fp8=True), F.linear, (3, 5, 16), (32, 16)),
    "mlp": (nt.mlp, lambda x, a, b: F.linear(F.linear(x, a), b), (3, 5, 16), (24, 16), (8, 24)),
    "gated": (nt.gated_linear, lambda x, a, b: F.linear(x, a) * F.linear(x, b), (5, 16), (24, 16), (24, 16)),
    "loss": (lambda x, w: nt.linear_cross_entropy(x, w, counts(3, 5)), F.linear, (3, 5, 16), (24, 16)),
    "grouped": (
        lambda a, b: nt.grouped_matmul(a, b, counts(3), gather=counts(10)),
        lambda a, b: a.repeat(2, 1) @ b[0],
        (5, 16),
        (3, 16, 24),
    ),
    "experts": (
        lambda x, *rest: nt.mixture_of_experts(x, counts(5, 2), *rest),
        by_experts,
        (5, 16),
        (5, 2),
        (3, 24, 16),
        (3, 24, 16),
        (3, 8, 24),
    ),
    "conv": (
        lambda x, w: nt.conv2d(x, w, stride=2, activation="relu"),
        lambda x, w: F.conv2d(x, w, stride=2),
        (2, 8, 9, 7),
        (16, 8, 3, 3),
    ),
    "transposed": (
        lambda x, w: nt.conv_transpose1d(x, w, stride=2),
        lambda x, w: F.conv_transpose1d(x, w, stride=2),
        (2, 8, 9),
        (8, 16, 3),
    ),
    "attention": (lambda *it: nt.attention(*it, is_causal=True), flash, (2, 4, 9, 32), (2, 4, 9, 32), (2, 4, 9, 32)),
    "score_mod": (lambda *it: nt.attention(*it, score_mod=sloped(slope=0.5)), flash, *[(2, 4, 9, 32)] * 3),
    "bshd": (
        lambda *it: nt.attention(*it, layout="bshd"),
        lambda *its: flash(*(it.transpose(1, 2) for it in its)),
        (2, 9, 4, 32),
        (2, 7, 4, 32),
        (2, 7, 4, 32),
    ),
}


def counted(function, operands):
    with FlopCounterMode(display=False) as counter:
        result = function(*operands)
        if result.requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "trained", [slice(0), slice(1), slice(-1, None), slice(None)], ids=["none", "first", "last", "all"]
)
@pytest.mark.parametrize("name", CASES)
def test_the_count_is_that_of_pytorchs_unfused_function(name, trained):
    ours, theirs, *shapes = CASES[name]
    operands = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    for it in operands[trained]:
        it.requires_grad_()
    assert counted(ours, operands) == counted(theirs, operands) > 0


def test_sequences_of_different_lengths_are_counted_by_their_offsets(place):
    operands = [it.detach() for it in random_tensors(place, torch.float16, *[(10, 2, 64)] * 3)]
    offsets = torch.tensor([0, 3, 10], dtype=torch.int32, device=place)
    assert counted(lambda *it: nt.attention_varlen(*it, offsets, offsets), operands) == 4 * 2 * 64 * (3 * 3 + 7 * 7)
