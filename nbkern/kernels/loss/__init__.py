"""The small kernels around the products of `linear_cross_entropy`."""
