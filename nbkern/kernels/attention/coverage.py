"""Which rows a kernel writes under offsets that only the device knows. Bad ones may leave rows to no sequence."""

from nbkern.kernels.counts import Counts
from nbkern.tile import device_function, lane_index
from nbkern.tile.experimental import WARP, Scalar, any_lane


@device_function
def first_covered(offsets: Counts, sequences: int, rows: int) -> Scalar:
    """All rows from this one on are written. Good offsets start at 0 and never fall. Each warp reads them all."""
    first, falls = 0, False
    if offsets.is_given:
        first = offsets.read(0, 0, 0, rows)
        for at in range(lane_index(), sequences, WARP):
            falls |= offsets.read(at, 0, 0, rows) > offsets.read(at + 1, 0, 0, rows)
    return rows if any_lane(falls) else first
