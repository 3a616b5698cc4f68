"""Shapes a thread's patch and its team to fit a block."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.quantize.plan import LANE_BITS, RUN, Quantize, Side
from nbkern.ops.quantize.problem import Problem
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float64
from nbkern.plan.strided import StridedAccess, has_runs, is_plain

# Counts of threads are powers of two, and are given here by their bits.
_BLOCK_BITS, _LARGEST_BLOCK_BITS = 8, 9
_SECTOR_BITS = 2  # so many threads' runs of values fill a sector of memory
_WARP_ACROSS_BITS = 3  # of a warp that holds a tall patch: it reads 128 bytes of a row and writes 32 of a column
_ROW_RUNS, _MOST_ROW_RUNS = 4, 8  # of a thread, where a block is one row
_SINGLE_ELEMENTS = 8  # of a thread that loads them one by one


@dataclass(frozen=True)
class _Shape:
    height: int  # of a patch, in rows
    runs: int  # its width
    member_bits: tuple[int, int]  # down and across
    team_bits: tuple[int, int]
    warp_across_bits: int = _LARGEST_BLOCK_BITS


def choose(problem: Problem, card: Card) -> Quantize:
    """The plan's stage is "whole" or "measure"."""
    x, values, (rows, columns) = problem.x, problem.values, problem.block
    reads_runs = x.dtype != float64 and has_runs(x, RUN) and (columns == 1 or columns % RUN == 0)
    transposes = reads_runs and has_runs(values.mT, RUN) and (rows == 1 or rows % RUN == 0)
    run = RUN if transposes or (reads_runs and has_runs(values, RUN)) else 1
    if rows == 1 < columns and not transposes:
        shape = _along_a_row(columns // run, run)
    else:
        shape = _tall(rows, ceil_div(columns, run), ceil_div(x.shape[-1], max(columns, run)), run, transposes)

    (members_down, members_across), (teams_down, teams_across) = shape.member_bits, shape.team_bits
    bits_across = members_across + teams_across
    low = min(bits_across, shape.warp_across_bits)
    high = min(low + members_down + teams_down, max(low, LANE_BITS))
    bits = range(members_down + teams_down + bits_across)
    across_bits = (*bits[:low], *bits[high : high + bits_across - low])
    down_bits = tuple(bit for bit in bits if bit not in across_bits)
    down = Side(shape.height, 1, down_bits[:members_down], down_bits[members_down:], rows == 1)
    across = Side(run, shape.runs, across_bits[:members_across], across_bits[members_across:], columns == 1)

    source = StridedAccess(x.dtype, not is_plain(x), x.layout.byte_swapped, max(len(x.shape) - 2, 1))
    in_pairs = run > 1 and x.dtype.bits == 16 and card.capability >= (8, 0)
    fits = rows <= down.cell and columns <= across.cell and not problem.batches_share_scales
    return Quantize(source, values.dtype, down, across, transposes, in_pairs, "whole" if fits else "measure")


def _bits_for(count: int) -> int:
    return (count - 1).bit_length()


def _along_a_row(count: int, run: int) -> _Shape:
    """For blocks of one row, `count` runs long."""
    usual, most = (_ROW_RUNS, _MOST_ROW_RUNS) if run > 1 else (_SINGLE_ELEMENTS, 2 * _SINGLE_ELEMENTS)
    if count > most << _LARGEST_BLOCK_BITS:
        return _Shape(1, most, (0, _BLOCK_BITS), (0, 0))
    least = min(_bits_for(count), _SECTOR_BITS if run > 1 else LANE_BITS - 1)
    members = min(max(_bits_for(ceil_div(count, usual)), least), _BLOCK_BITS)
    members = max(members, _bits_for(ceil_div(count, most)))
    runs = ceil_div(count, 1 << members)
    height = 1 << _bits_for(max(_ROW_RUNS // runs, 1))  # a short block leaves room for those below it
    return _Shape(height, runs, (0, members), (max(_BLOCK_BITS - members, 0), 0))


def _tall(rows: int, runs: int, cells_across: int, run: int, transposes: bool) -> _Shape:
    """For any other block, of so many rows and runs."""
    height = RUN if transposes else min(1 << _bits_for(rows), RUN)
    wanted_down, wanted_across = _bits_for(ceil_div(rows, height)), _bits_for(runs)
    usual_across = _BLOCK_BITS // 2 if run > 1 else LANE_BITS
    # Each access of a warp must fill whole sectors, whatever the block.
    most_down = _BLOCK_BITS - min(_SECTOR_BITS if run > 1 else LANE_BITS - 1, _bits_for(runs * cells_across))
    most_across = _BLOCK_BITS - _SECTOR_BITS * transposes
    down, across = wanted_down, wanted_across
    if down + across > _BLOCK_BITS or down > most_down or across > most_across:
        down = min(wanted_down, _BLOCK_BITS - min(usual_across, _bits_for(runs * cells_across)))
        across = min(wanted_across, _BLOCK_BITS - down, usual_across if transposes else _BLOCK_BITS)
    spare = _BLOCK_BITS - down - across
    teams_across = min(spare, max(usual_across - across, 0), _bits_for(cells_across))
    warp_across = _WARP_ACROSS_BITS if run > 1 else LANE_BITS
    return _Shape(height, 1, (down, across), (spare - teams_across, teams_across), warp_across)
