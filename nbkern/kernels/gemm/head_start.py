"""Brings a block's first tiles into L2 while the stream's previous kernel still runs.

That kernel may be writing them. Its writes land in L2, so the loads that follow the wait still see those. Fetching
further steps delays the first loads, and is slower.
"""

from typing import Any

from nbkern.kernels.gemm.operands.complex_numbers import ComplexTiles
from nbkern.tile.experimental import GlobalTiles, MulticastTiles, PlannedSchedule


def take_head_start(a: Any, b: Any, schedule: Any) -> None:
    """By one thread. Other schedules and sources read memory to find their tiles, or find them otherwise."""
    if isinstance(schedule, PlannedSchedule):
        task = schedule.cursor().item
        for source, corner in ((a, (task.row, task.k(0))), (b, (task.k(0), task.column))):
            if type(source) in (GlobalTiles, MulticastTiles, ComplexTiles):
                source.prefetch_tile(task.batch, *corner)
