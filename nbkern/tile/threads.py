"""A thread's place in its warp, block, cluster and grid."""

from nbkern.compiler import Scalar, Value, bind, invariant
from nbkern.plan.block import WARP

_thread, _cluster, _wgmma = bind("thread"), bind("cluster"), bind("wgmma")


def thread_index() -> Value:
    return _thread.special(register="tid.x")


def lane_index() -> Value:
    return thread_index() % WARP


@invariant
def warp_index() -> Value:
    return _thread.from_first_lane(thread_index() // WARP)


def block_index() -> Value:
    return _thread.special(register="ctaid.x")


def block_count() -> Value:
    return _thread.special(register="nctaid.x")


def cluster_rank(cluster: int) -> Scalar:
    return _cluster.rank() if cluster > 1 else 0


def elect_one() -> Value:
    """True in one lane of the warp, always the same."""
    return _thread.elect()


def sync_warp() -> None:
    _thread.sync_warp()


def sync_block() -> None:
    _thread.sync_block()


def end_basic_block(number: int = 0) -> None:
    """ptxas moves no instruction across this point. It drops one that follows another of the same number."""
    _wgmma.end_basic_block(warp_index() < -number)


def any_lane(test: Scalar) -> Value:
    return _thread.any_lane(test)


def ballot(test: Scalar) -> Value:
    return _thread.ballot(test)
