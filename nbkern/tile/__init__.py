"""What kernels are written in.

A kernel owns its loops. This package owns addresses, phases, byte counts, arrival counts and barrier numbers.
"""
