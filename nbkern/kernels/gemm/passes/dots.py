"""Products too small or thin for a tile: each element is a dot product, shared by some lanes of a warp."""

from numba import cuda

from nbkern.kernels.gemm.passes.plan import Dots
from nbkern.tile import convert, int32, unrolled
from nbkern.tile.experimental import (
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    PlannedBlock,
    StridedArray,
    exchange,
    sum_dtype,
    unravel,
)

IN_FLIGHT = Dots.IN_FLIGHT


def build(plan: Dots) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=4))
    number, threads = sum_dtype(plan.dtype), plan.THREADS

    def dots(
        a: StridedArray,
        b: StridedArray,
        c: StridedArray,
        count: int,
        shape: tuple[Divisor, ...],
        lanes: Divisor,
        terms: int,
        part_pitch: int,
    ) -> None:
        block.enter()
        index, lane = lanes.divide(cuda.blockIdx.x * threads + cuda.threadIdx.x)
        place = unravel(min(index, count - 1), shape)  # spare lanes repeat the last, to be there for the exchange
        column, row, batch = place[0], place[1], place[2:]
        first = batch[-1] * part_pitch + lane
        left, right = a[batch].moved(row, first), b[batch].moved(first, column)
        total = convert(0, number)
        for _ in range(0, terms, IN_FLIGHT * lanes.value):
            part = convert(0, number)  # a long sum's error grows with the number of its additions
            for _ in unrolled(IN_FLIGHT):
                term = convert(left.load(0, 0), number)
                part += term * convert(right.load(0, 0), number) if plan.has_b else term
                left, right = left.moved(0, lanes.value), right.moved(lanes.value, 0)
            total += part
        distance = lanes.value // 2
        while distance > 0:
            total += exchange(total, distance)
            distance //= 2
        if lane == 0 and index < count:
            c[batch].store(row, column, total)

    operand, result = (StridedArray.describe(plan.access(dtype)) for dtype in (plan.dtype, plan.result_dtype))
    counts = {name: Parameter(int32) for name in ("count", "terms", "part_pitch")}
    divisors = {"shape": (Divisor(),) * (plan.AXES - 1), "lanes": Divisor()}
    return Kernel(dots, block.plan, {"a": operand, "b": operand, "c": result, **counts, **divisors})
