"""Plans the pass that turns `gemm_softmax`'s stored scores into its result."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nbkern.kernels.rowwise.plan import Softmax
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.rowwise.arrays import all_have_vectors, vector_widths
from nbkern.ops.rowwise.teams import team_for
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import Distances
from nbkern.plan.program import Work
from nbkern.plan.strided import is_plain
from nbkern.plan.toolkit import MOST_AXES
from nbkern.plan.traced import decided
from nbkern.plan.view import View


class Tops(NamedTuple):
    """What distances are counted from."""

    values: View  # a row of the result has one for each tile across
    width: int  # of a tile


def plan_for(source: DType, distances: Distances | None, out: View) -> Softmax | None:
    """None if a team cannot hold a row. The source's rows must start on 16 bytes."""
    *outer, columns = out.shape
    if not is_plain(out) or len(out.shape) > MOST_AXES or math.prod(outer) > MAX_LENGTH:
        return None
    vec = next((vec for vec in vector_widths(source) if all_have_vectors([out], vec)), 1)
    team = decided(team_for, columns // vec, vec, source)
    return None if team.is_outgrown else Softmax(source, distances, out.dtype, len(outer), vec, team)


def launch(program: ProgramBuilder, plan: Softmax, scores: View, out: View, tops: Tops | None = None) -> None:
    arguments: dict[str, Any] = {"scores": scores, "out": out}
    if tops:
        arguments |= {"tops": tops.values, "per_tile": plan.vec / tops.width}
    blocks = ceil_div(math.prod(out.shape[:-1]), plan.team.per_block)
    work = Work(bytes_moved=out.layout.size * (scores.dtype.itemsize + out.dtype.itemsize))
    program.launch("rowwise.softmax", plan, blocks, arguments, "normalize the scores", work)
