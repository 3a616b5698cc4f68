"""Forward and backward passes of Transformers models in bfloat16, after `swap_layers` and with `sdpa`, by the clock.

The weights are random. The suite "fp8" compares Llama-8B's layers in FP8 with nbkern's own bfloat16, and "text" trains
on the bytes of the manual and compares the losses.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import nbkern.torch
from benchmarks import harness
from benchmarks.figures import Figure, Figures
from benchmarks.steps import LOSS_TOLERANCE, Steps, compare

DEVICE = "cuda"
STEPS, TEXT_STEPS, LIGER_TARGET, FP8_TOLERANCE = 17, 200, 1.15, 0.02
MANUAL = Path(__file__).parents[1] / "docs"


@dataclass(frozen=True)
class Task:
    family: str
    head: str
    sizes: Mapping[str, Any]
    batch: tuple[int, int]  # sequences and their length
    target: float | None = None

    def model(self) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(self.family, **self.sizes)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            kind = getattr(transformers, f"AutoModelFor{self.head}")
            return kind.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").train()

    def inputs(self, config: Any) -> dict[str, Any]:
        if self.family == "vit":
            images = torch.randn(self.batch[0], 3, config.image_size, config.image_size, device=DEVICE).bfloat16()
            return {"pixel_values": images, "labels": torch.randint(2, self.batch[:1], device=DEVICE)}
        tokens = torch.randint(config.vocab_size, self.batch, device=DEVICE)
        return {"input_ids": tokens, "labels": tokens}


_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "use_cache": False}
_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
_SMALL = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 16}
_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4, "vocab_size": 256}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "vocab_size": 32000}
TASKS = {
    "llama": Task("llama", "CausalLM", _LLAMA | _1B, (4, 2048), 1.5),
    "bert": Task("bert", "MaskedLM", {"num_hidden_layers": 12}, (64, 512), 1.4),
    "gpt2": Task("gpt2", "CausalLM", {"num_hidden_layers": 12, "use_cache": False}, (16, 1024), 1.4),
    "vit": Task("vit", "ImageClassification", {"num_hidden_layers": 12}, (128, 197), 1.2),
    "experts": Task("qwen3_moe", "CausalLM", _LLAMA | _SMALL | _EXPERTS, (4, 2048), 1.4),
    "fp8": Task("llama", "CausalLM", _LLAMA | _8B, (4, 2048), 1.2),
    "text": Task("llama", "CausalLM", _LLAMA | _1B | {"num_hidden_layers": 2, "vocab_size": 256}, (16, 512)),
}
SUITES = *TASKS, "compiled"


def swapped(model: Any, fp8: bool = False) -> Any:
    nbkern.torch.swap_layers(model := copy.deepcopy(model), fp8=fp8)
    return model


def with_liger(model: Any) -> Any:
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    before = dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=(model := copy.deepcopy(model)))
    patched = dict(vars(modeling_llama))
    vars(modeling_llama).update(before)

    def call(**inputs: Any) -> Any:
        """Liger patches the family's globals, which the other contenders share."""
        vars(modeling_llama).update(patched)
        result = model(**inputs)
        vars(modeling_llama).update(before)
        return result

    call.zero_grad = model.zero_grad
    return call


def passes(model: Any, inputs: Mapping[str, Any]) -> Steps:
    while True:
        model.zero_grad()
        (loss := model(**inputs).loss).backward()
        yield loss.detach().float()


def learning(model: Any, batch: tuple[int, int]) -> Steps:
    """With float32 weights, under autocast. The rate rises slowly, so that rounding does not part the curves."""
    text = b"".join(path.read_bytes() for path in sorted(MANUAL.glob("*.md")))
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(DEVICE).long().unfold(0, batch[1], 1)
    optimizer, random = (
        torch.optim.AdamW(model.float().parameters(), lr=2e-4, fused=True),
        torch.Generator().manual_seed(0),
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=TEXT_STEPS // 2)
    while True:
        tokens = windows[torch.randint(len(windows), batch[:1], generator=random)]
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.detach()


def gigabytes_of(model: Any, inputs: Mapping[str, Any]) -> float:
    """The most that a step takes beside the weights, with nbkern's scratch, which comes from PyTorch's allocator."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    next(passes(model, inputs))
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def compare_losses(model: Any, batch: tuple[int, int]) -> Figures:
    """Their largest relative difference at any step."""
    models = swapped(model), swapped(model, fp8=True), model
    ours, in_fp8, theirs = (torch.stack([*itertools.islice(learning(it, batch), TEXT_STEPS)]) for it in models)
    apart, fp8_apart = (100 * (it / theirs - 1).abs().max().item() for it in (ours, in_fp8))
    return {
        "losses apart": Figure(apart, "%", 100 * LOSS_TOLERANCE),
        "losses apart in FP8": Figure(fp8_apart, "%", 100 * FP8_TOLERANCE),
        "the loss's fall": Figure((theirs[0] / theirs[-1]).item(), "times"),
    }


def measure(suite: str) -> Figures:
    task = TASKS.get(suite, TASKS["llama"])
    theirs = task.model()
    if suite == "text":
        return compare_losses(theirs, task.batch)
    ours, inputs = swapped(theirs), task.inputs(theirs.config)
    pairs: dict[str, tuple[Any, Any, float | None]] = {"sdpa": (theirs, ours, task.target)}
    if suite == "compiled":
        peer = torch.compile(theirs)
        pairs = {"sdpa, compiled": (peer, ours, None), "both compiled": (peer, torch.compile(ours), None)}
    elif suite == "fp8":
        pairs = {"bfloat16": (ours, swapped(theirs, fp8=True), task.target)}
    elif suite == "llama" and importlib.util.find_spec("liger_kernel"):
        pairs["Liger"] = with_liger(theirs), ours, LIGER_TARGET
    found: Figures = {}
    for name, (peer, own, target) in pairs.items():
        runs = {name: passes(peer, inputs), "nbkern": passes(own, inputs)}
        _, found[name], details = compare(suite, runs, STEPS, target)
        if not details["agrees"]:
            raise RuntimeError(f"WRONG: the losses are {details['apart']:.1%} apart.")
        found[f"memory of {name}"] = Figure(gigabytes_of(peer, inputs), "GB")
    return found | {"memory": Figure(gigabytes_of(own, inputs), "GB")}


def rehearsals(suite: str) -> list[Callable[[], Any]]:
    def rehearse(task: Task, fp8: bool) -> None:
        model = swapped(replace(task, sizes={**task.sizes, "num_hidden_layers": 1}).model(), fp8)
        next(learning(model, task.batch) if suite == "text" else passes(model, task.inputs(model.config)))

    kinds = (False, True) if suite in ("fp8", "text") else (False,)
    return [functools.partial(rehearse, TASKS[suite], it) for it in kinds if suite in TASKS]


def main() -> None:
    parser = harness.argument_parser(__doc__, SUITES)
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        harness.publish(path, facts, measure(name))


if __name__ == "__main__":
    main()
