"""The parameters of the deformable attention kernels."""

from typing import Any

from nbkern.kernels.deformable.levels import Pyramid
from nbkern.kernels.deformable.samples import Points
from nbkern.kernels.deformable.teams import Teams
from nbkern.plan.deformable import Sampling
from nbkern.tile.experimental import StridedAccess, StridedArray


def parameters(plan: Sampling, *arrays: str) -> dict[str, Any]:
    """`arrays` are the names of those that have the values' dtype."""
    described = dict.fromkeys(arrays, StridedArray.describe(StridedAccess(plan.dtype)))
    return described | {"points": Points.describe(plan), "pyramid": Pyramid(), "teams": Teams(plan)}
