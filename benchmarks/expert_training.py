"""Forward and backward passes of grouped products and experts in bfloat16, against PyTorch's `_grouped_mm`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import nbkern.torch
from benchmarks import harness
from benchmarks.draws import Dice
from benchmarks.experts import TOLERANCE, Model

TOKENS, COUNT = (2048, 16384), 2
LAYERS = {"granite": Model(32, 8, 1024, 512), "qwen": Model(128, 8, 2048, 768), "olmoe": Model(64, 8, 2048, 1024)}
SUITES = "grouped", "layers"


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """Takes the result's gradient first, and gives the result and those of all the float operands."""

    def both_passes(grad: Tensor, *operands: Tensor, out: Any = None) -> tuple[Tensor, ...]:
        leaves = [it.detach().requires_grad_(it.is_floating_point()) for it in operands]
        result = function(*leaves)
        return result.detach(), *torch.autograd.grad(result, [it for it in leaves if it.requires_grad], grad)

    return both_passes


def matrices(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale


def grouped_case(name: str, model: Model, tokens: int) -> harness.Case:
    """The first product of its experts."""
    rows, columns = tokens * model.picks, 2 * model.hidden

    def inputs() -> list[Tensor]:
        sizes = torch.randint(model.experts, (rows,), device="cuda").bincount(minlength=model.experts)
        weight = matrices(model.experts, columns, model.width, scale=model.width**-0.5)
        return [matrices(rows, columns), matrices(rows, model.width), weight, sizes, sizes.cumsum(0, dtype=torch.int32)]

    def reference(a: Tensor, weight: Tensor, sizes: Tensor, ends: Tensor) -> Tensor:
        return torch.cat([own @ it.T for own, it in zip(a.split(sizes.tolist()), weight, strict=True)])

    contenders = {
        "_grouped_mm": lambda a, weight, sizes, ends: torch._grouped_mm(a, weight.mT, ends),
        "nbkern": lambda a, weight, sizes, ends: nbkern.torch.grouped_matmul(a, weight.mT, sizes),
    }
    return _case(f"{name}, {tokens} tokens", inputs, reference, contenders, 6 * rows * columns * model.width)


@functools.cache
def experts_of(model: Model) -> Any:
    """Transformers' layer, with no weights of its own."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"num_local_experts": model.experts, "hidden_size": model.width, "intermediate_size": model.hidden}
    with torch.device("meta"):
        return MixtralExperts(MixtralConfig(**sizes, experts_implementation="grouped_mm"))


def layer_case(name: str, model: Model, tokens: int) -> harness.Case:
    def inputs() -> list[Tensor]:
        scores, experts = torch.randn(tokens, model.experts, device="cuda").topk(model.picks)
        shapes = (2 * model.hidden, model.width), (model.width, model.hidden)
        weights = (matrices(model.experts, *it, scale=it[1] ** -0.5) for it in shapes)
        return [matrices(tokens, model.width), matrices(tokens, model.width), experts, scores.softmax(-1), *weights]

    def reference(x: Tensor, experts: Tensor, shares: Tensor, pairs: Tensor, downs: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for expert, (pair, down) in enumerate(zip(pairs, downs, strict=True)):
            rows, slots = torch.where(experts == expert)
            gate, up = (x[rows] @ pair.T).chunk(2, -1)
            result = result.index_add(0, rows, (functional.silu(gate) * up) @ down.T * shares[rows, slots, None])
        return result

    def peer(x: Tensor, experts: Tensor, shares: Tensor, pair: Tensor, down: Tensor) -> Tensor:
        weights = {"gate_up_proj": pair, "down_proj": down}
        return torch.func.functional_call(experts_of(model), weights, (x, experts, shares))

    def ours(x: Tensor, experts: Tensor, shares: Tensor, pair: Tensor, down: Tensor) -> Tensor:
        return nbkern.torch.mixture_of_experts(x, experts, shares, pair, None, down)

    flops = 18 * tokens * model.picks * model.width * model.hidden
    return _case(f"{name}, {tokens} tokens", inputs, reference, {"grouped_mm": peer, "nbkern": ours}, flops)


def _case(name: str, inputs: Any, reference: Any, contenders: dict[str, Any], flops: int) -> harness.Case:
    timed = {title: with_gradients(it) for title, it in contenders.items()}
    return harness.Case(name, inputs, lambda: matrices(1), with_gradients(reference), timed, flops, tolerance=TOLERANCE)


def cases(suite: str, seed: int) -> list[harness.Case]:
    dice, case = Dice(f"expert training {seed}"), grouped_case if suite == "grouped" else layer_case
    return [case(*it, dice.size(*TOKENS)) for it, _ in itertools.product(LAYERS.items(), range(COUNT))]


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return [harness.rehearsal(it.make_inputs, it.make_output, it.contenders["nbkern"]) for it in cases(suite, seed)]


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, SUITES).parse_args(arguments), 0
    for name, path in harness.each_suite(chosen):
        notes = {"the experts' seed": str(chosen.seed)}
        status |= harness.run(cases(name, chosen.seed), seconds=chosen.seconds, json_path=path, notes=notes)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
