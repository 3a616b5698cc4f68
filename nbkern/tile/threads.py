"""A thread's place in its warp, block, cluster and grid."""

from nbkern.compiler import Scalar, Value, bind, capability, invariant
from nbkern.plan.block import ANY_CLUSTER, WARP, WARPGROUP

_thread, _cluster, _wgmma = bind("thread"), bind("cluster"), bind("wgmma")

_LAST_BARRIER = 15


def thread_index() -> Value:
    """The thread's index in its block."""
    return _thread.special(register="tid.x")


def lane_index() -> Value:
    """The thread's index in its warp, from 0 to 31."""
    return thread_index() % WARP


@invariant
def warp_index() -> Value:
    """The warp's index in its block. ptxas knows that it is the same in all lanes."""
    return _thread.from_first_lane(thread_index() // WARP)


def block_index() -> Value:
    """The block's index in the grid, which has one axis."""
    return _thread.special(register="ctaid.x")


def block_count() -> Value:
    """The number of blocks in the grid."""
    return _thread.special(register="nctaid.x")


def cluster_rank(cluster: int) -> Scalar:
    """`cluster` is a block plan's, here and below."""
    return _cluster.rank() if cluster != 1 else 0


def cluster_blocks(cluster: int) -> Scalar:
    return _thread.special(register="cluster_nctarank") if cluster == ANY_CLUSTER else cluster


def cluster_index(cluster: int) -> Value:
    """In the grid."""
    return _thread.special(register="clusterid.x") if cluster == ANY_CLUSTER else block_index() // cluster


def cluster_count(cluster: int) -> Value:
    return _thread.special(register="nclusterid.x") if cluster == ANY_CLUSTER else block_count() // cluster


def elect_one() -> Value:
    """True in one lane of the warp, always the same."""
    return _thread.elect() if capability() >= (9, 0) else lane_index() == 0


def sync_warp() -> None:
    """A barrier for all lanes of the warp."""
    _thread.sync_warp()


def sync_warpgroup() -> None:
    """All its threads meet. Warpgroups take the block's barriers from the last, and roles from the first."""
    _thread.sync_warpgroup(_LAST_BARRIER - warp_index() // WARPGROUP)


def sync_block() -> None:
    """A barrier for all threads of the block, whatever their role."""
    _thread.sync_block()


def end_basic_block(number: int = 0) -> None:
    """ptxas moves no instruction across this point. It drops one that follows another of the same number."""
    _wgmma.end_basic_block(warp_index() < -number)


def any_lane(test: Scalar) -> Value:
    return _thread.any_lane(test)


def ballot(test: Scalar) -> Value:
    return _thread.ballot(test)
