"""From a call of `rms_norm` or `layer_norm` to its launches."""

from __future__ import annotations

import functools
import math

from nbkern.kernels.rowwise.plan import THREADS, Norm
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.rowwise.arrays import (
    FLOATS,
    all_have_vectors,
    as_rows,
    check_count,
    check_dtype,
    check_rows,
    plain_inputs,
    vector_widths,
)
from nbkern.ops.rowwise.teams import team_for
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.toolkit import MOST_AXES
from nbkern.plan.traced import decided
from nbkern.plan.view import View

_LARGEST_EPS = 3.4e38
_PREFETCHED_BYTES = 2**15  # for each SM: so far ahead of the rows that are being read


def _plan(centers: bool, request: Request) -> Program:
    eps, layout = _check(request), request.inputs[0]
    program = ProgramBuilder(request, layout, [layout] * ("residual" in request.names))
    if not layout.size:
        return program.finish("portable")
    given = plain_inputs(program)
    rows: dict[str, View] = {
        name: given.pop(name).broadcast_to(layout.shape) for name in ("x", "residual") if name in given
    }
    with as_rows(program, request, rows, len(layout.shape) - 1, MOST_AXES - 1, in_place=tuple(rows)) as (rows, results):
        launch_norm(program, rows, given, results, eps, centers)
    return program.finish("portable")


def launch_norm(
    program: ProgramBuilder,
    rows: dict[str, View],
    given: dict[str, View],
    results: list[View],
    eps: float,
    centers: bool,
) -> None:
    """`rows` has x and perhaps the residual, and `given` perhaps the weight and the bias."""
    x, views = rows["x"], [*rows.values(), *given.values(), *results]
    vec = next((vec for vec in vector_widths(x.dtype) if all_have_vectors(views, vec)), 1)
    team = decided(team_for, x.shape[-1] // vec, vec, x.dtype)
    weight, bias = (given[name].dtype if name in given else None for name in ("weight", "bias"))
    prefetches = team.threads > THREADS and not team.is_outgrown
    plan = Norm(x.dtype, weight, bias, "residual" in rows, centers, len(x.shape) - 1, vec, team, prefetches)
    program.reasons.append(
        f"{team.threads} threads share a row, and each holds {team.vectors} vectors of {vec}."
        + " The rest is read again for each pass." * team.is_outgrown
    )
    unused = x.restrided((0,), (0,))
    arrays = {"residual": x, "weight": unused, "bias": unused, "out": results[0], "sums": results[-1]}
    blocks = ceil_div(math.prod(x.shape[:-1]), team.per_block)
    work = Work(bytes_moved=2 * len(results) * x.layout.size * x.dtype.itemsize)
    ahead = ceil_div(_PREFETCHED_BYTES * program.card.sms, len(rows) * x.shape[-1] * x.dtype.itemsize)
    arguments = {**arrays, **rows, **given, "eps": eps, "ahead": ahead}
    program.launch("rowwise.norm", plan, blocks, arguments, "normalize the rows", work)


def _check(request: Request) -> float:
    """Gives eps."""
    given = request.named
    x, residual = given["x"], given.get("residual")
    check_rows("x", x, 1, "(..., width)")
    check_count("x", x, math.prod(x.shape[:-1]), "rows")
    for name in ("weight", "bias"):
        if name in given:
            check_weight(name, given[name], x)
    if residual and residual.dtype != x.dtype:
        raise TypeError(f"residual has dtype {residual.dtype}; it must have x's, {x.dtype}.")
    if residual and not broadcasts(residual.shape, x.shape):
        raise ValueError(f"residual has shape {residual.shape}; it must broadcast to x's, {x.shape}.")
    return checked_eps(request, "eps")


def check_weight(name: str, weight: Layout, x: Layout) -> None:
    check_dtype(name, weight, FLOATS)
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"{name} has shape {weight.shape}; with x {x.shape}, it must be {x.shape[-1:]}.")


def checked_eps(request: Request, name: str) -> float:
    eps = dict(request.scalars).get(name)
    if eps is None or isinstance(eps, bool):
        raise TypeError(f"{name} must be a number.")
    if not 0 <= eps <= _LARGEST_EPS:
        raise ValueError(f"{name} is {eps}; it must be 0 or more, and finite in float32.")
    return eps * 1.0


plan_rms_norm, plan_layer_norm = (functools.partial(_plan, centers) for centers in (False, True))
