"""Multiply NumPy matrices on the GPU, keep data there between products, and ask what ran."""

import numpy as np

import nbkern

rng = np.random.default_rng(0)
x = rng.standard_normal((256, 192)).astype(np.float16)
w0 = (rng.standard_normal((192, 384)) / 192**0.5).astype(np.float16)
w1 = (rng.standard_normal((128, 384)) / 384**0.5).astype(np.float16)

# NumPy in, NumPy out.
hidden = nbkern.matmul(x, w0)

# With data on the device, nothing crosses the bus between products. A transposed view is read where it lies.
x_there, w0_there, w1_there = map(nbkern.to_device, (x, w0, w1))
y = nbkern.to_host(nbkern.matmul(x_there @ w0_there, w1_there.T, dtype=np.float32))

expected = hidden.astype(np.float64) @ w1.T.astype(np.float64)
np.testing.assert_allclose(y, expected, atol=1e-4)
print(f"The largest error is {np.abs(y - expected).max():.1e}.")
print(nbkern.explain(nbkern.matmul, x, w0))
