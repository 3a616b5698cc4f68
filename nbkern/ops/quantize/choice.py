"""Shapes a thread's tile and its team to fit a block.

Loads are 16 bytes wide if `x` is not float64, it and the values have a contiguous axis among the last two, those axes
are aligned and multiples of 8 long, and a block is 1, a multiple of 8 or all of each. Otherwise elements move one by
one, and less fits in one pass.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.quantize.plan import LANE_BITS, STRIP, VEC, Quantize, RaggedQuantize, Side
from nbkern.ops.quantize.problem import Problem
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import float64
from nbkern.plan.strided import StridedAccess, has_vectors, is_plain

# Counts of threads are powers of two, and are given here by their bits.
_BLOCK_BITS, _LARGEST_BLOCK_BITS = 8, 9
_SECTOR_BITS = 2  # so many threads' vectors of values fill a sector of memory
_WARP_ACROSS_BITS = 3  # of a warp that holds a tall thread tile: it reads 128 bytes of a row and writes 32 of a column
_ROW_VECTORS, _MOST_ROW_VECTORS = 4, 8  # of a thread, where a block is one row
_SINGLE_ELEMENTS = 8  # of a thread that loads them one by one


@dataclass(frozen=True)
class _Shape:
    height: int  # of a thread tile, in rows
    vectors: int  # its width
    member_bits: tuple[int, int]  # down and across
    team_bits: tuple[int, int]
    warp_across_bits: int = _LARGEST_BLOCK_BITS


def choose(problem: Problem, card: Card) -> Quantize:
    """The plan's stage is any but "round"."""
    x, values, (rows, columns) = problem.x, problem.values, problem.block
    reads_vectors = x.dtype != float64 and has_vectors(x, VEC) and (columns == 1 or columns % VEC == 0)
    starts_vectors = has_vectors(values.restrided((*values.shape[:-2], VEC, values.shape[-1]), values.strides).mT, VEC)
    transposes = reads_vectors and starts_vectors and (rows in (1, x.shape[-2]) or rows % VEC == 0)
    vec = VEC if transposes or (reads_vectors and has_vectors(values, VEC)) else 1
    if rows == 1 < columns and not transposes:
        shape = _along_a_row(columns // vec, vec)
    else:
        shape = _tall(rows, ceil_div(columns, vec), ceil_div(x.shape[-1], max(columns, vec)), vec, transposes)

    (members_down, members_across), (teams_down, teams_across) = shape.member_bits, shape.team_bits
    bits_across = members_across + teams_across
    low = min(bits_across, shape.warp_across_bits)
    high = min(low + members_down + teams_down, max(low, LANE_BITS))
    bits = range(members_down + teams_down + bits_across)
    across_bits = (*bits[:low], *bits[high : high + bits_across - low])
    down_bits = tuple(bit for bit in bits if bit not in across_bits)
    down = Side(shape.height, 1, down_bits[:members_down], down_bits[members_down:], rows == 1)
    across = Side(vec, shape.vectors, across_bits[:members_across], across_bits[members_across:], columns == 1)

    source = StridedAccess(x.dtype, not is_plain(x), x.layout.byte_swapped, max(len(x.shape) - 2, 1))
    in_pairs = vec > 1 and x.dtype.bits == 16 and card.capability >= (8, 0)
    fits = rows <= down.cell and columns <= across.cell and not problem.batches_share_scales
    kind = RaggedQuantize if transposes and x.shape[-2] % VEC else Quantize
    plan = kind(source, values.dtype, down, across, transposes, in_pairs, "whole" if fits else "measure")
    return plan if fits else _in_strips(plan, problem, card) or plan


def _in_strips(plan: Quantize, problem: Problem, card: Card) -> Quantize | None:
    """For blocks that are columns, or rows whose values are stored transposed, if a cluster can hold them."""
    (rows, columns), is_column = problem.block, plan.across.is_thin
    is_line = is_column or (plan.down.is_thin and plan.transposes)
    if not (is_line and plan.in_pairs and card.capability >= (9, 0)) or problem.batches_share_scales:
        return None
    team_bits = (0, 1) if is_column else (_WARP_ACROSS_BITS, _WARP_ACROSS_BITS + 1)
    member_bits = tuple(bit for bit in range(_LARGEST_BLOCK_BITS) if bit not in team_bits)
    blocks = ceil_div(rows * columns, VEC << len(member_bits))
    if blocks > MAX_CLUSTER or problem.x.shape[-1 if is_column else -2] < STRIP:
        return None
    thin, long = Side(VEC, 1, (), team_bits, True), Side(VEC, 1, member_bits, (), False, int(blocks))
    down, across = (long, thin) if is_column else (thin, long)
    return replace(plan, down=down, across=across, stage="strip") if card.resident_clusters(long.blocks, 1) else None


def _bits_for(count: int) -> int:
    return (count - 1).bit_length()


def _along_a_row(count: int, vec: int) -> _Shape:
    """For blocks of one row, `count` vectors long."""
    usual, most = (_ROW_VECTORS, _MOST_ROW_VECTORS) if vec > 1 else (_SINGLE_ELEMENTS, 2 * _SINGLE_ELEMENTS)
    if count > most << _LARGEST_BLOCK_BITS:
        return _Shape(1, most, (0, _BLOCK_BITS), (0, 0))
    least = min(_bits_for(count), _SECTOR_BITS if vec > 1 else LANE_BITS - 1)
    members = min(max(_bits_for(ceil_div(count, usual)), least), _BLOCK_BITS)
    members = max(members, _bits_for(ceil_div(count, most)))
    vectors = ceil_div(count, 1 << members)
    height = 1 << _bits_for(max(_ROW_VECTORS // vectors, 1))  # a short block leaves room for those below it
    return _Shape(height, vectors, (0, members), (max(_BLOCK_BITS - members, 0), 0))


def _tall(rows: int, vectors: int, cells_across: int, vec: int, transposes: bool) -> _Shape:
    """For any other block, of so many rows and vectors."""
    height = VEC if transposes else min(1 << _bits_for(rows), VEC)
    wanted_down, wanted_across = _bits_for(ceil_div(rows, height)), _bits_for(vectors)
    usual_across = _BLOCK_BITS // 2 if vec > 1 else LANE_BITS
    # Each access of a warp must fill whole sectors, whatever the block.
    most_down = _BLOCK_BITS - min(_SECTOR_BITS if vec > 1 else LANE_BITS - 1, _bits_for(vectors * cells_across))
    most_across = _BLOCK_BITS - _SECTOR_BITS * transposes
    down, across = wanted_down, wanted_across
    if down + across > _BLOCK_BITS or down > most_down or across > most_across:
        down = min(wanted_down, _BLOCK_BITS - min(usual_across, _bits_for(vectors * cells_across)))
        across = min(wanted_across, _BLOCK_BITS - down, usual_across if transposes else _BLOCK_BITS)
    spare = _BLOCK_BITS - down - across
    teams_across = min(spare, max(usual_across - across, 0), _bits_for(cells_across))
    warp_across = _WARP_ACROSS_BITS if vec > 1 else LANE_BITS
    return _Shape(height, 1, (down, across), (spare - teams_across, teams_across), warp_across)
