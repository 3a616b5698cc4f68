"""Both passes of each of Llama-8B's linear layers with `fp8=True`, against nbkern's own bfloat16."""

import functools
import itertools
from collections.abc import Sequence

import torch

import nbkern.torch
from benchmarks import harness
from benchmarks.draws import Dice
from benchmarks.expert_training import matrices, with_gradients

LAYERS = {"q, o": (4096, 4096), "k, v": (1024, 4096), "gate, up": (14336, 4096), "down": (4096, 14336)}
TOKENS, DRAWN_TOKENS, TARGET, TOLERANCE = 8192, (2048, 16384), 1.2, 0.1
SUITES = ("layers",)


def case(name: str, tokens: int, outputs: int, inputs: int) -> harness.Case:
    layers = {"bfloat16": nbkern.torch.linear, "fp8": functools.partial(nbkern.torch.linear, fp8=True)}
    return harness.Case(
        f"{name}, {tokens} tokens",
        lambda: (matrices(tokens, outputs), matrices(tokens, inputs), matrices(outputs, inputs, scale=inputs**-0.5)),
        lambda: matrices(1),
        with_gradients(torch.nn.functional.linear),
        {title: with_gradients(it) for title, it in layers.items()},
        flops=6 * tokens * outputs * inputs,
        tolerance=TOLERANCE,
    )


def cases(seed: int) -> list[harness.Case]:
    counts = TOKENS, Dice(f"fp8 training {seed}").size(*DRAWN_TOKENS)
    return [case(name, tokens, *it) for tokens, (name, it) in itertools.product(counts, LAYERS.items())]


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases(seed))


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, SUITES).parse_args(arguments), 0
    for _, path in harness.each_suite(chosen):
        keywords = {"seconds": chosen.seconds, "json_path": path, "notes": {"the tokens' seed": str(chosen.seed)}}
        status |= harness.run(cases(chosen.seed), mean_target=TARGET, **keywords)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
