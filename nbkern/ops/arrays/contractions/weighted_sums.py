"""Two steps as one GEMM, whose epilogue weights each row of the product and adds it up, as in a bilinear form."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nbkern.ops.arrays.contractions.folding import SHORTEST_SIDE, runs_of
from nbkern.ops.arrays.contractions.subscripts import Modes
from nbkern.ops.arrays.contractions.tensors import Lengths, Tensor, among, size_of, without
from nbkern.ops.arrays.formulas import FORMULAS
from nbkern.ops.arrays.ufuncs import compiled_formula
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.card import Card
from nbkern.plan.fusion import Reduction
from nbkern.plan.strided import is_plain
from nbkern.plan.tiles import BATCH_AXES

_DEEPEST = 2048  # terms. Beyond, the wide tiles that such an epilogue rules out save more than the intermediate costs
UNSWAPPED = GemmConfig(swap=False)  # a sum down the columns takes many more shuffles, which the cost model ignores


def weighted_sums(
    a: Tensor, b: Tensor, weights: Tensor, result: Tensor, lengths: Lengths, method: Method, card: Card
) -> Problem | None:
    """The contraction of the three. None unless `weights` has only modes of a @ b, and all fold as they lie."""
    path, dtype = method.on(card)
    if path == "portable" or dtype.bits != 16 or method.config != GemmConfig():
        return None
    if any(it.view.dtype != dtype for it in (a, b, weights)) or result.view.dtype.kind != "float":
        return None
    columns = without(weights.modes, result.modes)
    a, b = (b, a) if among(columns, a.modes) else (a, b)
    terms = without(a.modes, result.modes)
    if among(columns, a.modes) or without(weights.modes, a.modes + b.modes) or without(terms, b.modes):
        return None

    def runs(modes: Modes) -> list[Modes]:
        return runs_of(modes, (a, b, weights, result), lengths)

    of_rows = runs(without(a.modes, b.modes))
    rows = max(of_rows, key=lambda run: size_of(run, lengths), default=())
    batch = [run for run in of_rows if run != rows] + runs(among(b.modes, result.modes))
    if len(runs(columns)) != 1 or len(runs(terms)) != 1 or len(batch) > BATCH_AXES:
        return None
    is_wide = all(SHORTEST_SIDE <= size_of(side, lengths) <= MAX_LENGTH for side in (rows, columns))
    if not is_wide or size_of(terms, lengths) > _DEEPEST or size_of(sum(batch, ()), lengths) > MAX_LENGTH:
        return None
    factors, sums = (it.folded([*batch, rows, columns], lengths) for it in (weights, result))
    if not (is_plain(factors) and is_plain(sums)):
        return None
    left, right = a.folded([*batch, rows, terms], lengths), b.folded([*batch, terms, columns], lengths)
    totals = Reduced(Reduction("sum", by_row=True), (sums,))
    epilogue = Fused(compiled_formula(FORMULAS[np.multiply], 1), (factors,), (totals,))
    problem = Problem.dense(left, right, factors)
    return replace(problem, c=problem.nowhere(dtype), epilogue=epilogue)
