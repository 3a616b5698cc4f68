"""Products of Dask arrays. Each function builds a graph, whose tasks call its public namesake on chunks."""

from nbkern.ops.lazy.contractions import einsum
from nbkern.ops.lazy.products import linear, matmul
from nbkern.ops.lazy.topk import gemm_topk

__all__ = ["einsum", "gemm_topk", "linear", "matmul"]
