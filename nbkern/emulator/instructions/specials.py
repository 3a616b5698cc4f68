"""Special registers. Grids, clusters and blocks have one axis."""

from collections.abc import Callable

import numpy as np

from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP


def _lane(crew: Crew) -> np.ndarray:
    return crew.lane_numbers % WARP


_INDICES: dict[str, Callable[[Crew], np.ndarray | int]] = {
    "tid": lambda crew: crew.lane_numbers + crew.first_thread,
    "ctaid": lambda crew: crew.block.index,
    "clusterid": lambda crew: crew.cluster.index,
    "cluster_ctaid": lambda crew: crew.block.rank,
}
_COUNTS: dict[str, Callable[[Crew], np.ndarray | int]] = {
    "ntid": lambda crew: crew.grid.threads,
    "nctaid": lambda crew: crew.grid.blocks,
    "nclusterid": lambda crew: crew.grid.blocks // crew.cluster.size,
    "cluster_nctaid": lambda crew: crew.cluster.size,
}

SPECIALS: dict[str, Callable[[Crew], np.ndarray | int]] = {
    **{f"{name}.x": value for name, value in (_INDICES | _COUNTS).items()},
    **{f"{name}.{axis}": lambda crew: 0 for name in _INDICES for axis in "yz"},
    **{f"{name}.{axis}": lambda crew: 1 for name in _COUNTS for axis in "yz"},
    "cluster_ctarank": _INDICES["cluster_ctaid"],
    "cluster_nctarank": _COUNTS["cluster_nctaid"],
    "laneid": _lane,
    "warpid": lambda crew: (crew.lane_numbers + crew.first_thread) // WARP,
    "lanemask_eq": lambda crew: 1 << _lane(crew),
    "lanemask_lt": lambda crew: (1 << _lane(crew)) - 1,
    "lanemask_le": lambda crew: (2 << _lane(crew)) - 1,
    "lanemask_gt": lambda crew: -(2 << _lane(crew)),
    "lanemask_ge": lambda crew: -(1 << _lane(crew)),
    "smid": lambda crew: crew.block.index % crew.grid.sms,
    "nsmid": lambda crew: crew.grid.sms,
    "dynamic_smem_size": lambda crew: crew.grid.dynamic_shared_bytes,
    # An instruction takes a nanosecond, so a wait with a timeout of seconds is reported as the deadlock that it is.
    **dict.fromkeys(("clock", "clock64", "globaltimer", "globaltimer_lo"), lambda crew: crew.grid.time),
    "globaltimer_hi": lambda crew: crew.grid.time >> 32,
}
