"""A matrix for each entry of a list, which threads copy by its own strides."""

from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.listed import ListedMatrices
from nbkern.tile.experimental import StridedAccess


class ListedLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> ListedMatrices:
        return ListedMatrices.describe(StridedAccess(plan.load(side).source_dtype))
