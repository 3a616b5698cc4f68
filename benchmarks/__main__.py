"""Measures every published figure, one benchmark at a time on the GPU, and sums them up.

The exit status is 1 if a benchmark failed or, with --against, a ratio has lost too much or was not measured.
"""

import argparse
import importlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import figures, processes
from benchmarks.processes import Suite

MOST_REASONS = 3  # that are shown for one benchmark's failure
MODELS = "gpt2", "llama", "gemma2"
TRAINED = "llama", "bert", "gpt2", "vit", "experts", "fp8", "text", "compiled"
CHANGING = "linear", "decoding", "prompts", "varlen", "grouped"
TRANSFORMERS = tuple(f"transformers.models.{name}.modeling_{name}" for name in ("deformable_detr", *MODELS))


def suites_of(benchmark: str, *parts: str, **fields: Any) -> list[Suite]:
    return [Suite(f"benchmarks.{benchmark}", part, **fields) for part in parts or (None,)]


# Those that are timed by the host's clock come late, when no process is importing any more.
SUITES = [
    *suites_of("matmul", "large", "models", "float32", "types"),
    *suites_of("tutorial"),
    *suites_of("contractions"),
    *suites_of("lists"),
    *suites_of("scaled", "fp8", "int8", "blocks", "grouped", "moe", "few"),
    *suites_of("quantize"),
    *suites_of("elementwise", "copy", "operators", "reductions", "fused"),
    *suites_of("rows", "copy", "pytorch", "sample"),
    *suites_of("fusion", "speed", "slower", "error"),
    *suites_of("topk", "target", "neighbours", "routers", takes_seed=True),
    *suites_of("linear_backward", takes_seed=True),
    *suites_of("mlp", "narrow", "blocks", takes_seed=True),
    *suites_of("conv", "models", "random", "fused", "weak", "nchw", "float32", takes_seed=True),
    *suites_of("conv", "input-gradient", "weight-gradient", takes_seed=True),
    *suites_of("packed", "int4", "bytes", "experts", "sparse", takes_seed=True),
    *suites_of("resnet", takes_seconds=False),
    *suites_of("accuracy", "fp8", "float32", "attention", takes_seconds=False),
    *suites_of("emulator", takes_seconds=False, uses_gpu=False),
    *suites_of("attention", "small", "grid", "masks", "alibi", "decode", "sm80", "float32", "memory"),
    *suites_of("paged", "decoding", "prompts", "ragged", "fp8", "mla", takes_seed=True),
    *suites_of("experts", "mixtral", "qwen", takes_seed=True),
    *suites_of("expert_training", "grouped", "layers", takes_seed=True),
    *suites_of("fp8_training", "layers", takes_seed=True),
    *suites_of("generation", "1b", "8b", takes_seconds=False),
    *suites_of("attention_backward", "grid", "wide", "float32"),
    *suites_of("attention_training", "dropout", "bias", "alibi"),
    *suites_of("deformable", "forward", "backward", "decoder", "algorithms"),
    *suites_of("sweeps", "products", "linear", "fp8", "blocks", "large-blocks", "softmax", "prologue", takes_seed=True),
    *suites_of("sweeps", "float32", "float64", "complex128", "attention", "backward", "deformable", takes_seed=True),
    *suites_of("models", "detr", *MODELS, takes_seconds=False, is_host_timed=True, slow_imports=TRANSFORMERS),
    *suites_of("training", *TRAINED, takes_seconds=False, is_host_timed=True),
    *suites_of("layer", "host-time", is_host_timed=True),
    *suites_of("layer", "gpu-time"),
    *suites_of("host_arrays", takes_seconds=False, is_host_timed=True),
    *suites_of("dask", takes_seconds=False, is_host_timed=True),
    *suites_of("overhead", "host-time", "first-call", takes_seconds=False, is_host_timed=True),
    *suites_of(
        "calls", "tensors", "arrays", "scalars", "transfers", "autograd", takes_seconds=False, is_host_timed=True
    ),
    *suites_of("graphs", "minilm", takes_seconds=False),
    *suites_of("graphs", "replay", "memory", takes_seconds=False, is_host_timed=True),
    *suites_of("changing", *CHANGING, "memory", takes_seconds=False, is_host_timed=True),
    *suites_of("waiting", "cold", "precompiled", takes_seconds=False, is_host_timed=True),
    *suites_of("counters", takes_seconds=False),  # last, since ncu outlives a process that is stopped
]


def parse(arguments: Sequence[str] | None, suites: Sequence[Suite]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = dict.fromkeys(name for suite in suites for name in (suite.benchmark, suite.name))
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for JSON and logs")
    parser.add_argument("--seconds", type=float, help="of timing for each case, in place of each benchmark's own")
    parser.add_argument("--seed", type=int, help="of the sweeps' shapes, in place of the published one")
    parser.add_argument("--time-limit", type=float, default=600, help="seconds, after which a benchmark is stopped")
    parser.add_argument("--against", type=Path, metavar="FILE", help="earlier figures: benchmarks/published.json")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("--warm-only", action="store_true", help="fill the kernel cache; others may use the GPU")
    steps.add_argument("--no-warm", action="store_true", help="the kernel cache is full already")
    steps.add_argument("--summary-only", action="store_true", help="of what the folder holds; needs no GPU")
    chosen = parser.parse_args(arguments)
    if unknown := [name for name in chosen.names if name not in names]:
        parser.error(f"no benchmark is called {unknown[0]}; there are {', '.join(names)}")
    if not (chosen.time_limit > 0 and (chosen.seconds is None or chosen.seconds > 0)):
        parser.error("--seconds and --time-limit must be positive")
    try:
        chosen.earlier = chosen.against and figures.read(chosen.against)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{chosen.against} is not a file of figures: {error!r}")
    return chosen


def measure(suites: Sequence[Suite], chosen: argparse.Namespace) -> bool:
    """Whether all went well."""
    chosen.out.mkdir(parents=True, exist_ok=True)
    timed = [] if chosen.warm_only else suites
    for suite in timed:
        (chosen.out / f"{suite.name}.json").unlink(missing_ok=True)
    by_module = itertools.groupby(timed, lambda suite: suite.module)
    benchmarks = [processes.Benchmark(list(its), chosen.out, chosen.seconds) for _, its in by_module]
    start, outcomes = time.monotonic(), []

    def note(name: str, went_well: bool, log: Path) -> None:
        outcomes.append(went_well)
        print(f"{time.monotonic() - start:4.0f} s: {name}" + ("" if went_well else f" FAILED; see {log}"), flush=True)
        for reason in processes.reasons_in(log)[:MOST_REASONS]:
            print(f"        {reason}", flush=True)

    if not chosen.no_warm:
        log = chosen.out / "compiling.log"
        note("compiling", processes.warm(suites, log, chosen.time_limit), log)
    running = []
    for benchmark, following in itertools.pairwise([*benchmarks, None]):
        benchmark.start()
        running.append(benchmark)
        if not benchmark.uses_gpu and following and not following.is_host_timed:
            continue  # it takes one core, which a timing on the GPU does not miss
        while running:
            it = running.pop()
            note(it.name, it.finish(chosen.time_limit), it.log)
    return all(outcomes)


def conclude(suites: Sequence[Suite], wanted: Sequence[Suite], chosen: argparse.Namespace) -> bool:
    """The file takes in what earlier runs left in the folder, so that one benchmark can be run again by itself."""
    environment, found = figures.gather(chosen.out, (suite.name for suite in suites))
    names = [suite.name for suite in wanted]
    now = {name: figure for name, figure in found.items() if figures.suite_of(name) in names}
    print(figures.describe(environment), *figures.summary(now), sep="\n")
    if absent := [name for name in names if name not in map(figures.suite_of, now)]:
        print(f"NO FIGURES from {', '.join(absent)}")
    if found:
        figures.write(chosen.out / "figures.json", environment, found)
        print(f"Every figure is in {chosen.out / 'figures.json'}.")
    if not chosen.earlier:
        return not absent
    then, earlier = chosen.earlier
    earlier = {name: figure for name, figure in earlier.items() if not chosen.names or figures.suite_of(name) in names}
    print(f"\nAgainst {chosen.against}, from the card {then.get('card')}:")
    print(*figures.comparison(earlier, now, {suite.name for suite in suites if suite.is_host_timed}), sep="\n")
    return not absent and not figures.losses(earlier, now) and earlier.keys() <= now.keys()


def main(
    arguments: Sequence[str] | None = None, suites: Sequence[Suite] = SUITES, shared: str = "benchmarks.harness"
) -> int:
    """The `shared` module is imported once for all the processes."""
    chosen = parse(arguments, suites)
    wanted = [suite for suite in suites if not chosen.names or {suite.benchmark, suite.name} & {*chosen.names}]
    wanted = [replace(suite, seed=chosen.seed) if suite.takes_seed else suite for suite in wanted]
    went_well = True
    if not chosen.summary_only:
        importlib.import_module(shared)
        went_well = measure(wanted, chosen)
    if not chosen.warm_only:
        went_well &= conclude(suites, wanted, chosen)
    return int(not went_well)


if __name__ == "__main__":
    raise SystemExit(main())
