"""Plans a product that is too small or too thin for a tile as separate dot products."""

from __future__ import annotations

from typing import NamedTuple

from nbkern.kernels.gemm.passes.plan import Dots
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import as_plain, closer_major, deliver
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div, divisor, divisors, round_up
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import DType, sum_dtype
from nbkern.plan.program import Work
from nbkern.plan.strided import is_plain
from nbkern.plan.traced import least
from nbkern.plan.view import View

_DOT_COST = 10  # of a multiply-add with two loads of its own, against one in a tile
_EMPTY_TILE = 2048  # multiply-adds that take as long as a nearly empty tile does
_SHORTEST_PART = 64  # terms for a thread, below which a second pass costs more than it spreads


class _Product(NamedTuple):
    a: View
    b: View
    c: View


def suits(problem: Problem, dtype: DType, path: str) -> bool:
    rows, columns, depth = problem.sizes
    if not (problem.a.is_strided and problem.b.is_strided):
        return False
    if problem.c.layout.size > MAX_COUNT:  # it has a thread for each element
        return False
    if path == "portable":
        in_tiles = round_up(rows, 64) * round_up(columns, 64) * round_up(depth, 16)
        return _DOT_COST * rows * columns * round_up(depth, Dots.IN_FLIGHT) < in_tiles
    return is_tiny(rows * columns, depth) or (min(rows, columns) == 1 and dtype.bits > 16)


def is_tiny(elements: int, depth: int) -> bool:
    """Whether a matrix has too little work for the tensor cores, which take as long for 256 terms as for a few."""
    return elements <= 64 and elements * least(depth, 256) < _EMPTY_TILE


def plan(program: ProgramBuilder, problem: Problem, dtype: DType) -> None:
    rows, columns, depth = problem.sizes
    program.reasons.append(f"A tile would be nearly empty at {rows} x {columns}, so each element is a dot product.")
    a, b = as_plain(program, problem.a.matrix, dtype, "a"), as_plain(program, problem.b.matrix, dtype, "b")
    c = problem.c if is_plain(problem.c) else program.matrices(problem.c.shape, problem.c.dtype)
    # Neighbouring threads take the long side.
    product = _Product(b.mT, a.mT, c.mT) if rows > columns else _Product(a, b, c)
    for _ in range(len(c.shape), Dots.AXES - 1):  # so that an axis of parts can come first
        product = _Product(*(view.with_axis(0) for view in product))

    count, card = c.layout.size, program.card
    lanes = _lanes(count, depth, along_k=closer_major(product.b) == "column" or max(rows, columns) == 1)
    parts = max(1, min(card.sms * card.threads_per_sm // (count * lanes), depth // (lanes * _SHORTEST_PART)))
    terms = round_up(ceil_div(depth, parts), lanes * Dots.IN_FLIGHT)
    parts = ceil_div(depth, terms)
    if parts == 1:
        _launch(program, Dots(dtype, c.dtype), product, lanes, depth, "multiply")
    else:
        program.reasons.append(f"K is cut into {parts} parts to fill the card; their sums are added in order.")
        sums = program.matrices((parts, *product.c.shape), sum_dtype(dtype))
        _launch(program, Dots(dtype, sums.dtype), product._replace(c=sums), lanes, terms, "multiply parts of K")
        add_parts(program, sums, product.c, "add the parts")
    deliver(program, [c], [problem.c])


def add_parts(program: ProgramBuilder, parts: View, total: View, purpose: str) -> None:
    """Sums over the first axis of `parts`, always in the same order."""
    by_part, count = parts.permuted([*range(1, len(parts.shape)), 0]), total.layout.size
    lanes = _lanes(count, parts.shape[0], along_k=count < WARP * program.card.sms)
    adding = _Product(by_part, by_part, total.with_axis(-1))
    _launch(program, Dots(parts.dtype, total.dtype, has_b=False), adding, lanes, parts.shape[0], purpose)


def _lanes(count: int, depth: int, along_k: bool) -> int:
    """How many lanes share a dot product: several where its terms are neighbours in memory."""
    wanted = min(WARP, ceil_div(depth, Dots.IN_FLIGHT), MAX_COUNT // count) if along_k else 1
    return 1 << wanted.bit_length() - 1


def _launch(program: ProgramBuilder, kernel: Dots, product: _Product, lanes: int, terms: int, purpose: str) -> None:
    def argument(view: View) -> dict[str, object]:
        return kernel.access(view.dtype).argument(view)

    count, is_split = product.c.layout.size, len(product.c.shape) > len(product.a.shape)
    arguments = {
        "a": argument(product.a),
        "b": argument(product.b),
        "c": argument(product.c),
        "count": count,
        "shape": divisors(product.c.shape, Dots.AXES - 1),
        "lanes": divisor(lanes),
        "terms": terms,
        "part_pitch": terms if is_split else 0,
    }
    multiply_adds = count * round_up(terms, lanes * Dots.IN_FLIGHT)
    work = Work(scalar_multiply_adds=multiply_adds, bytes_moved=2 * multiply_adds * kernel.dtype.itemsize)
    program.launch("gemm.passes.dots", kernel, ceil_div(count * lanes, Dots.THREADS), arguments, purpose, work)
