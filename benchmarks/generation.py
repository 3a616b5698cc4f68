"""A captured step of examples/llama.py, with random weights of real sizes and 512 tokens of context.

Its bandwidth is the bytes of weights and cache that a step must read, over its time, as a share of a plain read's.
"""

import functools
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import nbkern
from benchmarks import harness, reading, timing
from benchmarks.figures import Figure, Figures

CONTEXT, STEPS, READ_BYTES, TOLERANCE = 512, 24, 2**32, 0.1
_SHARED = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SIZES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
BANDWIDTH_TARGETS, INT4_TARGET, BATCH, BATCH_TARGET = {"1b": 0.80, "8b": 0.88}, 2.3, 32, 1.15


@functools.cache
def example() -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "llama.py"))


def random_model(sizes: dict[str, Any], place: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config, and its weights by Transformers' names."""
    config = {"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5, **_SHARED, **sizes}
    width, inner, words = (config[it] for it in ("hidden_size", "intermediate_size", "vocab_size"))
    of_keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"self_attn.{it}_proj": (of_keys if it in "kv" else width, width) for it in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {
        f"model.layers.{at}.{name}": it for at in range(config["num_hidden_layers"]) for name, it in layer.items()
    }
    shapes |= {"model.embed_tokens": (words, width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = words, width

    def weight(shape: tuple[int, ...]) -> Tensor:
        made = torch.empty(shape, dtype=torch.bfloat16, device=place)
        return made.normal_(std=shape[1] ** -0.5) if shape[1:] else made.uniform_(0.8, 1.2)

    return config, {f"{name}.weight": weight(shape) for name, shape in shapes.items()}


def started(model: Any, count: int) -> Any:
    """With room for the steps that are timed."""
    prompts = torch.randint(model.config["vocab_size"], (count, CONTEXT)).tolist()
    return example()["Batch"](model, prompts, 2 * STEPS)


def in_pytorch(batch: Any, view: Callable[[Any], Tensor] = torch.from_dlpack) -> Callable[[], Tensor]:
    """The next step, on the same merged weights and a dense copy of the cache. It always has the same length."""
    model, length, tokens = batch.model, int(nbkern.to_host(batch.lengths)[0]), view(batch.tokens).clone()
    layers = [{name: view(it) for name, it in layer.items()} for layer in model.layers]
    words, head, last_gain, cos, sin = map(view, (model.words, model.head, model.last_gain, *batch.rotary))
    cos, sin = torch.cat([cos[length]] * 2).bfloat16(), torch.cat([-sin[length], sin[length]]).bfloat16()
    caches = [
        view(it)[:, view(batch.table)].flatten(2, 3)[:, :, : length + 1].transpose(2, 3).contiguous()
        for it in batch.caches
    ]

    def normalized(x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, gain.shape, gain, model.config["rms_norm_eps"])

    def step() -> Tensor:
        x = words[tokens]
        for layer, (keys, values) in zip(layers, caches, strict=True):
            qkv = functional.linear(normalized(x, layer["input"]), layer["qkv"]).view(len(x), -1, model.dim)
            qk, values[:, :, length] = qkv[:, : -model.key_heads], qkv[:, -model.key_heads :]
            qk = torch.addcmul(qk * cos, qk.roll(model.dim // 2, -1), sin)
            q, keys[:, :, length] = qk[:, : model.heads, None], qk[:, model.heads :]
            mixed = functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
            x = x.addmm_(mixed.reshape(len(x), -1), layer["o"].T)
            inner = normalized(x, layer["post_attention"])
            hidden = functional.silu(functional.linear(inner, layer["gate"])) * functional.linear(inner, layer["up"])
            x = x.addmm_(hidden, layer["down"].T)
        logits = functional.linear(normalized(x, last_gain), head)
        logits.argmax(-1)
        return logits

    return step


def captured(call: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    graph.replay()
    return graph, result


def checked_peer(batch: Any) -> SimpleNamespace:
    """PyTorch's step, once ours has given its logits."""
    graph, expected = captured(step := in_pytorch(batch))
    error = ((torch.from_dlpack(batch.step()) - expected).norm() / expected.float().norm()).item()
    if not error < TOLERANCE:
        raise RuntimeError(f"WRONG: the logits differ from PyTorch's by {error:.2e} of their size.")
    return SimpleNamespace(replay=graph.replay, keeps_its_tensors=step)


def seconds_of(graphs: dict[str, Any]) -> dict[str, float]:
    turns = {name: it if hasattr(it, "replay") else SimpleNamespace(replay=it.step) for name, it in graphs.items()}
    return {name: statistics.median(times) for name, times in timing.take_turns(turns, STEPS).items()}


def bytes_to_read(model: Any, count: int) -> int:
    weights = sum(it.nbytes for it in (model.head, *(it for layer in model.layers for it in layer.values())))
    return weights + count * len(model.layers) * CONTEXT * 4 * model.key_heads * model.dim


def measure(name: str) -> Figures:
    config, weights = random_model(SIZES[name], "cuda")
    model, data = example()["Llama"](config, weights), torch.randn(READ_BYTES // 2, dtype=torch.bfloat16, device="cuda")
    batch, read = started(model, 1), reading.plain_read(data)
    graphs = {"PyTorch": checked_peer(batch), "nbkern": batch, "read": captured(lambda: read(data))[0]}
    if name == "8b":
        many = started(model, BATCH)
        graphs |= {"int4": started(example()["Llama"](config, weights, int4=True), 1)}
        graphs |= {"many": many, "many in PyTorch": checked_peer(many)}
    times = seconds_of(graphs)
    times["its bytes"] = times["read"] * bytes_to_read(model, 1) / READ_BYTES

    def figure(ours: str, theirs: str, peer: str, target: float | None = None) -> Figure:
        return Figure(times[theirs] / times[ours], target=target, peer=peer, microseconds=times[ours] * 1e6)

    found = {
        "bandwidth": figure("nbkern", "its bytes", "a plain read", BANDWIDTH_TARGETS[name]),
        "batch 1": figure("nbkern", "PyTorch", "PyTorch in a graph"),
        "a plain read": Figure(READ_BYTES / times["read"] / 1e12, "TB/s"),
    }
    if name == "8b":
        found["int4"] = figure("int4", "nbkern", "bfloat16", INT4_TARGET)
        found[f"batch {BATCH}"] = figure("many", "many in PyTorch", "PyTorch in a graph", BATCH_TARGET)
    return found


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    def rehearse(count: int, int4: bool) -> None:
        config, weights = random_model(SIZES[suite] | {"num_hidden_layers": 1}, "cuda")
        started(example()["Llama"](config, weights, int4), count)

    return [
        functools.partial(rehearse, *it) for it in ((1, False), (1, True), (BATCH, False))[: 3 if suite == "8b" else 1]
    ]


def main() -> None:
    parser = harness.argument_parser(__doc__, SIZES)
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        harness.publish(path, facts, measure(name))


if __name__ == "__main__":
    main()
