"""nbkern.attention_backward against PyTorch's back ends. Ratios are the peer's time over nbkern's."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

import nbkern
from benchmarks import attention, harness, timing

TOLERANCE = 0.03  # of the largest gradient: the weights, their gradient and the result are each rounded to bfloat16
CHECKED_SCORES = 2**26  # the most that the reference holds at a time


@dataclass(frozen=True)
class Call:
    """Its inputs are grad_out, q, k, v, out and lse, and then a peer's own result with the leaves of its graph."""

    forward: attention.Call
    deterministic: bool = False

    def inputs(self, peer: str | None = None) -> list[torch.Tensor]:
        forward = self.forward
        grad_out, qkv = forward.array(forward.shapes[0]), forward.inputs()
        out, lse = nbkern.attention(*qkv, is_causal=forward.is_causal, return_lse=True, out=forward.output())
        if peer is None:
            return [grad_out, *qkv, out, lse]
        leaves = [x.detach().requires_grad_() for x in qkv]
        return [grad_out, *qkv, out, lse, forward.theirs(peer, *leaves, out=out), *leaves]

    def output(self) -> torch.Tensor:
        """Every contender allocates its own."""
        return torch.empty(0, device="cuda")

    def ours(self, *arrays: Any, out: Any = None) -> Any:
        is_causal = self.forward.is_causal
        with nbkern.options(arch=self.forward.arch):
            return nbkern.attention_backward(*arrays[:6], is_causal=is_causal, deterministic=self.deterministic)

    def theirs(self, *arrays: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(arrays[6], arrays[7:], arrays[0], retain_graph=True)

    def reference(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the last head of each. That of the keys takes a share from every head of queries that sees it."""
        sharing = arrays[1].shape[1] // arrays[2].shape[1]
        grad_out, q = (x[-1, -sharing:].detach() for x in arrays[:2])
        q, k, v = (x.detach().requires_grad_() for x in (q, arrays[2][-1, -1], arrays[3][-1, -1]))
        step = max(1, CHECKED_SCORES // (sharing * len(k)))
        for first in range(0, q.shape[1], step):
            scores = q[:, first : first + step] @ k.mT / math.sqrt(self.forward.dim)
            if self.forward.is_causal:
                scores = scores + torch.full_like(scores[0], -math.inf).triu(first + 1)
            (scores.softmax(-1) @ v).backward(grad_out[:, first : first + step])
        return q.grad[-1], k.grad, v.grad

    def rehearsal(self, peer: str | None = None) -> harness.Rehearsal:
        """Of a peer's call, or of ours."""
        return harness.rehearsal(functools.partial(self.inputs, peer), self.output, self.theirs if peer else self.ours)

    def fastest_peer(self) -> str:
        """Each has inputs of its own. Autograd keeps to their stream, so they are made at its first call."""
        if len(peers := self.forward.peers) == 1:
            return peers[0]
        inputs = functools.cache(self.inputs)
        calls = {it: lambda out, peer=it: self.theirs(*inputs(peer), out=out) for it in peers}
        if (peer := timing.fastest(calls, ([], self.output()))) is None:
            raise RuntimeError(f"{self.forward.name}: PyTorch refuses it with {' and '.join(peers)}")
        return peer

    def case(self) -> harness.Case:
        peer = self.fastest_peer()
        return harness.Case(
            name=self.forward.name,
            make_inputs=functools.partial(self.inputs, peer),
            make_output=self.output,
            reference=self.reference,
            contenders={peer: self.theirs, "nbkern": self.ours},
            flops=2.5 * self.forward.flops,
            target=self.forward.target,
            tolerance=TOLERANCE,
            sample=lambda gradient: gradient[-1, -1],
        )


def grid(
    lengths: tuple[int, ...], dims: tuple[int, ...] = (64, 128), deterministic: bool = False, **fields: Any
) -> list[Call]:
    return [Call(it, deterministic) for it in attention.grid(lengths, **fields) if it.dim in dims]


SUITES = {
    "grid": grid((1024, 4096, 8192), target=0.90),
    "deterministic": grid((4096,), deterministic=True),
    "wide": grid((1024, 4096, 8192), (256,), peers=("FlashAttention-2",)),
    "sm80": grid((4096,), arch="sm80", peers=("FlashAttention-2",)),
    "float32": grid((1024, 4096), **attention.FLOAT32, target=1.2),
}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [call.rehearsal() for call in SUITES[suite]]


def main() -> int:
    parser = harness.argument_parser(__doc__, SUITES)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(
            map(Call.case, SUITES[name]),
            seconds=chosen.seconds,
            mean_target=1.0 if name == "grid" else None,
            error_target=1.0 if name == "float32" else harness.ERROR_TARGET,
            json_path=path,
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
