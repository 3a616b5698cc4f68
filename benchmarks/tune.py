"""Fits the rates of matmul's cost model: `measure FILE` on each Hopper GPU, then `fit FILE ...` anywhere, with SciPy.

A file has a line of JSON for the card, and then one for each shape, so a run that is cut short leaves a usable one.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import nbkern
from benchmarks import draws, shapes
from benchmarks.shapes import Shape
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.choice import candidates
from nbkern.ops.gemm.double_cost import DOUBLE_RATES
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands.complex_numbers import ComplexOperand, side_by_side
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.ranking import Candidate, model_for
from nbkern.ops.gemm.rates import RATES
from nbkern.ops.gemm.variants import Variant
from nbkern.ops.layers import functions
from nbkern.plan.card import Card
from nbkern.plan.dtypes import bfloat16, complex128, float64
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.view import View
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options

if TYPE_CHECKING:
    from benchmarks.harness import Case

CYCLES_PER_SECOND = 1.75e9
LINEAR = "linear"  # in the place of a layout: a@b.T with a bias and GELU
CHECKED_ROWS = 256  # or up to twice as many
NUDGE = 1e-4  # of a rate's logarithm, to find a slope
DTYPES = {"bf16": bfloat16, "fp64": float64, "complex128": complex128}


def type_and_layout(shape: Shape) -> list[str]:
    """A layout may start with a type, as in "fp64 a@b"."""
    return ["bf16", *shape[4].split()][-2:]


def problem_of(shape: Shape) -> Problem:
    (count, m, n, k, _), (name, layout) = shape, type_and_layout(shape)

    def view(rows: int, columns: int, form: str = "") -> View:
        if form.endswith(".T"):
            return view(columns, rows).mT
        return View(Pointer(0), Layout.contiguous((count, rows, columns), DTYPES[name]))

    a_form, b_form = ("a@b.T" if layout == LINEAR else layout).split("@")
    a, b, c = view(m, k, a_form), view(k, n, b_form), view(m, n)
    if c.dtype == complex128:
        return Problem(ComplexOperand.of(a, "a"), ComplexOperand.of(b, "b"), side_by_side(c))
    problem = Problem.dense(a, b, c)
    if layout != LINEAR:
        return problem
    gelu = version_of(functions.linear("gelu_tanh"))
    return dataclasses.replace(problem, epilogue=Fused(gelu, (view(1, n).broadcast_to(c.shape), None), (c,)))


def ranked(shape: Shape, card: Card, config: nbkern.GemmConfig, margin: float = 1.0) -> list[Candidate]:
    problem = problem_of(shape)
    found = candidates(problem, problem.a.dtype, "sm90", card, config, margin)
    by_config = {choice.config: choice for choice in found if choice.cycles <= margin * found[0].cycles}
    return list(by_config.values())


def case_of(shape: Shape, choices: Sequence[Candidate]) -> "Case":
    """A product is checked on some rows, up to the last. An odd step meets every place in a tile."""
    from benchmarks import fusion, matmul  # they need PyTorch

    if shape[4] == LINEAR:
        calls = {repr(it.config): fusion.Linear(*shape[1:4], config=it.config).ours for it in choices}
        case = fusion.Linear(*shape[1:4]).case(calls)
        return dataclasses.replace(case, contenders={"cuBLASLt": case.contenders["cuBLASLt"], **calls})
    step = shape[1] // CHECKED_ROWS | 1
    rows = np.s_[..., (shape[1] - 1) % step :: step, :]
    contenders = {repr(it.config): functools.partial(nbkern.matmul, config=it.config) for it in choices}
    name, layout = type_and_layout(shape)
    checks = {"reference": lambda a, b: a[rows] @ b, "sample": lambda c: c[rows]}
    return matmul.case((*shape[:4], layout), name, contenders, **checks)


def compile_all(offered: dict[Shape, list[Candidate]]) -> None:
    """Planning thousands of calls would take longer than compiling, so one stands for all that need its kernels."""
    calls = {}
    for shape, choices in offered.items():
        for it in choices:
            calls.setdefault((it.kernel.compiled, it.fit, bool(it.division.shared_patches)), (shape, it))

    def call(shape: Shape, choice: Candidate) -> None:
        case = case_of(shape, [choice])
        case.contenders[repr(choice.config)](*case.make_inputs(), out=case.make_output())

    nbkern.precompile(call, calls.values())


def half_shapes(count: int, seed: int) -> list[Shape]:
    every = [*itertools.chain(*shapes.MODELS.values()), *draws.PRODUCTS.drawn(count, seed)]
    return every + [(*shape[:4], LINEAR) for shape in draws.LINEARS.drawn(count // 4, seed)]


def double_shapes(count: int, seed: int) -> list[Shape]:
    pairs = zip(draws.FLOAT64.drawn(count // 2, seed), draws.COMPLEX128.drawn(count // 2, seed), strict=True)
    return [
        (*it[:4], f"{name} {it[4]}") for pair in pairs for name, it in zip(("fp64", "complex128"), pair, strict=True)
    ]


def measure(chosen: argparse.Namespace) -> int:
    from benchmarks import harness  # it needs PyTorch

    start, facts, card = time.monotonic(), harness.environment(), choose_device(current_options(), {})[0].card
    if card.highest_path("auto") != "sm90":
        raise SystemExit(f"The rates are those of Hopper's kernels, which the {card.name} cannot run.")
    every = (double_shapes if chosen.doubles else half_shapes)(chosen.drawn, chosen.seed)
    offered = {shape: ranked(shape, card, nbkern.GemmConfig(), chosen.margin)[: chosen.most] for shape in every}
    compile_all(offered)
    print(f"{time.monotonic() - start:.0f} s: compiled for {sum(map(len, offered.values())):,} candidates", flush=True)
    status = 0
    with chosen.file.open("w", buffering=1, encoding="utf-8") as file:
        counts = [(*key, card.resident_clusters(*key)) for key in itertools.product((4, 8), (1, 2))]
        print(json.dumps({"environment": facts, "card": vars(card) | {"clusters": counts}}), file=file)
        for done, (shape, choices) in enumerate(offered.items(), 1):
            scores = harness.measure_or_fail(case_of(shape, choices), chosen.seconds)
            for name in (name for name, score in scores.items() if score.failure):
                print(f"{shape}, {name}: {scores[name].failure}", flush=True)
                status = 1
            timed = [(it.config, scores[repr(it.config)]) for it in choices]
            if timed := [(vars(config), score.median) for config, score in timed if not score.failure]:
                print(
                    json.dumps({"shape": shape, "peer": next(iter(scores.values())).median, "timed": timed}), file=file
                )
            if done % 50 == 0 or done == len(offered):
                print(f"{time.monotonic() - start:.0f} s: {done} of {len(offered)} shapes", flush=True)
    return status


class Measured(NamedTuple):
    """One shape on one card."""

    card: Card
    peer: float  # seconds, as are the times
    choices: list[tuple[Candidate, Variant]]
    times: np.ndarray

    def predicted(self, rates: Any) -> np.ndarray:
        models = {it.swap: it for it, _ in self.choices}
        models = {
            swap: model_for(it.fit, "sm90")(it.extent, it.fit, "sm90", self.card, rates) for swap, it in models.items()
        }
        cycles = [models[it.swap].cycles(variant, it.division) for it, variant in self.choices]
        return np.array(cycles) / CYCLES_PER_SECOND


@dataclasses.dataclass(frozen=True)
class Counted:
    """What the driver said of clusters: their blocks, the blocks on an SM, and how many then fit."""

    counts: tuple[tuple[int, ...], ...]

    def count(self, blocks: int, per_sm: int) -> int:
        return next(count for *key, count in self.counts if key == [blocks, per_sm])


def read(path: Path) -> list[Measured]:
    header, *records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    fields, found = header["card"], []
    clusters = fields["clusters"] and Counted(tuple(map(tuple, fields["clusters"])))
    card = Card(**fields | {"capability": tuple(fields["capability"]), "clusters": clusters})
    for record in records:
        configs, times = zip(*record["timed"], strict=True)
        choices = [ranked(record["shape"], card, nbkern.GemmConfig(**config))[0] for config in configs]
        variants = [Variant(it.kernel, it.kernel.block.resident_on(card)) for it in choices]
        found.append(Measured(card, record["peer"], list(zip(choices, variants, strict=True)), np.array(times)))
    return found


def fit(chosen: argparse.Namespace) -> int:
    from scipy.optimize import least_squares

    measured = [it for path in chosen.files for it in read(path)]
    cards = list(dict.fromkeys(it.card.name for it in measured))
    present = DOUBLE_RATES if measured[0].choices[0][0].kernel.dtype == float64 else RATES
    if unknown := set(chosen.each) - set(vars(present)):
        raise SystemExit(f"--each names {', '.join(sorted(unknown))}; the rates are {', '.join(vars(present))}.")
    unknowns = [(name, card) for name in vars(present) for card in (cards if name in chosen.each else [None])]
    start = np.log([getattr(present, name) for name, _ in unknowns])

    def predict(logarithms: np.ndarray) -> list[np.ndarray]:
        """The model takes arrays for rates, so a further axis of them costs little."""
        values = list(zip(unknowns, np.exp(logarithms), strict=True))
        rates = {card: type(present)(**{name: it for (name, of), it in values if of in (None, card)}) for card in cards}
        return [it.predicted(rates[it.card.name]) for it in measured]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        """For each column. Errors in a shape's ranking count most, and most among its fast candidates."""
        parts = [0.1 * (logarithms - start[:, None])]  # the rates are held loosely
        for predicted, it in zip(predict(logarithms), measured, strict=True):
            errors, weights = np.log(predicted / it.times[:, None]), (it.times.min() / it.times) ** 6
            common = np.average(errors, axis=0, weights=weights)
            parts += [np.sqrt(weights)[:, None] * (errors - common), [0.7 * common]]
        return np.concatenate(parts)

    def slopes(logarithms: np.ndarray) -> np.ndarray:
        found = residuals(logarithms[:, None] + NUDGE * np.eye(len(start), len(start) + 1))
        return (found[:, :-1] - found[:, -1:]) / NUDGE

    settings = {"loss": "cauchy", "f_scale": 0.05, "max_nfev": chosen.steps}
    fitted = least_squares(lambda it: residuals(it[:, None])[:, 0], start, slopes, **settings).x
    for (name, card), value in zip(unknowns, np.exp(fitted), strict=True):
        print(f"{name} = {value:.3g}" + f"  # {card}" * bool(card))
    pickers = {"now": predict(start), "fitted": predict(fitted), "best measured": [it.times for it in measured]}
    for card, (title, picks) in itertools.product(cards, pickers.items()):
        pairs = zip(measured, picks, strict=True)
        ratios = [it.peer / it.times[pick.argmin()] for it, pick in pairs if it.card.name == card]
        print(
            f"{card}, {len(ratios)} shapes, {title}: geometric mean {statistics.geometric_mean(ratios):.3f} of cuBLAS, "
            f"tenth percentile {np.quantile(ratios, 0.1):.3f}, least {min(ratios):.3f}"
        )
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)
    step = steps.add_parser("measure", help="time each good candidate, and cuBLAS")
    step.set_defaults(run=measure)
    step.add_argument("file", type=Path)
    step.add_argument("--doubles", action="store_true", help="float64 and complex128, which have rates of their own")
    step.add_argument("--drawn", type=int, default=300, help="random shapes to measure beside the models'")
    step.add_argument("--seed", type=int, default=100, help="of those; keep it apart from the published one")
    step.add_argument("--margin", type=float, default=1.4, help="the most predicted time, over the best candidate's")
    step.add_argument("--most", type=int, default=40, help="candidates for each shape")
    step.add_argument("--seconds", type=float, default=0.1, help="of timing for each shape")
    step = steps.add_parser("fit", help="find the rates that rank those candidates best")
    step.set_defaults(run=fit)
    step.add_argument("files", nargs="+", type=Path)
    step.add_argument("--each", nargs="+", default=[], metavar="RATE", help="to fit for each card apart")
    step.add_argument("--steps", type=int, default=10, help="the most that the solver takes")
    chosen = parser.parse_args(arguments)
    return chosen.run(chosen)


if __name__ == "__main__":
    raise SystemExit(main())
