"""Keeps stale memory out of new results, whatever offsets on the device hold."""

from __future__ import annotations

from collections.abc import Sequence

from nbkern.kernels.attention.plan import Clear
from nbkern.ops.attention.lengths import OFFSETS
from nbkern.ops.attention.shapes import Sizes
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import counts_argument
from nbkern.plan.view import View

_BLOCKS = 16  # bad offsets are rare, and few blocks leave the SMs to the next kernel


def clear_for_bad_offsets(program: ProgramBuilder, sizes: Sizes, new_results: Sequence[View]) -> None:
    query_offsets, key_offsets = map(program.named.get, OFFSETS)
    if query_offsets and new_results:
        spans = [(it.pointer, it.layout.span[1]) for it in new_results]
        spans += [(NOWHERE, 0)] * (Clear.MOST_RESULTS - len(spans))
        arguments = {
            "query_offsets": counts_argument(query_offsets),
            "key_offsets": counts_argument(key_offsets),
            "sequences": query_offsets.shape[0] - 1,
            "queries": sizes.queries,
            "keys": sizes.keys,
            "results": numbered(map(numbered, spans)),
        }
        program.launch("attention.clear", Clear(), _BLOCKS, arguments, "zero new results if offsets are bad", Work())
