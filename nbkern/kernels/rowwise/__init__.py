"""The norms, rope and sampling. They are written as users' kernels are, in `nbkern.tile`."""
