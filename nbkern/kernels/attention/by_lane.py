"""For the slow routines that serve rare inputs: each lane makes one score, straight from global memory."""

from dataclasses import dataclass

from nbkern.tile import device_function, lane_index
from nbkern.tile.experimental import WARP, FragmentLayout, Scalar, StridedMatrix


@dataclass(frozen=True)
class OneRow(FragmentLayout):
    """Each lane holds one score."""

    row: Scalar = 0

    def thread_rows(self) -> list[Scalar]:
        return [self.row]

    def thread_column(self) -> Scalar:
        return lane_index()


def one_row(row: Scalar) -> OneRow:
    return OneRow(1, WARP, 1, 1, row=row)


@device_function
def dot(q: StridedMatrix, k: StridedMatrix, total: float) -> float:
    """Of their first rows."""
    for term in range(q.columns):
        total += q.load(0, term) * k.load(0, term)
    return total
