"""Waiting on an mbarrier: for ever, or, when debugging, until it is time to report a hang."""

from nbkern.compiler import Scalar, bind, debugging, hang_report, select, shared_memory, source_line, when
from nbkern.plan import hang
from nbkern.plan.block import WARP
from nbkern.tile.threads import cluster_index, cluster_rank, thread_index

_mbarrier, _memory, _thread = bind("mbarrier"), bind("memory"), bind("thread")


def wait_for_phase(barrier: Scalar, phase: Scalar, cluster: int) -> None:
    """Wait until a barrier's phase has ended. Phases count from 0, and -1 has always ended."""
    if not debugging():
        _mbarrier.wait(barrier, phase & 1)
        return
    report = hang_report.read()
    patience = select(_memory.load_relaxed(report) == 0, hang.PATIENCE_NS, hang.PATIENCE_AFTER_HANG_NS)
    with when(~_mbarrier.wait_at_most(barrier, phase & 1, patience)):
        claim = cluster_index(cluster) + 1
        holder = _memory.compare_and_swap(report, 0, claim)
        with when((holder == 0) | (holder == claim)):
            entry = 1 + (cluster_rank(cluster) * hang.WARPS + thread_index() // WARP) * hang.ENTRY_WORDS
            for index, word in enumerate((barrier - shared_memory() + 1, phase, source_line())):
                _memory.store_global(report + 4 * (entry + index), word, True, type="u32")
        _thread.leave()  # a trap would take the process's CUDA context with it
