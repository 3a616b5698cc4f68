"""Attention's two passes together, with dropout or a learned bias, against PyTorch's fastest back end."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

import nbkern.torch
from benchmarks import attention, attention_backward, harness
from benchmarks.figures import Figure, Figures

# Each contender drops other weights, so the reference drops none. What differs from it is dropout's noise, which can be
# as large as a result, and whose mean square must be the same for both.
NOISE_TOLERANCE, NOISE_RATIO = 2.0, 1.1


@dataclass(frozen=True)
class Step:
    """Its inputs are grad_out, q, k, v and any bias. It gives the result, and the gradient of each."""

    forward: attention.Call
    dropout_p: float = 0.0

    def inputs(self) -> list[torch.Tensor]:
        return [self.forward.array(self.forward.shapes[0]), *self.forward.inputs()]

    def output(self) -> torch.Tensor:
        """Every contender allocates its own."""
        return torch.empty(0, device="cuda")

    def through(self, function: Any, grad_out: torch.Tensor, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = [it.detach().requires_grad_() for it in arrays]
        result = function(*leaves, dropout_p=self.dropout_p, is_causal=self.forward.is_causal)
        return result.detach(), *torch.autograd.grad(result, leaves, grad_out)

    def ours(self, *arrays: torch.Tensor, out: Any) -> tuple[torch.Tensor, ...]:
        return self.through(nbkern.torch.scaled_dot_product_attention, *arrays)

    def theirs(self, peer: str, *arrays: torch.Tensor, out: Any) -> tuple[torch.Tensor, ...]:
        with sdpa_kernel(attention.BACK_ENDS[peer]):
            return self.through(torch.nn.functional.scaled_dot_product_attention, *arrays)

    def reference(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the last head."""

        def plain(q: Any, k: Any, v: Any, bias: Any = 0, *, dropout_p: float, is_causal: bool) -> torch.Tensor:
            scores = q @ k.mT / math.sqrt(self.forward.dim) + bias
            return (scores + torch.full_like(scores[0], -math.inf).triu(1) if is_causal else scores).softmax(-1) @ v

        return self.through(plain, *(it[:, -1] for it in arrays))

    def case(self) -> harness.Case:
        peers = {name: functools.partial(self.theirs, name) for name in attention.BACK_ENDS}
        if (peer := harness.fastest(peers, (self.inputs(), self.output()))) is None:
            raise RuntimeError(f"{self.forward.name}: PyTorch refuses it with every back end")
        return harness.Case(
            name=self.forward.name,
            make_inputs=self.inputs,
            make_output=self.output,
            reference=self.reference,
            contenders={peer: peers[peer], "nbkern": self.ours},
            flops=3.5 * self.forward.flops,
            target=self.forward.target,
            tolerance=NOISE_TOLERANCE if self.dropout_p else attention_backward.TOLERANCE,
            sample=lambda result: result[:, -1],
        )


SUITES = {
    "dropout": [Step(it, 0.1) for it in attention.grid((512, 4096), target=1.1) if it.dim <= 128],
    "bias": [
        Step(attention.Call(attention.TOKENS // length, 12, length, dim, mask="bias"))
        for dim, length in itertools.product((64, 128), (512, 2048))
    ],
}


def conclude_dropout(scores: harness.Scores) -> Figures:
    least = min(it["nbkern"].error_ratio for it in scores.values())
    return {"least noise over the peer's": Figure(least, target=1 / NOISE_RATIO)}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [harness.rehearsal(it.inputs, it.output, it.ours) for it in SUITES[suite]]


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(
            map(Step.case, SUITES[name]),
            seconds=chosen.seconds,
            error_target=NOISE_RATIO if name == "dropout" else harness.ERROR_TARGET,
            json_path=path,
            conclude=conclude_dropout if name == "dropout" else None,
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
