"""The kernels that `gemm_topk` runs beside its products.

`select` finds the best groups of columns and later the best scores, with `shortlist` to spare it most rounds from k =
20 on. `enlist` and `deal` sort the rows by group, for the second product's `schedule`.
"""
