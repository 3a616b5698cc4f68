"""Causal attention over a sequence that is spread over processes, with gradients.

    torchrun --nproc-per-node 2 examples/ring_attention.py

Keys and values go round a ring, and the results for each process's keys are merged by their lse. Tokens are dealt out
in turn, as in striped attention, so that every process has the same work at every step.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import nbkern.torch


class Shift(torch.autograd.Function):
    """Passes a tensor `by` places round the ring, and its gradient back."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, by: int) -> Tensor:
        rank, size, ctx.by = dist.get_rank(), dist.get_world_size(), by
        received = sent.new_empty(sent.shape)
        send = dist.P2POp(dist.isend, sent.contiguous(), (rank + by) % size)
        for request in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - by) % size)]):
            request.wait()
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Shift.apply(grad, -ctx.by), None


def ring_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is (batch, heads, tokens, dim), and holds the tokens `rank::size` of the sequence."""
    extremes = torch.tensor([k.shape[-2], -k.shape[-2]], device=k.device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum():  # a transfer would then hang, or fill only a part of its buffer
        raise ValueError("The processes must hold as many tokens each; pad the sequence at its end.")
    out, lse = nbkern.torch.attention(q, k, v, is_causal=True, return_lse=True)
    visitors = torch.stack([k, v])
    for step in range(1, dist.get_world_size()):
        visitors = Shift.apply(visitors, 1)
        # A later process's key i comes after query i. Without its last key, the diagonal is one lower.
        k, v = visitors if step <= dist.get_rank() else visitors[..., :-1, :]
        part, part_lse = nbkern.torch.attention(q, k, v, is_causal=True, causal_align="bottom_right", return_lse=True)
        out = out + torch.sigmoid(part_lse - lse)[..., None] * (part.to(lse.dtype) - out)
        lse = torch.logaddexp(lse, part_lse)
    return out.to(q.dtype)


def main() -> None:
    has_cards = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])  # NCCL needs one for each process
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_cards else "cpu")
    if has_cards:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_cards else "gloo", timeout=timedelta(minutes=5))
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every process makes the whole sequence too, to check its part
    *whole, upstream = torch.randn(4, 1, 2, 32 * size, 64).to(device, torch.float16)
    own = [it[:, :, rank::size].clone().requires_grad_() for it in whole]
    out = ring_attention(*own)
    out.backward(upstream[:, :, rank::size])

    exact = [it.double().requires_grad_() for it in whole]
    meant = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)
    meant.backward(upstream.double())
    for got, it in zip([out, *(it.grad for it in own)], [meant, *(it.grad for it in exact)], strict=True):
        torch.testing.assert_close(got.double(), it[:, :, rank::size], rtol=0, atol=1e-2)
    print(f"Process {rank} of {size}: the result and the gradients agree with attention over the whole sequence.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
