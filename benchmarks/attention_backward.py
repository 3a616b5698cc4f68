"""nbkern.attention_backward against PyTorch's back ends. Ratios are the peer's time over nbkern's."""

import contextlib
import itertools
import math
import multiprocessing
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

import nbkern
from benchmarks import harness
from benchmarks.attention import BACK_ENDS, HIDDEN, TOKENS
from nbkern.plan.dtypes import bfloat16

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
            make_output=lambda: torch.empty(0, device="cuda"),  # every contender allocates its own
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


def compile_for_hopper(call: Call, is_forward: bool) -> None:
    """Fills the kernel cache, with no GPU. A refusal is left for the timed call to report."""
    array, lse = np.empty(call.shape, bfloat16.numpy), np.empty(call.shape[:-1], np.float32)
    with nbkern.options(device="emulator", card="H100"), contextlib.suppress(ValueError):
        if is_forward:
            nbkern.explain(nbkern.attention, array, array, array, is_causal=call.is_causal, return_lse=True)
        else:
            nbkern.explain(call.ours, *[array] * 5, lse)


def compile_in_parallel(calls: Sequence[Call]) -> None:
    """It forks, so it comes before the first use of the GPU."""
    jobs = {(it.dim, it.deterministic, it.arch): (it, False) for it in calls}
    forwards = {(it.dim, it.is_causal, it.length == 1024): (it, True) for it in calls}
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), 16)) as pool:
        pool.starmap(compile_for_hopper, [*jobs.values(), *forwards.values()], chunksize=1)


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    compile_in_parallel([call for name in chosen.suites for call in SUITES[name]])
    status = 0
    for name in chosen.suites:
        print(f"\n{name}")
        try:
            status |= harness.run(
                map(Call.case, SUITES[name]),
                seconds=chosen.seconds,
                mean_target=1.0 if name == "grid" else None,
                error_target=2.0,
                json_path=chosen.json and chosen.json.with_stem(f"{chosen.json.stem}-{name}"),
            )
        except RuntimeError as error:  # a peer's failure should not cost the other suites
            print(f"FAILED: {error}")
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
