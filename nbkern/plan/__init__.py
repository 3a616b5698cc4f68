"""Plain host values that describe kernels and calls. Nothing here imports Numba or touches a device."""
