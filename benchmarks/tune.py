"""Fits the rates of matmul's cost model: `measure FILE` on a Hopper GPU, then `fit FILE` anywhere, with SciPy."""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
from pathlib import Path

import numpy as np

import nbkern
from benchmarks import shapes
from benchmarks.shapes import Shape
from nbkern.ops.gemm import cost
from nbkern.ops.gemm.choice import Choice, candidates
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.variants import Variant
from nbkern.plan.card import H100
from nbkern.plan.dtypes import bfloat16
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.view import View

MARGIN = 1.3  # candidates predicted to be slower than the best by more than this are not measured
MOST_CANDIDATES = 18
CYCLES_PER_SECOND = 1.75e9


def ranked(shape: Shape, config: nbkern.GemmConfig) -> list[Choice]:
    count, m, n, k, layout = shape

    def view(rows: int, columns: int, form: str) -> View:
        if form.endswith(".T"):
            return view(columns, rows, "").mT
        return View(Pointer(0), Layout.contiguous((count, rows, columns), bfloat16))

    a_form, b_form = layout.split("@")
    problem = Problem.dense(view(m, k, a_form), view(k, n, b_form), view(m, n, ""))
    found = candidates(problem, bfloat16, "sm90", H100, config, MARGIN)
    return [choice for choice in found[:MOST_CANDIDATES] if choice.cycles <= MARGIN * found[0].cycles]


def measure(path: Path, drawn: int, seed: int) -> None:
    from benchmarks import harness, matmul  # they need PyTorch

    harness.environment()
    records = []
    for shape in [*itertools.chain(*shapes.MODELS.values()), *shapes.drawn(drawn, seed)]:
        configs = {repr(choice.config): choice.config for choice in ranked(shape, nbkern.GemmConfig())}
        contenders = {name: functools.partial(nbkern.matmul, config=config) for name, config in configs.items()}
        scores = harness.measure(matmul.case(shape, "bf16", contenders), seconds=0.05)
        timed = [(vars(config), scores[name].median) for name, config in configs.items()]
        records.append({"shape": shape, "peer": scores["cuBLAS"].median, "timed": timed})
        path.write_text(json.dumps(records))


def fit(path: Path) -> None:
    from scipy.optimize import least_squares

    records = json.loads(path.read_text())
    choices = [[ranked(r["shape"], nbkern.GemmConfig(**config))[0] for config, _ in r["timed"]] for r in records]
    variants = [[Variant(c.kernel, c.kernel.block.resident_on(H100)) for c in row] for row in choices]
    times = [np.array([seconds for _, seconds in record["timed"]]) for record in records]
    start = np.log(dataclasses.astuple(cost.RATES))

    def predict(logarithms: np.ndarray) -> list[np.ndarray]:
        rates = cost.Rates(*np.exp(logarithms).tolist())

        def cycles(choice: Choice, variant: Variant) -> float:
            return cost.Model(choice.extent, choice.fit, "sm90", H100, rates).cycles(variant, choice.division)

        return [np.array(list(map(cycles, *row))) / CYCLES_PER_SECOND for row in zip(choices, variants, strict=True)]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        """Errors in a shape's ranking count most, and most among its fast candidates. The rates are held loosely."""
        parts = [0.03 * (logarithms - start)]
        for predicted, measured in zip(predict(logarithms), times, strict=True):
            errors, weights = np.log(predicted / measured), (measured.min() / measured) ** 3
            common = np.average(errors, weights=weights)
            parts += [np.sqrt(weights) * (errors - common), [0.7 * common]]
        return np.concatenate(parts)

    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.06, max_nfev=25).x
    for field, value in zip(dataclasses.fields(cost.Rates), np.exp(fitted), strict=True):
        print(f"{field.name} = {value:.3g}")
    for title, picks in (("now", predict(start)), ("fitted", predict(fitted)), ("best measured", times)):
        ratios = [r["peer"] / measured[p.argmin()] for r, measured, p in zip(records, times, picks, strict=True)]
        print(f"{title}: geometric mean {statistics.geometric_mean(ratios):.3f} of cuBLAS, least {min(ratios):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--drawn", type=int, default=70, help="random shapes to measure beside the models'")
    parser.add_argument("--seed", type=int, default=100, help="of those; keep it apart from the benchmark's")
    chosen = parser.parse_args()
    measure(chosen.file, chosen.drawn, chosen.seed) if chosen.step == "measure" else fit(chosen.file)


if __name__ == "__main__":
    main()
