"""cp.async, mbarriers, ldmatrix and mma.sync for a plain `@cuda.jit` kernel. They work in an `nbkern.kernel` too.

They name memory as `cuda.atomic` does, by one of Numba's arrays and an index or a tuple of indices. No bounds are
checked. Give shared arrays `alignment=16`. They need Ampere or later, unless they say otherwise.
"""

from __future__ import annotations

from typing import Any

from nbkern.compiler import Scalar, Value, bind, convert
from nbkern.compiler.numba_arrays import for_any_kernel, global_address, shared_address
from nbkern.plan.dtypes import DType, bfloat16, float16, float32, int32

__all__ = [
    "cp_async",
    "cp_async_commit",
    "cp_async_wait",
    "ldmatrix",
    "ldmatrix_transposed",
    "mbarrier_arrive",
    "mbarrier_arrive_on_copies",
    "mbarrier_init",
    "mbarrier_wait",
    "mma_bfloat16",
    "mma_float16",
]

_cp_async, _ldmatrix, _mbarrier, _mma = map(bind, ("cp_async", "ldmatrix", "mbarrier", "mma"))
Registers = tuple[Scalar, ...]


@for_any_kernel
def cp_async(shared: Any, shared_index: Any, source: Any, source_index: Any, valid_bytes: Scalar) -> None:
    """Starts copying 16 bytes from global to shared memory.

    Args:
        shared, shared_index: The target, aligned to 16 bytes.
        source, source_index: The source, aligned likewise.
        valid_bytes: How many bytes are read. The rest of the 16 are filled with zeros.
    """
    addresses = shared_address(shared, shared_index), global_address(source, source_index)
    _cp_async.copy(*addresses, convert(valid_bytes, int32), True)


@for_any_kernel
def cp_async_commit() -> None:
    """Makes one group of the copies that this thread has started since its last commit."""
    _cp_async.commit()


@for_any_kernel
def cp_async_wait(pending: int) -> None:
    """Waits for all of this thread's groups but the latest `pending`, a constant.

    Other threads see the copied bytes only after a barrier.
    """
    _cp_async.wait(pending=pending)


@for_any_kernel
def mbarrier_init(barriers: Any, index: Any, arrivals: Scalar) -> None:
    """Initialises `barriers[index]`, in a shared array of uint64, so that each phase takes `arrivals` arrivals.

    A barrier for the block must come before its first use.
    """
    _mbarrier.init(_barrier(barriers, index), convert(arrivals, int32))


@for_any_kernel
def mbarrier_arrive(barriers: Any, index: Any) -> None:
    """Arrives once at `barriers[index]`. Threads that see the phase end also see this thread's earlier writes."""
    _mbarrier.arrive(_barrier(barriers, index), True)


@for_any_kernel
def mbarrier_arrive_on_copies(barriers: Any, index: Any) -> None:
    """Arrives once at `barriers[index]`, as soon as this thread's `cp_async` copies so far have landed."""
    _cp_async.arrive_when_landed(_barrier(barriers, index))


@for_any_kernel
def mbarrier_wait(barriers: Any, index: Any, parity: Scalar) -> None:
    """Waits until the latest phase of this parity, 0 or 1, has ended. It needs Hopper or later.

    On a new barrier, parity 1 counts as ended.
    """
    _mbarrier.wait(_barrier(barriers, index), convert(parity, int32))


@for_any_kernel
def ldmatrix(shared: Any, index: Any) -> Registers:
    """A warp loads four 8 x 8 matrices of 16-bit elements from shared memory. It needs Turing or later.

    Args:
        shared, index: Lane l gives the start of row `l % 8` of matrix `l // 8`.

    Returns:
        A word for each matrix. In lane l it holds column `2 * (l % 4)` and the next, of row `l // 4`.
    """
    return _ldmatrix.load(shared_address(shared, index))


@for_any_kernel
def ldmatrix_transposed(shared: Any, index: Any) -> Registers:
    """As `ldmatrix`, with each matrix transposed."""
    return _ldmatrix.load_transposed(shared_address(shared, index))


@for_any_kernel
def mma_float16(a: Registers, b: Registers, sums: Registers) -> Registers:
    """A warp computes `sums + a @ b` in float16, with mma.sync's shape m16n8k16.

    Args:
        a, b: Four words and two, as `ldmatrix` gives them.
        sums: Four float32.

    Returns:
        Four float32. Lane l has column `2 * (l % 4)` and the next, of rows `l // 4` and `l // 4 + 8`.
    """
    return _multiply(a, b, sums, float16)


@for_any_kernel
def mma_bfloat16(a: Registers, b: Registers, sums: Registers) -> Registers:
    """As `mma_float16`, for bfloat16 operands."""
    return _multiply(a, b, sums, bfloat16)


def _barrier(barriers: Any, index: Any) -> Value:
    return shared_address(barriers, index, element_bits=64)


def _multiply(a: Registers, b: Registers, sums: Registers, dtype: DType) -> Registers:
    return _mma.multiply(tuple(convert(x, float32) for x in sums), a, b, depth=16, type=dtype)
