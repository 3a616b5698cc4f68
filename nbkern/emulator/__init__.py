"""Runs PTX on the CPU, and turns hangs and races into reports. It knows no kernel.

Its numbers:

- Integer, comparison and conversion instructions, and arithmetic with a rounding mode, give the bits that the PTX ISA
  defines, with `.ftz`, `.sat` and canonical NaNs. `mul` and `add` with no mode round twice, though ptxas may fuse them.
- `.approx` and `div.full` are off by up to the ISA's bound, in a way that the seed and the operands fix.
- Each wgmma or mma.sync sums in float64 and rounds once. Tensor cores truncate as they add, so the tests allow (K + 2)
  * eps * (|a| |b| + |c|) for an instruction of depth K. FP8 wgmma's sum is cut to 14 bits, roughly as Hopper's is.
- Sparse metadata that does not name two places in order is a fault.

The edges of its checks:

- Release, acquire and fences through global memory count towards happens-before, but scopes such as `.cta` are not
  checked. Threads may store the same value to the same place.
- A wait or fence by one thread counts for its whole warp, and one warp's `wgmma.wait_group` for its warpgroup.
- Reads that come before a wgmma with `a` or metadata in registers count as done, and need no proxy fence.
- A `mov` between registers is only a rename, as it is to ptxas, so it may touch a wgmma's sums.
- Shuffles and votes that meet from different instructions are reported as a deadlock.
- Registers do not limit how many blocks are resident, `griddepcontrol` does nothing, and the clocks advance a
  nanosecond for each instruction.
"""

from nbkern.emulator.faults import Fault, TooMuchWork, UnsupportedPtx
from nbkern.emulator.memory import Memory
from nbkern.emulator.module import Module
from nbkern.emulator.tensor_map import encode_tensor_map
from nbkern.emulator.workload import check_time_limit, estimate_seconds

__all__ = [
    "Fault",
    "Memory",
    "Module",
    "TooMuchWork",
    "UnsupportedPtx",
    "check_time_limit",
    "encode_tensor_map",
    "estimate_seconds",
]
