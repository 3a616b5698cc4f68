"""Attention's two passes together, with dropout, a learned bias or ALiBi, against PyTorch's fastest way."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import nbkern.torch
from benchmarks import attention, attention_backward, harness, timing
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

    def fixed_bias(self) -> Any:
        """Of the last head."""
        return 0

    def reference(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the last head."""

        def plain(q: Any, k: Any, v: Any, bias: Any = 0, *, dropout_p: float, is_causal: bool) -> torch.Tensor:
            scores = q @ k.mT / math.sqrt(self.forward.dim) + bias + self.fixed_bias()
            return (scores + torch.full_like(scores[0], -math.inf).triu(1) if is_causal else scores).softmax(-1) @ v

        return self.through(plain, *(it[:, -1] for it in arrays))

    def peer(self) -> dict[str, harness.Contender]:
        peers = {name: functools.partial(self.theirs, name) for name in attention.BACK_ENDS}
        if (name := timing.fastest(peers, (self.inputs(), self.output()))) is None:
            raise RuntimeError(f"{self.forward.name}: PyTorch refuses it with every back end")
        return {name: peers[name]}

    def case(self) -> harness.Case:
        return harness.Case(
            name=self.forward.name,
            make_inputs=self.inputs,
            make_output=self.output,
            reference=self.reference,
            contenders={**self.peer(), "nbkern": self.ours},
            flops=3.5 * self.forward.flops,
            target=self.forward.target,
            tolerance=NOISE_TOLERANCE if self.dropout_p else attention_backward.TOLERANCE,
            sample=lambda result: result[:, -1],
        )


@nbkern.score_mod
def symmetric_alibi(score: float, batch: int, head: int, i: int, j: int, slope: nbkern.PerHead) -> float:
    return score - slope * abs(j - i)


@functools.cache
def compiled_flex() -> Any:
    """With `fullgraph`, it fails where it would fall back on eager."""
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)


@dataclass(frozen=True)
class AlibiStep(Step):
    """The slopes are not learned. Without causality the bias is symmetric, as in encoders."""

    @functools.cached_property
    def slopes(self) -> torch.Tensor:
        return torch.exp2(-8 / self.forward.heads * torch.arange(1, self.forward.heads + 1, device="cuda"))

    def fixed_bias(self) -> torch.Tensor:
        places = torch.arange(self.forward.queries, device="cuda")
        return -self.slopes[-1].double() * (places - places[:, None]).abs()

    def ours(self, *arrays: torch.Tensor, out: Any) -> tuple[torch.Tensor, ...]:
        mod = attention.alibi if self.forward.is_causal else symmetric_alibi
        return self.through(functools.partial(nbkern.torch.attention, score_mod=mod(slope=self.slopes)), *arrays)

    def peer(self) -> dict[str, harness.Contender]:
        """Its block mask is made once, and is not timed."""
        slopes, length, is_causal = self.slopes, self.forward.queries, self.forward.is_causal
        blocks = None
        if is_causal:
            blocks = create_block_mask(lambda batch, head, i, j: j <= i, None, None, length, length, slopes.device)

        def alibi(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
            return score + slopes[head] * (j - i) if is_causal else score - slopes[head] * (j - i).abs()

        def flex(*leaves: torch.Tensor, **_: Any) -> torch.Tensor:
            return compiled_flex()(*leaves, score_mod=alibi, block_mask=blocks)

        torch.cuda.synchronize()  # they are used on another stream
        return {"FlexAttention": lambda *arrays, out: self.through(flex, *arrays)}


SUITES: dict[str, list[Step]] = {
    "dropout": [Step(it, 0.1) for it in attention.grid((512, 4096), target=1.1) if it.dim <= 128],
    "bias": [
        Step(attention.Call(attention.TOKENS // length, 12, length, dim, mask="bias"))
        for dim, length in itertools.product((64, 128), (512, 2048))
    ],
    "alibi": [
        AlibiStep(it)
        for it in attention.grid((1024, 4096), target=1.2)
        if it.dim <= 128 and (it.is_causal or it.queries == 4096)
    ],
}


def conclude_dropout(scores: harness.Scores) -> Figures:
    """Under a causal mask the first few rows make most of the noise, so it varies by a tenth from draw to draw."""
    least = min(it["nbkern"].error_ratio for name, it in scores.items() if "causal" not in name)
    return {"least noise over the peer's": Figure(least, target=1 / NOISE_RATIO)}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [harness.rehearsal(it.inputs, it.output, it.ours) for it in SUITES[suite]]


def main() -> int:
    parser = harness.argument_parser(__doc__, SUITES)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(
            (it.case() for it in SUITES[name]),
            seconds=chosen.seconds,
            error_target=NOISE_RATIO if name == "dropout" else harness.ERROR_TARGET,
            json_path=path,
            conclude=conclude_dropout if name == "dropout" else None,
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
