"""Numbers the classes, and gives each row its target in 32 bits, for an epilogue to compare the two."""

from nbkern import tile
from nbkern.kernels.loss.plan import IGNORED, OUT_OF_RANGE, THREADS, Label
from nbkern.tile import int32, int64
from nbkern.tile.experimental import WARP, Kernel, as_kernel


def build(plan: Label) -> Kernel:
    Targets, Numbers = tile.Input(plan.targets, 1), tile.Output(int32, 1)

    @as_kernel(tile.Block(warps=THREADS // WARP))
    def label(
        targets: Targets, ignore_index: int64, first: int32, count: int32, labels: Numbers, classes: Numbers
    ) -> None:
        index = tile.block_index() * THREADS + tile.thread_index()
        classes[index], target = first + index, targets[index]
        if target == ignore_index:
            labels[index] = IGNORED
        else:
            labels[index] = int32(target) if 0 <= target < count else OUT_OF_RANGE

    return label
