"""Checks contenders against float64, then times them under the same conditions.

Each is captured in a CUDA graph that walks through more data than L2 holds. The graphs are replayed in short, shuffled
turns with no pause between them, so a card that throttles under load slows all of them alike.

    case = Case("4096", make_inputs, make_output, torch.mm, {"cuBLAS": theirs, "wide": one, "tall": another})
    run([case], seconds=2.0)
"""

from __future__ import annotations

import argparse
import json
import math
import platform
import statistics
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

import nbkern
from benchmarks import figures, timing
from benchmarks.figures import Figure, Figures, verdict
from benchmarks.timing import Contender, Operands, Result
from nbkern import toolchain

WANTED_ROUNDS = 20
MIN_ROUNDS = 9
WARM_UP_SHARE = 0.25  # of the rounds, added before them and not counted
L2_MULTIPLE = 3  # the data walked through, in L2 sizes
SAVING_SECONDS = 2.0  # between writes of the figures so far
NAME_WIDTH = 42
ERROR_TARGET = 2.0  # the most that an error may be, over the peer's

Rehearsal = Callable[[], Any]  # needs the same kernels as a measurement does


@dataclass(frozen=True)
class Case:
    name: str
    make_inputs: Callable[[], Sequence[torch.Tensor]]  # fresh random ones each time
    make_output: Callable[[], torch.Tensor]
    reference: Callable[..., Result]  # given the inputs in float64
    contenders: Mapping[str, Contender]  # the first is the peer, with which the others are compared
    flops: float = 0.0
    target: float | None = None  # the least acceptable ratio
    tolerance: float | None = None  # on the largest error over the largest result; by default two roundings
    sample: Callable[[torch.Tensor], torch.Tensor] = lambda result: result  # the part that `reference` gives
    in_l2: bool = False  # one set of operands is used again and again
    least_share: float = 1.0  # of the operands' bytes that a contender reads, which must also overflow L2
    other_peers: Mapping[str, float] = field(default_factory=dict)  # contenders with no target, and their tolerances
    own_references: Mapping[str, Callable[..., Result]] = field(default_factory=dict)  # of those that do another job


@dataclass
class Score:
    failure: str = ""  # why it was not timed
    error: float | None = None  # root mean square, relative to the result's
    largest_error: float | None = None  # absolute
    error_ratio: float | None = None  # over the peer's
    seconds: list[float] = field(default_factory=list)  # per call, for each turn
    ratio: float | None = None  # the peer's median time over this one's

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range, relative to the median."""
        low, _, high = statistics.quantiles(self.seconds, n=4)
        return (high - low) / self.median


Scores = Mapping[str, Mapping[str, Score]]  # by case and contender


def argument_parser(description: str | None, suites: Collection[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    if suites:
        parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    return parser


def seeded_parser(description: str | None, suites: Collection[str]) -> argparse.ArgumentParser:
    """For suites whose cases are drawn from a seed."""
    parser = argument_parser(description, suites)
    parser.add_argument("--seed", type=int, default=0, help="of the drawn cases; tune on others than the default")
    parser.add_argument("--seconds", type=float, default=0.2, help="of timing for each case")
    return parser


def environment() -> dict[str, str]:
    """Prints the card and the versions, and returns them."""
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a GPU and a CUDA build of PyTorch.")
    facts = {
        "card": torch.cuda.get_device_name(),
        "nbkern": nbkern.__version__,
        "PyTorch": f"{torch.__version__} (CUDA {torch.version.cuda})",
        "Python": platform.python_version(),
        **dict(toolchain.identity()),
    }
    print(figures.describe(facts), flush=True)
    return facts


def each_suite(chosen: argparse.Namespace) -> Iterator[tuple[str, Path | None]]:
    """Prints and gives the name of each of --suites, with its own file for --json."""
    for name in chosen.suites:
        print(f"\n{name}")
        yield name, chosen.json and chosen.json.with_stem(f"{chosen.json.stem}-{name}")


def rehearsal(
    make_inputs: Callable[[], Sequence[torch.Tensor]], make_output: Callable[[], torch.Tensor], *contenders: Contender
) -> Rehearsal:
    """One call of each. Leave out a peer that tunes itself, as other processes are using the GPU."""

    def rehearse() -> None:
        for contender in contenders:
            contender(*make_inputs(), out=make_output())
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    return rehearse


def rehearsals_of(cases: Iterable[Case]) -> list[Rehearsal]:
    return [rehearsal(case.make_inputs, case.make_output, *case.contenders.values()) for case in cases]


def exact_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A reference for float64 and complex128. The product of the leading 16 bits is exact, and the rest is small."""

    def leading(x: torch.Tensor) -> torch.Tensor:
        shift = math.ldexp(1.5, math.frexp(x.abs().max().item())[1] + 52 - 16) * (1 + 1j if x.is_complex() else 1)
        return x + shift - shift

    high_a, high_b = leading(a), leading(b)
    return (high_a @ (b - high_b)).add_((a - high_a) @ b).add_(high_a @ high_b)


def parts(result: Result) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def write_json(path: Path | None, facts: Mapping[str, str], found: Figures, **details: Any) -> None:
    if path is not None:
        path.write_text(json.dumps({"environment": facts, "figures": figures.as_json(found), **details}, indent=1))


def publish(path: Path | None, facts: Mapping[str, str], found: Figures, **details: Any) -> None:
    figures.show(found)
    write_json(path, facts, found, **details)


def run(
    cases: Iterable[Case],
    *,
    seconds: float = 0.8,
    mean_target: float | None = None,
    least_target: float | None = None,
    error_target: float | None = None,
    json_path: Path | None = None,
    conclude: Callable[[Scores], Figures] | None = None,
    notes: Mapping[str, str] | None = None,
) -> int:
    """Measures and prints each case, then a summary. Returns an exit status: 1 if a contender failed or was wrong.

    If none did, `conclude` makes further figures of the scores. The `notes` are kept beside the card and the versions.
    """
    facts = environment() | dict(notes or {})
    columns = f"{'contender':<26}{'µs':>9}{'spread':>8}{'TFLOP/s':>9}{'error':>10}{'/peer':>7}{'ratio':>7}"
    print(f"{'case':<{NAME_WIDTH}}{columns}")
    results: dict[str, dict[str, Score]] = {}
    found: Figures = {}
    ours: list[Score] = []  # of each case that compares one contender with its peers

    def save() -> None:
        details = {title: {name: asdict(it) for name, it in scores.items()} for title, scores in results.items()}
        write_json(json_path, facts, found, cases=details)

    saved, targets = -math.inf, (mean_target, least_target, error_target)
    for case in cases:
        scores = results[case.name] = measure_or_fail(case, seconds)
        for name, score in scores.items():
            print(f"{case.name:<{NAME_WIDTH}}{name:<26}{_describe(case, name, score)}", flush=True)
        peer, *others = scores
        compared = [name for name in others if name not in case.other_peers]
        for name in compared:
            if not scores[name].failure:
                title = case.name if len(compared) == 1 else f"{case.name}, {name}"
                found[title] = _figure(case, peer, scores[name], case.target if name == compared[0] else None)
        ours += [scores[name] for name in compared if len(compared) == 1]
        if time.monotonic() > saved + SAVING_SECONDS:  # in case the run is cut short
            save()
            saved = time.monotonic()
    save()
    for name in dict.fromkeys(name for scores in results.values() for name in list(scores)[1:]):
        its = [scores[name] for scores in results.values() if name in list(scores)[1:]]  # not where it is the peer
        print(f"{name}: {_summary(its, *targets)}")
    if len(ours) > figures.LONG_SUITE:
        figures.show({f"  {name}": figure for name, figure in figures.worst(found).items()})
    if any(score.failure for scores in results.values() for score in scores.values()):
        return 1
    if len(ours) > 1:
        found |= _over_all(ours, *targets)
        save()
    if conclude:
        found |= figures.show(conclude(results))
        save()
    return 0


def measure_or_fail(case: Case, seconds: float) -> dict[str, Score]:
    """A peer that fails on one shape costs no other case."""
    try:
        return measure(case, seconds)
    except RuntimeError as error:
        traceback.print_exc()
        return {name: Score(f"NOT MEASURED: {error}".partition("\n")[0]) for name in case.contenders}


def measure(case: Case, seconds: float) -> dict[str, Score]:
    timing.limit_cache()
    torch.manual_seed(0)
    scores = {name: Score() for name in case.contenders}
    peer = next(iter(scores))
    with torch.cuda.stream(timing.stream()):
        operands = _operand_sets(case)
        inputs, _ = operands[-1]
        wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
        usual = case.reference(*wide)
        passes = timing.passes_per_turn(case.contenders[peer], operands, seconds / WANTED_ROUNDS / len(scores))
        graphs = {}
        for name, contender in case.contenders.items():
            try:
                graph, output = timing.capture(contender, operands, passes)
            except (ValueError, nbkern.Error) as error:  # in a sweep, the other configurations still count
                scores[name].failure = f"{type(error).__name__}: {error}"
                continue
            for part in parts(output):
                part.fill_(math.nan if part.is_floating_point() or part.is_complex() else -1)
            graph.replay()  # what is checked is the very graph that is timed
            tolerance = case.other_peers.get(name, case.tolerance)
            expected = case.own_references[name](*wide) if name in case.own_references else usual
            pairs = zip(parts(output), parts(expected), strict=True)
            checks = (_check(case.sample(part), right, tolerance) for part, right in pairs)
            scores[name] = max(checks, key=lambda score: math.inf if score.failure else score.error)
            if not scores[name].failure:
                graphs[name] = graph
        if scores[peer].failure:
            raise RuntimeError(f"{case.name}: the peer, {peer}, failed: {scores[peer].failure}")
        round_seconds = sum(times[0] for times in timing.take_turns(graphs, 1).values())
        rounds = max(MIN_ROUNDS, round(seconds / (1 + WARM_UP_SHARE) / round_seconds))
        warm_up = math.ceil(WARM_UP_SHARE * rounds)
        for name, times in timing.take_turns(graphs, warm_up + rounds).items():
            scores[name].seconds = [it / (passes * len(operands)) for it in times[warm_up:]]
    for name in list(graphs)[1:]:
        score, theirs = scores[name], scores[peer]
        score.ratio = theirs.median / score.median
        score.error_ratio = score.error / theirs.error if theirs.error else (math.inf if score.error else 1.0)
    return scores


def _operand_sets(case: Case) -> list[Operands]:
    inputs, output = case.make_inputs(), case.make_output()
    if case.in_l2:
        return [(inputs, output)]
    size = case.least_share * sum(x.nbytes for x in (*inputs, output))
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = min(max(2, math.ceil(L2_MULTIPLE * l2_bytes / size)), timing.MAX_CALLS_PER_TURN)
    if count * size < L2_MULTIPLE * l2_bytes:
        print(f"{case.name}: all operands come to {count * size / 2**20:.0f} MiB, so some may stay in L2")
    return [(inputs, output)] + [(case.make_inputs(), case.make_output()) for _ in range(count - 1)]


def _check(output: torch.Tensor, expected: torch.Tensor, tolerance: float | None) -> Score:
    if tolerance is None:
        tolerance = max(2 * torch.finfo(output.dtype).eps, 1e-4)  # a float32 sum's own error is above its rounding
    difference = output.to(torch.complex128 if output.is_complex() else torch.float64) - expected
    largest = difference.abs().max()
    worst = (largest / expected.abs().max()).item()
    if not worst <= tolerance:  # NaN too
        return Score(failure=f"WRONG: the largest error is {worst:.2e} of the largest result, over {tolerance:.2e}")
    return Score(error=(difference.norm() / expected.norm()).item(), largest_error=largest.item())


def _describe(case: Case, name: str, score: Score) -> str:
    if score.failure:
        return score.failure
    rate = f"{case.flops / score.median / 1e12:.0f}" if case.flops else ""
    text = f"{score.median * 1e6:>9.1f}{score.spread:>8.1%}{rate:>9}{score.error:>10.2e}"
    if score.ratio is not None:
        text += f"{score.error_ratio:>7.2f}{score.ratio:>7.3f}"
        if case.target is not None and name not in case.other_peers:
            text += f"  target {case.target:.2f} {verdict(score.ratio >= case.target)}"
    return text


def _figure(case: Case, peer: str, score: Score, target: float | None) -> Figure:
    tflops = case.flops / score.median / 1e12 or None
    return Figure(score.ratio, target=target, peer=peer, microseconds=score.median * 1e6, tflops=tflops)


def _over_all(
    scores: list[Score], mean_target: float | None, least_target: float | None, error_target: float | None
) -> Figures:
    ratios, error = [score.ratio for score in scores], max(score.error_ratio for score in scores)
    found = {figures.MEAN: Figure(statistics.geometric_mean(ratios), target=mean_target)}
    if len(ratios) >= 10:
        found[figures.TENTH] = Figure(statistics.quantiles(ratios, n=10, method="inclusive")[0])
    found[figures.LEAST] = Figure(min(ratios), target=least_target)
    if error_target is not None or math.isfinite(error):  # a peer may be exact
        found[figures.ERROR] = Figure(error, "times", error_target)
    return found


def _summary(scores: list[Score], *targets: float | None) -> str:
    timed = [score for score in scores if not score.failure]
    title = f"{len(scores)} cases"
    if len(timed) < len(scores):
        title = f"FAILED in {len(scores) - len(timed)} of {title}"
    over_all = _over_all(timed, *targets) if timed else {}
    return "; ".join((title, *(f"{name} {figure}" for name, figure in over_all.items())))
