"""Transposes matrices of bytes. A thread turns a square of them in its registers, so every access is 16 bytes."""

from numba import cuda

from nbkern.kernels.repack.plan import Transpose
from nbkern.tile.experimental import (
    BlockPlan,
    Divisor,
    Kernel,
    PlannedBlock,
    StridedArray,
    StridedMatrix,
    Value,
    bind,
    unravel,
)

_integer = bind("integer")
SIDE, ACROSS, DOWN = Transpose.SIDE, Transpose.ACROSS, Transpose.DOWN


def _turned(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Four bytes of each of four rows, as those of four columns."""
    pick = _integer.pick_bytes
    halves = [(pick(a, b, order=order), pick(c, d, order=order)) for order in (0x5140, 0x7362)]
    return [pick(top, bottom, order=order) for top, bottom in halves for order in (0x5410, 0x7632)]


def _move_square(source: StridedMatrix, target: StridedMatrix) -> None:
    rows = [source.load_words(row, 0, SIDE) for row in range(SIDE)]
    for word, strip in enumerate(zip(*rows, strict=True)):
        quarters = [_turned(*strip[row : row + 4]) for row in range(0, SIDE, 4)]
        for column, words in enumerate(zip(*quarters, strict=True), 4 * word):
            target.store_words(column, 0, words)


def build(plan: Transpose) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(ACROSS * DOWN, resident_blocks=4))

    def transpose(source: StridedArray, target: StridedArray, tiles: tuple[Divisor, ...]) -> None:
        block.enter()
        place = unravel(cuda.blockIdx.x, tiles)
        row = (place[1] * DOWN + cuda.threadIdx.x // ACROSS) * SIDE
        column, batch = (place[0] * ACROSS + cuda.threadIdx.x % ACROSS) * SIDE, place[2:]
        if source[batch].contains(row, column):
            _move_square(source[batch].moved(row, column), target[batch].moved(column, row))

    array = StridedArray.describe(plan.access)
    tiles = (Divisor(),) * (plan.access.batch_axes + 1)
    return Kernel(transpose, block.plan, {"source": array, "target": array, "tiles": tiles})
