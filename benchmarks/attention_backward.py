"""nbkern.attention_backward against PyTorch's back ends. Ratios are the peer's time over nbkern's."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

import nbkern
from benchmarks import harness
from benchmarks.attention import BACK_ENDS, HIDDEN, TOKENS

TOLERANCE = 0.03  # of the largest gradient: the weights, their gradient and the result are each rounded to bfloat16


@dataclass(frozen=True)
class Call:
    """Its inputs are grad_out, q, k, v, out and lse, and then PyTorch's own result with the leaves of its graph."""

    length: int
    dim: int
    is_causal: bool
    deterministic: bool = False
    arch: str = "auto"
    peer: str = "cuDNN"
    target: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return TOKENS // self.length, HIDDEN // self.dim, self.length, self.dim

    def inputs(self) -> list[torch.Tensor]:
        grad_out, *qkv = (torch.randn(self.shape, dtype=torch.bfloat16, device="cuda") for _ in range(4))
        leaves = [x.detach().requires_grad_() for x in qkv]
        with sdpa_kernel(BACK_ENDS[self.peer]):
            theirs = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=self.is_causal)
        return [grad_out, *qkv, *nbkern.attention(*qkv, is_causal=self.is_causal, return_lse=True), theirs, *leaves]

    def output(self) -> torch.Tensor:
        """Every contender allocates its own."""
        return torch.empty(0, device="cuda")

    def ours(self, *arrays: Any, out: Any = None) -> Any:
        with nbkern.options(arch=self.arch):
            return nbkern.attention_backward(*arrays[:6], is_causal=self.is_causal, deterministic=self.deterministic)

    def theirs(self, *arrays: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(arrays[6], arrays[7:], arrays[0], retain_graph=True)

    def reference(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the last head."""
        grad_out, q, k, v = (x[-1, -1].detach().requires_grad_() for x in arrays[:4])
        scores = q @ k.mT / math.sqrt(self.dim)
        if self.is_causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        return torch.autograd.grad(scores.softmax(-1) @ v, (q, k, v), grad_out.detach())

    def case(self) -> harness.Case:
        return harness.Case(
            name="x".join(map(str, self.shape)) + " causal" * self.is_causal,
            make_inputs=self.inputs,
            make_output=self.output,
            reference=self.reference,
            contenders={self.peer: self.theirs, "nbkern": self.ours},
            flops=math.prod(self.shape) * self.length * (5 if self.is_causal else 10),
            target=self.target,
            tolerance=TOLERANCE,
            sample=lambda gradient: gradient[-1, -1],
        )


def grid(lengths: tuple[int, ...], dims: tuple[int, ...] = (64, 128), **fields: Any) -> list[Call]:
    return [Call(n, dim, causal, **fields) for dim, causal, n in itertools.product(dims, (False, True), lengths)]


SUITES = {
    "grid": grid((1024, 4096, 8192), target=0.90),
    "deterministic": grid((4096,), deterministic=True),
    "wide": grid((1024, 4096, 8192), (256,), peer="FlashAttention-2"),
    "sm80": grid((4096,), arch="sm80", peer="FlashAttention-2"),
}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [harness.rehearsal(call.inputs, call.output, call.ours) for call in SUITES[suite]]


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(
            map(Call.case, SUITES[name]),
            seconds=chosen.seconds,
            mean_target=1.0 if name == "grid" else None,
            error_target=harness.ERROR_TARGET,
            json_path=path,
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
