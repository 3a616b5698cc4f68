"""Judges calls on DTensors by PyTorch's float64 arithmetic on the whole tensors. A placement is one character."""

import pytest

from support.pytorch import assert_near, random_tensors, torch

dtensor = pytest.importorskip("torch.distributed.tensor")


def placements(word):
    """A digit shards that axis, R replicates, and P is a partial sum. There is one for each axis of the mesh."""
    return tuple(
        dtensor.Replicate() if it == "R" else dtensor.Partial() if it == "P" else dtensor.Shard(int(it)) for it in word
    )


def spread(tensor, mesh, word):
    """A leaf. Every process has made the same `tensor`, and a dash leaves that an ordinary one."""
    whole = tensor.detach()
    if word == "-":
        made = whole
    elif word == "P":
        noise = torch.randn(whole.shape, generator=torch.Generator().manual_seed(2)).to(whole)
        made = dtensor.DTensor.from_local(noise if mesh.get_rank() else whole - noise, mesh, placements(word))
    else:
        made = dtensor.distribute_tensor(whole, mesh, placements(word), src_data_rank=None)
    return made.requires_grad_(tensor.requires_grad)


def whole(tensor):
    if not isinstance(tensor, dtensor.DTensor):
        return tensor
    first, *others = tensor.placements
    if others or not hasattr(first, "split_factor"):
        return tensor.detach().full_tensor()
    # PyTorch 2.11 cannot gather Transformers' packed gate and up weights.
    own = tensor.detach().to_local().unflatten(first.dim, (first.split_factor, -1))
    shards = dtensor.DTensor.from_local(own, tensor.device_mesh, [dtensor.Shard(first.dim + 1)])
    return shards.full_tensor().view(tensor.shape)


def check_sharded(mesh, function, reference, shapes, words, dtype=torch.float32, roundings=16):
    """`words` places each operand and, after an arrow, each result. It compares the results and all gradients."""
    operands = random_tensors("cpu", dtype, *shapes)
    given, expected = (it.split() for it in words.split("->"))
    sharded = [spread(it, mesh, word) for it, word in zip(operands, given, strict=True)]
    exact = [it.detach().double().requires_grad_() for it in operands]
    results, meant = (it if isinstance(it, tuple) else (it,) for it in (function(*sharded), reference(*exact)))
    assert [it.placements for it in results] == [placements(it) for it in expected], [it.placements for it in results]
    with torch.no_grad():  # where some functions take other operators
        again = function(*sharded)
    for got, it in zip((*results, *(again if isinstance(again, tuple) else (again,))), meant * 2, strict=True):
        assert_near(whole(got), it, dtype, roundings)
    upstream = [it.detach() for it in random_tensors("cpu", dtype, *(it.shape for it in results), seed=1)]
    torch.autograd.backward(
        [it.full_tensor() for it in results], [u.to(it.dtype) for u, it in zip(upstream, results, strict=True)]
    )
    torch.autograd.backward(meant, [it.double() for it in upstream])
    for got, it in zip(sharded, exact, strict=True):
        assert_near(whole(got.grad), it.grad, dtype, roundings)
