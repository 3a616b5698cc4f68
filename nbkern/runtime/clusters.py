"""How many clusters a GPU holds at once. That follows from its GPCs, which differ even between cards of one model."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cuda.bindings import driver as cu

from nbkern import sources
from nbkern.plan.block import WARP
from nbkern.runtime.devices import open_gpu
from nbkern.runtime.driver import check, outside_capture
from nbkern.runtime.gpu_launcher import cluster_attribute


@dataclass(frozen=True)
class DriverClusters:
    """The driver is asked when a plan first needs a count, so that other calls do not pay for it."""

    ordinal: int

    def count(self, blocks: int, per_sm: int) -> int:
        return _count(self.ordinal, blocks, per_sm)


@functools.cache
def _count(ordinal: int, blocks: int, per_sm: int) -> int:
    """Of an empty kernel, with so much shared memory that `per_sm` of its blocks fill an SM."""
    gpu = open_gpu(ordinal)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = WARP, 1, 1
    config.sharedMemBytes = gpu.card.shared_for_each_of(per_sm) // 128 * 128  # it is dealt out in such units
    config.attrs, config.numAttrs = [cluster_attribute(blocks)], 1
    with gpu.current(), outside_capture():
        return int(check(cu.cuOccupancyMaxActiveClusters(_empty_kernel(ordinal), config)))


@functools.cache
def _empty_kernel(ordinal: int) -> object:
    module = check(cu.cuModuleLoadData((sources.ptx_folder() / "empty.ptx").read_bytes() + b"\0"))
    function = check(cu.cuModuleGetFunction(module, b"empty"))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cu.cuFuncSetAttribute(function, limit, open_gpu(ordinal).card.shared_per_block))
    return function
