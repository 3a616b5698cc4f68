"""Keeps stale memory out of new results, whatever offsets on the device hold."""

from __future__ import annotations

from collections.abc import Sequence

from nbkern.kernels.attention.plan import Clear
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import counts_argument
from nbkern.plan.view import View

_BLOCKS = 16  # bad offsets are rare, and few blocks leave the SMs to the next kernel


def clear_for_bad_offsets(program: ProgramBuilder, problem: Problem, written: Sequence[View]) -> None:
    """`written` are what the next kernels write by sequence: new results, or the scratch that any result comes from."""
    if problem.offsets and written:
        spans = [(it.pointer, it.layout.span[1]) for it in written]
        spans += [(NOWHERE, 0)] * (Clear.MOST_RESULTS - len(spans))
        arguments = {
            "query_offsets": counts_argument(problem.offsets),
            "key_offsets": counts_argument(problem.keys.offsets),
            "sequences": problem.sequences,
            "queries": problem.q.shape[3],
            "keys": problem.keys.length,
            "results": numbered(map(numbered, spans)),
        }
        program.launch("attention.clear", Clear(), _BLOCKS, arguments, "zero new results if offsets are bad", Work())
