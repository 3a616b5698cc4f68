"""An operation of your own, made as the built-in ones are, from the experimental modules. Needs Hopper, or no GPU.

It adds two ideas to a GEMM like tutorial 4's. Stream-K shares the last wave's steps among all the SMs, and a second
kernel adds up their sums. And a finished tile stays in registers, to leave in pieces while the next is multiplied.
A planner on the host checks the arrays, picks the launches and fills each kernel's parameters.
"""

from typing import Any

import numpy as np

import nbkern
from nbkern import experimental as host
from nbkern import tile
from nbkern.tile import experimental as low

M, N, K, RUN = 128, 192, 64, 2  # a tile, and the neighbours that one thread adds up
TILING = low.Tiling(M, N, K)
A, B = low.TmaAccess(tile.Tile(M, K, tile.float16)), low.TmaAccess(tile.Tile(K, N, tile.float16))
C = low.TmaAccess(low.store_piece(N, tile.float16))
SHARED = {"partials": low.Partials(TILING, tile.float32), "schedule": low.PlannedSchedule(TILING)}


def build_product(stages: int) -> low.Kernel:
    roles = low.RolePlan("consumer", 8, registers=224), low.RolePlan("producer", 4, registers=56)
    pipeline = low.PipelinePlan("ring", stages, (("a", A.tile), ("b", B.tile)), consumer_warps=8)
    staging = low.ScratchPlan("staging", C.tile, count=16)
    block = low.PlannedBlock(low.BlockPlan(roles, (pipeline,), (staging,), overlaps_previous=True))
    producer, consumer, ring = block.role("producer"), block.role("consumer"), block.pipeline("ring")
    mma = tile.Wgmma(M, N, warpgroups=2)
    writer = low.TmaWriter(mma.layout, block.scratch("staging"), warps=8, defers=True)

    def product(
        a: low.GlobalTiles,
        b: low.GlobalTiles,
        c: low.GlobalTiles,
        partials: low.Partials,
        schedule: low.PlannedSchedule,
    ) -> None:
        block.enter(a, b, c)
        if producer.is_mine:
            producer.enter()
            if producer.is_leader:
                for task in schedule:
                    for step in range(task.steps):
                        empty = ring.acquire()
                        empty.a.load(a, task.batch, task.row, task.k(step))
                        empty.b.load(b, task.batch, task.k(step), task.column)
                        empty.commit()
        else:
            consumer.enter()
            held = writer.hold_nothing(c)
            for task in schedule:
                pending = mma.start(ring)
                for _ in range(task.steps):
                    stage = ring.wait()
                    pending = mma.issue(stage.a, stage.b, pending, release=stage)
                    held = held.write_piece()
                held = held.write_rest()
                sums = pending.wait()
                if task.is_partial:
                    partials.write(sums, task.slot)
                else:
                    held = writer.hold(sums, c, task)
            held.write_rest()
            writer.close()

    arrays = {name: low.GlobalTiles.describe(access) for name, access in {"a": A, "b": B, "c": C}.items()}
    return low.Kernel(product, block.plan, arrays | SHARED)


def build_total(dtype: low.DType) -> low.Kernel:
    block = low.PlannedBlock(low.BlockPlan.uniform(threads=N // RUN, resident_blocks=1))

    def total(c: low.StridedArray, partials: low.Partials, schedule: low.PlannedSchedule) -> None:
        """A block for each row of each tile that was shared."""
        block.enter()
        place, first, last = schedule.shared_tile(tile.block_index() // M)
        row, column = tile.block_index() % M, tile.thread_index() * RUN
        sums = partials.read(first, row, column, RUN, True)
        for slot in range(first + 1, last + 1):
            sums = plus(sums, partials.read(slot, row, column, RUN, True))
        c[place.batch].store_run(place.row + row, place.column + column, sums)

    return low.Kernel(total, block.plan, {"c": low.StridedArray.describe(low.StridedAccess(dtype)), **SHARED})


def plus(these: tuple, those: tuple) -> tuple:
    return tuple(this + that for this, that in zip(these, those, strict=True))


def plan(request: host.Request) -> host.Program:
    """It sees layouts and no addresses, so its program serves every later call with the same layouts."""
    a, b = request.inputs
    if not (a.dtype == b.dtype == tile.float16):
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}; both must be float16.")
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and a.size and b.size):
        raise ValueError(f"a has shape {a.shape} and b {b.shape}; they must be (m, k) and (k, n), and not empty.")
    shape, steps = (a.shape[0], b.shape[1]), low.ceil_div(a.shape[1], K)
    program = host.ProgramBuilder(request, host.Layout.contiguous(shape, tile.float16))
    a, b = (
        x if host.aligned_major(x, "row") else host.repacked(program, x, x.dtype, "row", "repack an operand")
        for x in program.inputs
    )
    is_direct = host.suits_tma_stores(program.result) and not request.out_overlaps_input
    c = program.result if is_direct else program.matrices(shape, tile.float16)
    division = host.Division.stream_k(TILING.count(shape), steps, workers=request.card.sms)
    partials = {"pointer": program.buffer(division.partial_slots * M * N * tile.float32.itemsize)}
    shared = {"partials": partials, "schedule": division.argument(TILING, shape)}
    arrays = {"a": A.argument(a), "b": B.argument(b), "c": C.argument(c)}
    work = host.Work(tensor_multiply_adds=division.patches * steps * M * N * K)  # for the emulator's time limit
    program.launch(build_product, 4, division.workers, arrays | shared, "multiply", work)
    if rows := division.shared_patches * M:
        program.launch(build_total, c.dtype, rows, {"c": host.strided(c), **shared}, "add the parts", host.Work())
    if c is not program.result:
        host.copy(program, c, program.result, "copy the product to its place")
    return program.finish("sm90")


MATMUL = host.Operation("matmul", ("a", "b"), plan)


def matmul(a: Any, b: Any, out: Any = None, stream: Any = None) -> Any:
    return host.run(MATMUL, (a, b), out, stream=stream)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((600, 200), (200, 184)))
    with nbkern.options(sms=2):  # each takes two of the five tiles, and half of the last
        np.testing.assert_allclose(matmul(a, b), a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)
        print("The product agrees with NumPy.")
        print(nbkern.explain(matmul, a, b))
