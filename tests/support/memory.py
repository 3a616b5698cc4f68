"""How much memory this process holds."""

import ctypes
import gc
import mmap
import sys
from pathlib import Path

from cuda.bindings import driver as cu

from nbkern.runtime import emulated
from nbkern.runtime.devices import open_gpu
from nbkern.runtime.driver import check
from nbkern.runtime.streams import DEFAULT_STREAM


def bytes_in_use(device):
    """Of nbkern's own allocations on the device, so other processes do not count."""
    gc.collect()
    if device == "emulator":
        return sum(allocation.size for allocation in emulated._memory._allocations.values())
    gpu = open_gpu()
    with gpu.current():
        gpu._quarantine.release(DEFAULT_STREAM)
        check(cu.cuCtxSynchronize())
        used = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        return int(check(cu.cuMemPoolGetAttribute(gpu._memory.handle, used))) - gpu._spares.bytes


def python_blocks():
    gc.collect()
    return sys.getallocatedblocks()


def resident_bytes():
    """This counts what the driver and other native code hold, too."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
