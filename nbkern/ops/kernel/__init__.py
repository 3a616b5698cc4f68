"""`nbkern.kernel`: a user's own kernel, launched as the operations are."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from nbkern.launch.cache.snapshot import Snapshot
from nbkern.launch.entry import Operation, run
from nbkern.launch.packing import MAX_BLOCKS
from nbkern.ops.functions.versions import Fresh
from nbkern.ops.kernel.planner import BLOCKS, operation_of
from nbkern.ops.kernel.signature import KernelSignature
from nbkern.plan.block import BlockPlan
from nbkern.runtime.opaque import opaque


def kernel(block: Any) -> Callable[[Callable[..., None]], LaunchableKernel]:
    """Makes a decorator that compiles a function as a kernel. See `docs/kernels.md`.

    Each of the function's parameters is annotated with a `tile.Input`, `Output`, `InputTiles`, `InputImages`,
    `OutputTiles` or `Schedule` or, for a number, with a dtype.

    `function[blocks](*arguments, stream=None)` queues the kernel on a grid of one axis, and returns nothing. With a
    `Schedule`, `[blocks]` may be left out, and the kernel then gets as many blocks as the GPU holds at once.

    - The arrays may be of any framework and have any strides, but cannot be lists. Host arrays go to the device whole,
      outputs too, and outputs are downloaded again.
    - An input that overlaps an output is copied first, so inputs are read as they were before the launch. Two outputs
      that share an element are refused.
    - A kernel that needs what the card lacks raises an `nbkern.Error` that names it.
    - The emulator's time limit counts only the arrays' bytes.

    Args:
        block: An `nbkern.tile.Block`.
    """
    if not isinstance(getattr(block, "_plan", None), BlockPlan):
        raise TypeError(
            f"block is {block!r}; write @nbkern.kernel(tile.Block(warps=4)), with `from nbkern import tile`."
        )
    return functools.partial(LaunchableKernel, block)


class LaunchableKernel:
    """Call it as `kernel[blocks](*arguments, stream=None)`. It fills its outputs, and returns nothing."""

    @opaque
    def __init__(self, block: Any, function: Callable[..., None]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"@nbkern.kernel takes a plain function, with no other decorator, not {function!r}.")
        self._block, self._signature = block, KernelSignature(function, block._plan)
        self._operation = Fresh(function, self._new_operation)
        functools.update_wrapper(self, function)

    def __repr__(self) -> str:
        return f"<kernel {self._signature.name}>"

    @opaque
    def __getitem__(self, blocks: int) -> Callable[..., None]:
        if isinstance(blocks, bool) or not hasattr(blocks, "__index__"):
            raise TypeError(
                f"blocks is {blocks!r}; write {self._signature.name}[count](..., stream=stream) with an integer. "
                "The grid has one axis, and the threads of a block come from its tile.Block."
            )
        count, cluster = operator.index(blocks), self._signature.block.cluster
        if not 0 <= count <= MAX_BLOCKS or count % cluster:
            raise ValueError(f"blocks is {count}; it must be from 0 to {MAX_BLOCKS:,}, in whole clusters of {cluster}.")
        return functools.partial(self._launch, count)

    @opaque
    def __call__(self, /, *arguments: Any, stream: Any = None, **keywords: Any) -> None:
        if not self._signature.has_schedule:
            name = self._signature.name
            raise TypeError(f"{name} has no schedule to choose its number of blocks; write {name}[blocks](...).")
        self._launch(None, *arguments, stream=stream, **keywords)

    @opaque
    def _launch(self, blocks: int | None, /, *arguments: Any, stream: Any = None, **keywords: Any) -> None:
        arrays, scalars = self._signature.sort(arguments, keywords)
        scalars[BLOCKS] = blocks
        run(self._operation.current(), arrays, None, (), stream, None, scalars)

    def _new_operation(self, snapshot: Snapshot) -> Operation:
        if any(map(self._block._is_foreign, snapshot.variables)):
            raise ValueError(
                f"{self._signature.name} uses a tile.Block, or a part of one, other than the one that it was declared "
                "with. After changing a block, define the kernel again."
            )
        return operation_of(self._signature)
