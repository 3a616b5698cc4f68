"""Scratch for the parts of the keys, and the launch that merges them."""

from __future__ import annotations

import math
from typing import Any

from nbkern.kernels.attention.plan import Attention, Merge, MergePieces
from nbkern.ops.attention.balance import blocks_of
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import ceil_div, divisor, divisors, round_up
from nbkern.plan.dtypes import DType, sum_dtype
from nbkern.plan.program import Work
from nbkern.plan.strided import StridedAccess, counts_argument, has_vectors, is_plain, strided
from nbkern.plan.tiles import BATCH_AXES, CHUNK
from nbkern.plan.traced import atomic, most
from nbkern.plan.view import View

_THREADS_OF_AN_SM = 1024

Parts = tuple[View, View]  # the means, and each row's reference and total


def bytes_of_parts(shape: tuple[int, ...], dtype: DType) -> int:
    return dtype.bytes_of(math.prod(shape[:-1]) * (shape[-1] + 2))


def new_parts(program: ProgramBuilder, shape: tuple[int, ...], dtype: DType) -> Parts:
    means = program.matrices((*shape[:-1], round_up(shape[-1], 2)), dtype)
    return means, program.matrices((*shape[:-2], 2, shape[-2]), dtype).mT


def merge_of(out: View) -> Merge:
    dtype = sum_dtype(out.dtype)
    vec = CHUNK // dtype.itemsize
    return Merge(dtype, out.dtype, vec if has_vectors(out, vec) else 1)


def optional(access: StridedAccess, view: View | None, stand_in: View) -> dict[str, Any]:
    """An array with no columns takes no store."""
    return access.argument(view) if view else access.argument(stand_in) | {"columns": 0}


def merge(program: ProgramBuilder, parts: Parts, problem: Problem, lse: View | None) -> None:
    """The parts' first axis counts them. A row that bad offsets leave unwritten has none, and so gives zeros."""
    out = problem.out
    merged = out if is_plain(out) else program.matrices(out.shape, out.dtype)
    plan = merge_of(merged)
    vectors = (*out.shape[:-1], out.shape[-1] // plan.vec)
    counts: dict[str, Any] = {
        "shape": divisors(vectors, BATCH_AXES + 1),
        "vectors": math.prod(vectors),
        "count": parts[0].shape[0],
        "offsets": counts_argument(problem.offsets),
        "sequences": problem.sequences,
    }
    counts["team"] = {"bits": (bits := _team_bits(parts[0].shape[0], math.prod(vectors) // program.card.sms))}
    blocks, effort = ceil_div(math.prod(vectors), _vectors_of_a_block(bits)), Work(bytes_moved=parts[0].layout.span[1])
    program.launch("attention.merge", plan, blocks, _arrays(parts, merged, lse) | counts, "merge the parts", effort)
    if merged != out:
        copy(program, merged, out, "repack the result")


@atomic
def _team_bits(parts: int, vectors_for_an_sm: int) -> int:
    """Enough lanes to ask for all parts at once, unless the card is full without them."""
    wanted = min(ceil_div(parts, Merge.IN_FLIGHT), _THREADS_OF_AN_SM // max(vectors_for_an_sm, 1), Merge.LARGEST_TEAM)
    return (max(wanted, 1) - 1).bit_length()


@atomic
def _vectors_of_a_block(team_bits: int) -> int:
    return Merge.THREADS >> team_bits


def pieces_plan(kernel: Attention, out: View) -> MergePieces:
    return MergePieces(**vars(merge_of(out)), keys=kernel.keys)


def merge_pieces(
    program: ProgramBuilder, kernel: Attention, balance: dict[str, Any], slots: Parts, out: View, lse: View | None
) -> None:
    plan = pieces_plan(kernel, out)
    arguments = _arrays(slots, out, lse) | {"balance": balance, "vectors": divisor(out.shape[-1] // plan.vec)}
    lookers = most(program.card.sms * _THREADS_OF_AN_SM // (2 * plan.THREADS * blocks_of(balance)), 1)
    arguments["lookers"] = divisor(lookers)
    blocks, effort = blocks_of(balance) * lookers, Work(bytes_moved=out.layout.span[1])
    program.launch("attention.merge_pieces", plan, blocks, arguments, "merge the tasks that were cut", effort)


def _arrays(parts: Parts, out: View, lse: View | None) -> dict[str, Any]:
    means, totals = map(StridedAccess(parts[0].dtype, batch_axes=BATCH_AXES + 1).argument, parts)
    lse_access = StridedAccess(parts[0].dtype)
    return {"parts": means, "part_totals": totals, "result": strided(out), "lse": optional(lse_access, lse, out)}
