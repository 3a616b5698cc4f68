"""The parameters of the deformable attention kernels."""

from typing import Any

from nbkern.kernels.deformable.levels import Pyramid
from nbkern.kernels.deformable.plan import Sampling
from nbkern.kernels.deformable.samples import Points, RaggedPoints
from nbkern.kernels.deformable.spans import Starts
from nbkern.kernels.deformable.teams import Teams
from nbkern.tile.experimental import StridedAccess, StridedArray


def parameters(plan: Sampling, *arrays: str) -> dict[str, Any]:
    """`arrays` are the names of those that have the values' dtype."""
    described = dict.fromkeys(arrays, StridedArray.describe(StridedAccess(plan.dtype)))
    points = Points.describe(plan)
    if plan.is_ragged:
        points = RaggedPoints(points.round, points.locations, points.weights, Starts())
    return described | {"points": points, "pyramid": Pyramid(), "teams": Teams(plan)}
