"""`nbkern.elementwise`, and what a DeviceArray computes with. Both take any framework's arrays.

Two kernels serve all of it. `mapping` plans the one that applies a function, copies or gathers, and `reductions` the
one that reduces. A ufunc is a plain function (`formulas`), like a user's.
"""

from nbkern.ops.arrays.contractions import einsum, tensordot
from nbkern.ops.arrays.copies import assign, astype, concatenate, take
from nbkern.ops.arrays.creation import empty, zeros
from nbkern.ops.arrays.mapping import clear, convert
from nbkern.ops.arrays.marked import elementwise
from nbkern.ops.arrays.protocols import FUNCTIONS, array_ufunc
from nbkern.ops.arrays.reductions import launch_reduction, reduce
from nbkern.ops.arrays.ufuncs import apply, power
from nbkern.ops.gemm import matmul
from nbkern.runtime.moving import pickled, to_host

__all__ = [
    "FUNCTIONS",
    "apply",
    "array_ufunc",
    "assign",
    "astype",
    "clear",
    "concatenate",
    "convert",
    "einsum",
    "elementwise",
    "empty",
    "launch_reduction",
    "matmul",
    "pickled",
    "power",
    "reduce",
    "take",
    "tensordot",
    "to_host",
    "zeros",
]
