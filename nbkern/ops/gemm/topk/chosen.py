"""Plans the product that makes the chosen groups again. The rows that chose a group are gathered into its tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.plan import Batching, Gemm
from nbkern.kernels.gemm.topk.plan import THREADS, TILE_ROWS, Deal, Enlist
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.batches import Batch
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, multiply_reals
from nbkern.ops.gemm.operands.gathered import Gathered
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div, divisors
from nbkern.plan.dtypes import int32, sum_dtype
from nbkern.plan.program import Work
from nbkern.plan.schedule import Division, Tiling
from nbkern.plan.strided import indexed_argument
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.traced import least, most
from nbkern.plan.view import View


@dataclass(frozen=True)
class Chosen(Batch):
    """Only the listed tiles are made. Their rows count through all the matrices, and `scatter` gives each its place."""

    tiles: View
    count: View
    scatter: View

    plan = Batching("chosen", is_static=False, staging_buffers=1)
    latency = 1.6  # few tiles share a part of `b`, so most come from memory

    @staticmethod
    def patches(tiling: Tiling, shape: tuple[int, ...]) -> int:
        """A guess: tiles are half full, but few rows have one each."""
        return most(2 * shape[-2] // tiling.rows, least(shape[-2], 512))

    def schedule_argument(self, tiling: Tiling, division: Division, shape: tuple[int, ...]) -> dict[str, Any]:
        pointers = {"tiles": self.tiles.pointer, "count": self.count.pointer}
        return pointers | {"steps": division.steps, "batch_lengths": divisors(shape[:-2], BATCH_AXES - 1)}

    def target_argument(self, kernel: Gemm, c: View) -> dict[str, Any]:
        return indexed_argument(c, self.scatter)


def make_groups(program: ProgramBuilder, problem: Problem, method: Method, chosen: View, k: int, width: int) -> View:
    """For each row, the sums of its groups of `width` columns, side by side.

    `chosen` is contiguous. If it has a column after the first k, that is filled with the last group.
    """
    gather, listed = _list_tiles(program, chosen, k, ceil_div(problem.sizes[1], width))
    sums = program.contiguous((*chosen.shape, width), sum_dtype(method.dtype))
    by_choice = sums.reshaped((chosen.layout.size, width)).broadcast_to((*problem.batch, chosen.layout.size, width))
    config = GemmConfig(tile=(TILE_ROWS, width), cluster=(1, 1), schedule="tiles", swap=False)
    again = Problem(Gathered(problem.a.matrix, indices=gather), problem.b, by_choice, batching=listed)
    said = len(program.reasons)
    multiply_reals(program, again, replace(method, config=config))
    del program.reasons[said:]
    return sums.reshaped((*chosen.shape[:-1], chosen.shape[-1] * width))


def _list_tiles(program: ProgramBuilder, chosen: View, k: int, groups: int) -> tuple[View, Chosen]:
    """A counting sort of the choices by their matrix and group. It gives the row of `a` for each, and the tiles."""
    matrices, choices = math.prod(chosen.shape[:-2]), chosen.layout.size
    lists = matrices * groups
    if most(choices, lists) > MAX_LENGTH:
        raise ValueError(f"There are {matrices:,} matrices, too many for rows so long; split the call.")
    counters = program.contiguous((lists + 2,), int32)
    cursors, counts = counters.reshaped((matrices, groups)), [counters.along(0, lists + at, 1) for at in range(2)]
    gather, scatter = (program.contiguous((choices,), int32) for _ in range(2))
    tiles = program.contiguous((least(lists, choices) + choices // TILE_ROWS, 4), int32)

    def launch(kernel: str, plan: Deal | Enlist, threads: int, purpose: str, **given: View | int) -> None:
        work = Work(bytes_moved=16 * threads)
        program.launch(f"gemm.topk.{kernel}", plan, ceil_div(threads, THREADS), given, purpose, work)

    def enlist(purpose: str, **lists: View) -> None:
        by_matrix = chosen.reshaped((matrices, *chosen.shape[-2:]))
        launch("enlist", Enlist(), choices, purpose, chosen=by_matrix, k=k, cursors=cursors, **lists)

    copy(program, None, counters, "zero the counts")
    enlist("count each group's rows", gather=gather.reshaped((0,)), scatter=scatter.reshaped((0,)))
    launch(
        "deal", Deal(), lists, "list the tiles", cursors=cursors, tiles=tiles, tile_count=counts[0], row_count=counts[1]
    )
    enlist("list each group's rows", gather=gather, scatter=scatter)
    return gather, Chosen(tiles, counts[0], scatter)
