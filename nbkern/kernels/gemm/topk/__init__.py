"""The kernels that `gemm_topk` runs beside its products."""
