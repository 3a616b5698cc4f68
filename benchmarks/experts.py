"""mixture_of_experts against Transformers' `grouped_mm` experts, in bfloat16, at token counts drawn from a seed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import nbkern
from benchmarks import harness
from benchmarks.draws import Dice

TOKENS, COUNT, MEAN_TARGET, TOLERANCE = (1, 8192), 8, 1.3, 0.03
CHECKED_TOKENS = 64


class Model(NamedTuple):
    experts: int
    picks: int
    width: int
    hidden: int


MODELS = {"mixtral": Model(8, 2, 4096, 14336), "qwen": Model(128, 8, 2048, 768)}


@functools.lru_cache(1)
def layer_of(model: Model) -> Any:
    """Mixtral's and Qwen3's are the same function."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"num_local_experts": model.experts, "hidden_size": model.width, "intermediate_size": model.hidden}
    with torch.device("meta"):
        layer = MixtralExperts(MixtralConfig(**sizes, experts_implementation="grouped_mm"))
    layer = layer.bfloat16().to_empty(device="cuda").requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return layer


def case(model: Model, tokens: int) -> harness.Case:
    """Each set of inputs has its own picks, and all share the weights, which are far larger than L2."""
    checked, like_x = slice(None, None, tokens // CHECKED_TOKENS | 1), {"dtype": torch.bfloat16, "device": "cuda"}

    def inputs() -> list[Tensor]:
        scores, experts = torch.randn(tokens, model.experts, device="cuda").topk(model.picks)
        return [torch.randn(tokens, model.width, **like_x), experts, scores.softmax(-1)]

    def reference(x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        layer, (x, experts, shares) = layer_of(model), (it[checked] for it in (x, experts, shares))
        result = torch.zeros_like(x)
        for expert in experts.unique().tolist():
            gate, up = (x @ layer.gate_up_proj[expert].double().T).chunk(2, -1)
            own = (functional.silu(gate) * up) @ layer.down_proj[expert].double().T
            result += own * (shares * (experts == expert)).sum(-1, keepdim=True)
        return result

    def ours(*arrays: Tensor, out: Tensor) -> Tensor:
        layer = layer_of(model)
        return nbkern.mixture_of_experts(*arrays, *layer.gate_up_proj.chunk(2, 1), layer.down_proj, out=out)

    one_expert, own_bytes = 6 * model.width * model.hidden, tokens * (4 * model.width + 12 * model.picks)
    return harness.Case(
        f"{tokens} tokens",
        inputs,
        lambda: torch.empty(tokens, model.width, **like_x),
        reference,
        {"grouped_mm": lambda *arrays, out: layer_of(model)(*arrays), "nbkern": ours},
        flops=tokens * model.picks * one_expert,
        tolerance=TOLERANCE,
        sample=lambda result: result[checked],
        least_share=1 + model.picks * one_expert / 4 / own_bytes,
    )


def cases(suite: str, seed: int) -> list[harness.Case]:
    dice = Dice(f"experts {suite} {seed}")
    return [case(MODELS[suite], it) for it in sorted({*TOKENS, *(dice.size(*TOKENS) for _ in range(COUNT))})]


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return [harness.rehearsal(it.make_inputs, it.make_output, it.contenders["nbkern"]) for it in cases(suite, seed)]


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, MODELS).parse_args(arguments), 0
    for name, path in harness.each_suite(chosen):
        targets = {"mean_target": MEAN_TARGET, "error_target": harness.ERROR_TARGET}
        notes = {"the experts' seed": str(chosen.seed)}
        status |= harness.run(cases(name, chosen.seed), seconds=chosen.seconds, json_path=path, notes=notes, **targets)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
