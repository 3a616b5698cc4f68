"""`nbkern.capture`: the host time of a replay, memory over many captures that are dropped, and a whole model."""

import gc
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import nbkern
from benchmarks import harness, overhead, timing
from benchmarks.figures import Figure, Figures

TARGET = 10.0  # µs
WIDTH, LAYERS, CAPTURES = 256, 32, 10_000
BURST, BURSTS = 10, 200
MINILM, SENTENCES = Path(__file__).parents[1] / "examples" / "minilm.py", (64, 128)
MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


def model(layers: int) -> tuple[Any, list[Any]]:
    """Each layer rolls the columns by one."""
    x = np.random.default_rng(0).standard_normal((8, WIDTH)).astype(np.float16)
    roll = np.roll(np.eye(WIDTH, dtype=np.float16), 1, axis=0)
    return nbkern.to_device(x), [nbkern.to_device(roll) for _ in range(layers)]


def step(x: Any, weights: list[Any]) -> Any:
    for weight in weights:
        x = nbkern.linear(x, weight)
    return x


def check(result: Any, x: Any, weights: list[Any]) -> None:
    np.testing.assert_array_equal(nbkern.to_host(result), np.roll(nbkern.to_host(x), len(weights), axis=1))


def replay() -> Figures:
    operands = model(LAYERS)
    graph = nbkern.capture(step, *operands)
    calls = {f"a replay of {LAYERS} products": graph, "the same, uncaptured": lambda: step(*operands)}
    samples = overhead.host_microseconds(calls, BURST, BURSTS)
    check(graph(), *operands)
    return {
        name: Figure(statistics.median(samples[name]), "µs", TARGET if it is graph else None)
        for name, it in calls.items()
    }


def memory() -> Figures:
    operands, readings = model(2), []
    for _ in range(2):
        for _ in range(CAPTURES // 2):
            result = nbkern.capture(step, *operands)()
        check(result, *operands)
        gc.collect()
        readings.append((overhead.resident_mib(), -torch.cuda.mem_get_info()[0] / 2**20))
    return {
        f"{place} growth over the second half": Figure(after - before, "MiB", overhead.FLAT_MIB)
        for place, before, after in zip(("host", "device"), *readings, strict=True)
    }


def encoders(
    sizes: dict[str, int], batch: tuple[int, int], place: str
) -> tuple[Callable[[], torch.Tensor], nbkern.Graph]:
    """Transformers' BERT with random weights, and the example's, captured."""
    import transformers

    example, config = runpy.run_path(str(MINILM)), transformers.BertConfig(**sizes)
    theirs = transformers.BertModel(config, add_pooling_layer=False).eval()
    ours = example["Bert"](config.to_dict(), {name: it.numpy() for name, it in theirs.state_dict().items()})
    theirs, tokens = theirs.to(place, torch.float16), torch.randint(config.vocab_size, batch, device=place)

    @torch.no_grad()
    def embed() -> torch.Tensor:
        hidden = theirs.encoder(theirs.embeddings(tokens)).last_hidden_state  # with no padding, it needs no mask
        return torch.nn.functional.normalize(hidden.mean(1, dtype=torch.float32))

    return embed, nbkern.capture(ours, *example["pack"](tokens.tolist()))


def minilm() -> Figures:
    (embed, ours), theirs = encoders(MINILM_SIZES, SENTENCES, "cuda"), torch.cuda.CUDAGraph()
    embed()
    with torch.cuda.graph(theirs):
        expected = embed()
    times = timing.take_turns({"PyTorch": theirs, "nbkern": SimpleNamespace(replay=ours)}, BURSTS)
    np.testing.assert_allclose(nbkern.to_host(ours()), expected.cpu().numpy(), atol=2e-3)
    peer, seconds = map(statistics.median, times.values())
    return {
        "64 sentences of 128 tokens": Figure(peer / seconds, target=1.2, peer="PyTorch", microseconds=seconds * 1e6)
    }


SUITES = {"replay": replay, "memory": memory, "minilm": minilm}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [lambda: encoders(MINILM_SIZES, SENTENCES, "cuda") if suite == "minilm" else step(*model(1))]


def main() -> None:
    parser = harness.argument_parser(__doc__, SUITES)
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        harness.publish(path, facts, SUITES[name]())


if __name__ == "__main__":
    main()
