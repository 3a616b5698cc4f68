"""A batch whose entries each have all the rows."""

from collections.abc import Callable
from typing import Any

from nbkern.tile import Tile
from nbkern.tile.experimental import (
    DirectWriter,
    DType,
    GlobalTiles,
    PlannedSchedule,
    StridedAccess,
    StridedArray,
    Tiling,
    TmaAccess,
    TmaWriter,
)


class EvenBatch:
    """Describes the schedule, and where results go. The other kinds of batch override what differs."""

    schedule: Callable[[Tiling], Any] = PlannedSchedule
    direct_writer: type = DirectWriter
    staging_writer: type = TmaWriter

    def target(self, dtype: DType) -> Any:
        """To which threads store from their registers."""
        return StridedArray.describe(StridedAccess(dtype))

    def staged_target(self, piece: Tile) -> Any:
        return GlobalTiles.describe(TmaAccess(piece))
