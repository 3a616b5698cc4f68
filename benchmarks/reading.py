"""A plain read of memory, against which bandwidth is stated."""

from torch import Tensor

from benchmarks import harness, timing
from nbkern.ops.arrays.reductions import reduce


def _by_pytorch(x: Tensor, *_: Tensor, out: Tensor | None = None) -> Tensor:
    return x.amax()


def _by_nbkern(x: Tensor, *_: Tensor, out: Tensor | None = None) -> Tensor:
    return reduce("max", x)


def plain_read(x: Tensor) -> harness.Contender:
    """The quicker of two that find the largest element of their first input, which is like this one."""
    readers = {"PyTorch": _by_pytorch, "nbkern": _by_nbkern}
    return readers[timing.fastest(readers, ([x], x)) or "PyTorch"]
