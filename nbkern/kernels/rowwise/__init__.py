"""The norms, rope, sampling and a softmax. They are written as users' kernels are, in `nbkern.tile`."""
