"""`linear(fp8=True)` against nbkern's own bfloat16.

`layers` times both passes of Llama-8B's linear layers. `losses` trains a small Llama on the bytes of the manual.
"""

import functools
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import nbkern.torch
from benchmarks import harness, models
from benchmarks.draws import Dice
from benchmarks.expert_training import matrices, with_gradients
from benchmarks.figures import Figure

LAYERS = {"q, o": (4096, 4096), "k, v": (1024, 4096), "gate, up": (14336, 4096), "down": (4096, 14336)}
TOKENS, DRAWN_TOKENS, TARGET, TOLERANCE = 8192, (2048, 16384), 1.2, 0.1
STEPS, WINDOW, BATCH, LENGTH, WIDTH, MOST_APART = 200, 10, 32, 256, 256, 0.02
MANUAL = Path(__file__).parents[1] / "docs"
SUITES = "layers", "losses"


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


def losses_of(fp8: bool, text: Tensor) -> list[float]:
    """The mean of each few steps. The head stays in bfloat16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    model, losses = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).to(text.device), []
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(nbkern.torch.linear, weight=layer.weight, fp8=fp8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for starts in torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1)):
        tokens = text[starts + torch.arange(LENGTH)]
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return [statistics.mean(losses[at : at + WINDOW]) for at in range(0, STEPS, WINDOW)]


def compare_losses(path: Path | None) -> int:
    facts, text = harness.environment(), b"".join(it.read_bytes() for it in sorted(MANUAL.glob("*.md")))
    wide, narrow = (losses_of(it, torch.tensor(list(text), device=models.DEVICE)) for it in (False, True))
    apart = max(abs(ours / theirs - 1) for ours, theirs in zip(narrow, wide, strict=True))
    print(f"bfloat16: {wide[0]:.4f} to {wide[-1]:.4f}; fp8: {narrow[0]:.4f} to {narrow[-1]:.4f}")
    found = {"losses apart": Figure(100 * apart, "%", 100 * MOST_APART)}
    harness.publish(path, facts, found, losses={"bfloat16": wide, "fp8": narrow})
    return int(not apart <= MOST_APART)


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    shapes = (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)
    return harness.rehearsals_of(cases(seed) if suite == "layers" else [case("", BATCH * LENGTH, *it) for it in shapes])


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, SUITES).parse_args(arguments), 0
    for name, path in harness.each_suite(chosen):
        if name == "losses":
            status |= compare_losses(path)
        else:
            keywords = {"seconds": chosen.seconds, "json_path": path, "notes": {"the tokens' seed": str(chosen.seed)}}
            status |= harness.run(cases(chosen.seed), mean_target=TARGET, **keywords)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
