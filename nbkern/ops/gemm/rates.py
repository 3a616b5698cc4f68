"""The fitted numbers of the cost model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """`python -m benchmarks.tune` fits them to Hopper cards. They rank kernels; they are not a card's limits."""

    # For each SM and cycle
    shared_bytes: float = 289
    l2_bytes: float = 389  # when all SMs read at once, many of them the same lines
    memory_bytes: float = 16
    store_bytes: float = 77.6
    zeroed_bytes: float = 68.1  # that TMA fills in beyond an edge
    partial_bytes: float = 63.2  # of partial sums, as a block writes them
    combine_bytes: float = 10.2  # of partial sums, as a second kernel reads them
    cluster_bytes: float = 12  # of partial sums that a cluster's blocks read from each other
    instructions: float = 125  # of a light epilogue
    lone_instructions: float = 85.6  # the same, by one warpgroup

    # Cycles
    latency: float = 2280  # of a load
    launch: float = 3390  # to start and end
    cluster_launch: float = 109  # more, with clusters
    overlapped_launch: float = 961  # less, where the next kernel's blocks can start beside these
    extra_launch: float = 3410  # for a pass before or after the product
    combine_launch: float = 2550
    combine_wait: float = 411  # for each further round of its loads
    cluster_sum: float = 1500  # for the barriers and a first read, where a cluster splits K
    task: float = 767  # to pass from one tile to the next
    hidden_task: float = 434  # the same, with ping-pong
    direct_store: float = 1.71  # for each 32 elements stored one by one
    request: float = 1.03  # of TMA, for each line of L2 that it asks for
    arrival: float = 6.88  # of a warp that releases a stage to a block
    box: float = 34  # of TMA
    turned_combine: float = 0.409  # more for each element, where the result lies by columns

    # Bytes that count beside those moved
    request_bytes: float = 578  # in L2
    sector_bytes: float = 460  # in L2, for a piece of a line that starts inside a sector
    run_bytes: float = 1.83  # in memory, for each run of adjacent bytes that a step reads
    edge_bytes: float = 56.7  # in memory, for each run that a cluster writes, if that starts inside a sector

    # Factors and surcharges
    lockstep: float = 0.0175  # on latency, for each further block of a cluster
    filling: float = 3.05  # steps' loads that TMA issues before the first product
    unmerged: float = 0.162  # on L2, for stream-K, whose blocks do not ask for the same lines at the same time
    rereading: float = 0.16  # on memory, for an operand that several clusters read
    lone_rereading: float = 0.04  # the same for blocks in no cluster, whose neighbours ask for it with them
    thin_pieces: float = 1.43  # on stores, for pieces under 128 bytes wide
    column_pieces: float = 4.34  # on stores, for pieces that lie by columns
    split_sectors: float = 2.29  # on stores, for rows that start inside a sector
    undeferred: float = 1  # of a store that shows between tiles
    throttling: float = 0.0837  # on arithmetic, since the clock drops with the power drawn

    # Exponents: how nearly the slowest of several things alone decides
    sharpness: float = 5.4  # within an SM
    overlap: float = 3.15  # between the SMs and memory


RATES = Rates()
