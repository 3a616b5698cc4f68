"""The backward pass of `rms_norm` and `layer_norm`, for the PyTorch adapter."""

from __future__ import annotations

from typing import Any

from nbkern.kernels.rowwise.plan import NormGradient
from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays import clear
from nbkern.ops.arrays.totals import add_totals
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.rowwise.arrays import all_have_vectors, as_rows, check_count, plain_inputs, vector_widths
from nbkern.ops.rowwise.teams import team_for
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.traced import decided, least
from nbkern.plan.view import View
from nbkern.runtime.dtypes import as_dtype

_HELD_WORDS = 16  # of each array: a thread holds up to four


def norm_gradients(grad: Any, x: Any, weight: Any, passing: Any, eps: float, *settings: Any, stream: Any = None) -> Any:
    """Of `x`, the weight and the bias. One that is not wanted is empty.

    `passing` is a further gradient of `x`, or None. The settings are whether it centers, whether the weight's gradient
    is wanted, and the type of the bias's or None.
    """
    return run(_GRADIENTS, (grad, x), None, settings, stream, {"weight": weight, "passing": passing}, {"eps": eps})


def _plan(request: Request) -> Program:
    (centers, wants_weight, bias_dtype), layout, weight = (
        request.settings,
        request.named["x"],
        request.named.get("weight"),
    )
    of_weight = Layout.contiguous(layout.shape[-1:] if wants_weight else (0,), weight.dtype if weight else layout.dtype)
    of_bias = (
        Layout.contiguous(layout.shape[-1:], as_dtype(bias_dtype, "bias"))
        if bias_dtype
        else Layout.contiguous((0,), layout.dtype)
    )
    program = ProgramBuilder(request, layout, [of_weight, of_bias])
    summed = [it for it in program.further if it.layout.size]
    if not layout.size:
        for it in summed:
            clear(program, it, "write zeros, as a sum of no terms is")
        return program.finish("portable")
    for count, what in ((layout.shape[-1], "elements in a row"), (layout.size // layout.shape[-1], "rows")):
        check_count("x", layout, count, what)
    given = plain_inputs(program)
    rows: dict[str, View] = {name: given.pop(name) for name in ("grad", "x", "passing") if name in given}
    with as_rows(program, request, rows, len(layout.shape) - 1, 1, results=1) as (rows, (out,)):
        (count, width), real, views = out.shape, sum_dtype(layout.dtype), [*rows.values(), *given.values(), out]
        vec = next((vec for vec in vector_widths(layout.dtype) if all_have_vectors(views, vec)), 1)
        team = decided(team_for, width // vec, vec, layout.dtype, _HELD_WORDS, NormGradient.RESIDENT_THREADS)
        plan = NormGradient(
            layout.dtype,
            weight.dtype if weight else None,
            "passing" in rows,
            centers,
            wants_weight,
            bool(bias_dtype),
            vec,
            team,
        )
        blocks = least(
            ceil_div(count, team.per_block), program.card.sms * (plan.RESIDENT_THREADS // team.block_threads)
        )
        parts = program.matrices((len(summed), blocks * team.per_block, width), real)
        arrays = {"weight": out.restrided((0,), (0,)), "passing": out, "out": out, "parts": parts} | rows | given
        arguments = arrays | dict(request.scalars)
        work = Work(bytes_moved=(len(rows) + 1) * layout.size * layout.dtype.itemsize)
        program.launch("rowwise.norm_gradient", plan, blocks, arguments, "take the rows' gradients", work)
    for at, result in enumerate(summed):
        add_totals(program, parts.along(0, at, 1).permuted((1, 2)), result)
    return program.finish("portable")


_GRADIENTS = Operation("norm_backward", ("grad", "x"), _plan)
