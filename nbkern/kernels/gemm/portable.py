"""The GEMM for any GPU and dtype, in ordinary Numba CUDA Python.

A block keeps two steps of both operands in shared memory, each with K down the rows, and fetches the next step into
registers while it multiplies the present one. A thread holds a small matrix of sums, in squares of four by four.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda

from nbkern.kernels.gemm.parameters import strided_parameters
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.gemm.squares import Squares
from nbkern.kernels.subtile import Subtile
from nbkern.tile import device_function, thread_index, unrolled
from nbkern.tile.experimental import (
    Kernel,
    Partials,
    PlannedBlock,
    PlannedSchedule,
    Scalar,
    StridedArray,
    StridedMatrix,
    numba_type,
    sum_dtype,
)

VEC, SIDE = PortableGemm.VEC, PortableGemm.SIDE


def _mover(plan: PortableGemm, is_a: bool) -> tuple[int, Callable[..., None], Callable[..., None]]:
    """For one operand: how many runs a thread moves each step, from memory to registers, and from there to the tile."""
    depth, width = plan.tiling.depth, plan.tiling.rows if is_a else plan.tiling.columns
    runs_along_k = plan.a.major == "row" if is_a else plan.b.major == "column"
    per_line, lines = (depth // VEC, width) if runs_along_k else (width // VEC, depth)
    count = -(-per_line * lines // SIDE**2)
    every_thread_has_all = count * SIDE**2 == per_line * lines

    def locate(i: int) -> tuple[Any, Any, Any]:
        index = thread_index() % SIDE**2 + i * SIDE**2
        return index // per_line, index % per_line * VEC, every_thread_has_all | (index < per_line * lines)

    def lines_from(matrix: StridedMatrix, k: Any, first: Any) -> StridedMatrix:
        # Along K first: in the other order, the widest int64 tile spills on sm_100.
        corner = matrix.moved(0, k).moved(first, 0) if is_a else matrix.moved(k, first)
        return corner if runs_along_k == is_a else corner.T

    @device_function
    def fetch(held: Any, matrix: StridedMatrix, k: int, first: int) -> None:
        source = lines_from(matrix, k, first)
        for i in unrolled(count):
            line, along, _ = locate(i)
            if plan.vectorized:
                vector = source.with_adjacent_columns().load_run(line, along, VEC)
                held[i, 0], held[i, 1], held[i, 2], held[i, 3] = vector
            else:
                for j in unrolled(VEC):
                    held[i, j] = source.load(line, along + j)

    @device_function
    def stash(tiles: Any, buffer: int, held: Any) -> None:
        for i in unrolled(count):
            line, along, inside = locate(i)
            if inside:
                for j in unrolled(VEC):
                    if runs_along_k:
                        tiles[buffer, along + j, line // VEC, line % VEC] = held[i, j]
                    else:
                        tiles[buffer, line, along // VEC, j] = held[i, j]

    return count, fetch, stash


@device_function
def _vector(sums: Any, i: int, j: int) -> tuple[Scalar, ...]:
    return sums[i, j], sums[i, j + 1], sums[i, j + 2], sums[i, j + 3]


def build(plan: PortableGemm) -> Kernel:
    block = PlannedBlock(plan.block)
    rows, columns, depth = plan.tiling.rows, plan.tiling.columns, plan.tiling.depth
    number = numba_type(sum_dtype(plan.dtype))
    a_vectors, fetch_a, stash_a = _mover(plan, is_a=True)
    b_vectors, fetch_b, stash_b = _mover(plan, is_a=False)
    my_rows, my_columns = rows // SIDE, columns // SIDE
    reduces = bool(plan.epilogue and plan.epilogue.reductions)

    def as_squares(sums: Any, down: Scalar, across: Scalar) -> Squares:
        places = [(i, j) for i in range(my_rows) for j in range(0, my_columns, VEC)]
        starts = tuple((i // VEC * SIDE * VEC + i % VEC, j * SIDE) for i, j in places)
        return Squares(down * VEC, across * VEC, starts, sum((_vector(sums, i, j) for i, j in places), ()))

    def gemm_portable(
        a: StridedArray, b: StridedArray, results: Results, partials: Partials, schedule: PlannedSchedule
    ) -> None:
        block.enter()
        # One more run in each row spreads a column over the banks.
        a_tiles = cuda.shared.array((2, depth, rows // VEC + 1, VEC), number, alignment=16)
        b_tiles = cuda.shared.array((2, depth, columns // VEC + 1, VEC), number, alignment=16)
        a_held, b_held = cuda.local.array((a_vectors, VEC), number), cuda.local.array((b_vectors, VEC), number)
        sums = cuda.local.array((my_rows, my_columns), number)
        # A warp is 4 x 8 threads, which reads the fewest distinct words. Masks show that no index is negative.
        warp, lane = cuda.threadIdx.x // 32 % 8, cuda.threadIdx.x % 32
        down, across = warp // 2 * 4 + lane // 16 * 2 + lane % 2, warp % 2 * 8 + lane // 2 % 8
        for task in schedule:
            for i in unrolled(my_rows):
                for j in unrolled(my_columns):
                    sums[i, j] = 0
            fetch_a(a_held, a[task.batch], task.k(0), task.row)
            fetch_b(b_held, b[task.batch], task.k(0), task.column)
            cuda.syncthreads()
            for step in range(task.steps):
                buffer = step % 2
                stash_a(a_tiles, buffer, a_held)
                stash_b(b_tiles, buffer, b_held)
                cuda.syncthreads()
                fetch_a(a_held, a[task.batch], task.k(step + 1), task.row)
                fetch_b(b_held, b[task.batch], task.k(step + 1), task.column)
                for k in unrolled(depth):
                    for i in unrolled(my_rows):
                        for j in unrolled(my_columns):
                            left = a_tiles[buffer, k, down + i // VEC * SIDE, i % VEC]
                            sums[i, j] += left * b_tiles[buffer, k, across + j // VEC * SIDE, j % VEC]
            if reduces:
                results.write(as_squares(sums, down, across), task)
                continue
            for i in unrolled(my_rows):
                for band in unrolled(my_columns // VEC):
                    values = _vector(sums, i, band * VEC)
                    vector = Subtile.vector(
                        (down + i // VEC * SIDE) * VEC + i % VEC, (across + band * SIDE) * VEC, values
                    )
                    if task.is_partial:
                        partials.write(vector, task.slot)
                    else:
                        results.write(vector, task)

    return Kernel(gemm_portable, block.plan, strided_parameters(plan))
