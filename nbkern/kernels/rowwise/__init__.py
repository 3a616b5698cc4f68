"""The norms, rope, sampling and a softmax. They are written as users' kernels are, in `nbkern.tile`.

`as_kernel` stands for `nbkern.kernel`, so that a planner launches them and a cached call imports no Numba.
"""
