"""Whole Transformers models with random weights, on nbkern and on what they use otherwise.

Ratios are the peer's time over nbkern's. Steps run eagerly and are timed by the clock, so host time counts.
Every generation meets the same lengths, so what either side plans for a new length falls in the warm-up.
"""

from __future__ import annotations

import copy
import functools
import itertools
import runpy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nbkern
import nbkern.torch
from benchmarks import harness
from benchmarks.deformable import LEVELS
from benchmarks.figures import Figure
from benchmarks.steps import LOSS_TOLERANCE, Comparison, Steps, compare
from nbkern.plan.dtypes import bfloat16

DEVICE = "cuda"
DETR_EXAMPLE = Path(__file__).parents[1] / "examples" / "deformable_detr.py"
DETR_BATCH, DETR_STEPS, DETR_TARGET = 2, 16, 1.5
VOCABULARY, TRAINING_STEPS, NEW_TOKENS, GENERATIONS = 32000, 22, 16, 7


@dataclass(frozen=True)
class LanguageModel:
    family: str
    layers: int
    width: int
    heads: int
    key_heads: int
    dim: int
    batch: int
    length: int
    softcap: float | None = None
    others: Mapping[str, Any] = field(default_factory=dict)  # of its configuration

    def contenders(self) -> dict[str, Any]:
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"hidden_size": self.width, "num_hidden_layers": self.layers, "num_attention_heads": self.heads}
        if self.family != "gpt2":
            sizes |= {"num_key_value_heads": self.key_heads, "head_dim": self.dim}
        tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
        config = AutoConfig.for_model(
            self.family, max_position_embeddings=self.length + NEW_TOKENS, **sizes, **tokens, **self.others
        )
        torch.manual_seed(0)
        with torch.device(DEVICE):
            theirs = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        ours = copy.deepcopy(theirs)
        ours.set_attn_implementation("nbkern")
        assert (theirs.config._attn_implementation, ours.config._attn_implementation) == ("sdpa", "nbkern")
        return {"sdpa": theirs, "nbkern": ours}

    def tokens(self, is_padded: bool) -> torch.Tensor:
        """With padding, the rows' lengths fall evenly from the whole towards a half."""
        tokens = torch.randint(2, VOCABULARY, (self.batch, self.length), generator=torch.Generator().manual_seed(0))
        padding = torch.arange(self.batch)[:, None] * self.length // (2 * self.batch) * is_padded
        return (tokens * (torch.arange(self.length) >= padding)).to(DEVICE)


NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
MODELS = {
    "gpt2": LanguageModel("gpt2", 12, 768, 12, 12, 64, 8, 1024, others=NO_DROPOUT),
    "llama": LanguageModel("llama", 2, 4096, 32, 8, 128, 4, 2048, others={"intermediate_size": 14336}),
    # Transformers' sdpa leaves out the soft cap, which nbkern applies.
    "gemma2": LanguageModel("gemma2", 2, 2304, 8, 4, 256, 4, 2048, 50.0, {"sliding_window": 1024}),
}


def training(model: Any, tokens: torch.Tensor) -> Steps:
    is_real = tokens != 0
    labels = torch.where(is_real & is_real.roll(1, 1), tokens, -100)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    while True:
        loss = model(tokens, attention_mask=is_real, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def generation(model: Any, tokens: torch.Tensor) -> Steps:
    model.eval()
    while True:
        model.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=NEW_TOKENS, do_sample=False)
        yield None


@functools.cache
def detr_example() -> dict[str, Any]:
    return runpy.run_path(str(DETR_EXAMPLE))


def compare_detr(untrained: Mapping[str, Any]) -> Iterator[Comparison]:
    for precision, autocast in (("float32", False), ("bf16 autocast", True)):
        encoders = copy.deepcopy(untrained)
        runs = {name: detr_example()["train"](it, list(LEVELS), DETR_BATCH, autocast) for name, it in encoders.items()}
        yield compare(f"DETR encoder step, {precision}", runs, DETR_STEPS, DETR_TARGET)


def compare_language_model(model: LanguageModel, contenders: Mapping[str, Any]) -> Iterator[Comparison]:
    for title, task, is_padded, steps in (
        ("step, left-padded", training, True, TRAINING_STEPS),
        ("step, no padding", training, False, TRAINING_STEPS),
        (f"prompt and {NEW_TOKENS} tokens", generation, True, GENERATIONS),
    ):
        runs = {name: task(it, model.tokens(is_padded)) for name, it in contenders.items()}
        yield compare(f"{model.family} {title}", runs, steps)


def build(suite: str) -> dict[str, Any]:
    return detr_example()["make_encoders"](DEVICE) if suite == "detr" else MODELS[suite].contenders()


def explain_detr(dtype: Any, backward: bool) -> None:
    rows = (DETR_BATCH, sum(height * width for height, width in LEVELS))
    points = (np.empty((*rows, 8, 4, 4, *last), np.float32) for last in ((2,), ()))
    operands = (np.empty((*rows, 8, 32), dtype), LEVELS, *points)
    if backward:
        nbkern.explain(nbkern.deformable_attention_backward, np.empty((*rows, 256), dtype), *operands)
    else:
        nbkern.explain(nbkern.deformable_attention, *operands)


def explain_attention(model: LanguageModel, queries: int, keys: int, is_masked: bool, backward: bool) -> None:
    q = np.empty((model.batch, queries, model.heads, model.dim), bfloat16.numpy)
    k = np.empty((model.batch, keys, model.key_heads, model.dim), bfloat16.numpy)
    mask = np.empty((model.batch, 1, 1, keys), bool) if is_masked else None
    keywords = {"is_causal": True, "causal_align": "bottom_right", "softcap": model.softcap, "layout": "bshd"}
    if backward:
        lse = np.empty((model.batch, model.heads, queries), np.float32)
        nbkern.explain(nbkern.attention_backward, q, q, k, k, q, lse, mask, **keywords)
    else:
        nbkern.explain(nbkern.attention, q, k, k, mask, return_lse=True, **keywords)


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    """Without Transformers, which takes long to import."""
    if suite == "detr":
        kinds = itertools.product((np.float32, bfloat16.numpy), (True, False))
        return [functools.partial(explain_detr, *kind) for kind in kinds]
    model = MODELS[suite]
    kinds = [(model.length, model.length, *flags) for flags in itertools.product((True, False), repeat=2)]
    windows = [model.others["sliding_window"]] if "sliding_window" in model.others else []
    kinds += [(1, keys, True, False) for keys in (model.length + 1, model.length + 2, *windows)]
    return [functools.partial(explain_attention, model, *kind) for kind in kinds]


def main() -> int:
    parser = harness.argument_parser(__doc__, ["detr", *MODELS])
    chosen = parser.parse_args()
    facts, all_agree = harness.environment(), True
    nbkern.torch.register_transformers()
    for name, path in harness.each_suite(chosen):
        pair, found, cases = build(name), {}, {}
        print(f"{'case':<36}{'peer':<14}{'peer, ms':>9}{'nbkern, ms':>11}{'ratio':>7}")
        comparisons = compare_detr(pair) if name == "detr" else compare_language_model(MODELS[name], pair)
        for title, figure, details in comparisons:
            cases[title] = details
            if details["agrees"]:
                found[title] = figure
            harness.write_json(path, facts, found, cases=cases)
        apart = max(details["apart"] for details in cases.values())
        found["losses apart"] = Figure(100 * apart, "%", 100 * LOSS_TOLERANCE)
        harness.write_json(path, facts, found, cases=cases)
        all_agree &= all(details["agrees"] for details in cases.values())
    return int(not all_agree)


if __name__ == "__main__":
    raise SystemExit(main())
