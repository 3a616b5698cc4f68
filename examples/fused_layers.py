"""A small network in four calls, with its data on the device: a gated block, a normalised layer and a classifier."""

import numpy as np

import nbkern

rng = np.random.default_rng(0)
tokens, width, inner, classes = 96, 64, 136, 200


def weights(rows: int, columns: int) -> np.ndarray:
    return (rng.standard_normal((rows, columns)) / inner**0.5).astype(np.float16)


x = rng.standard_normal((tokens, width)).astype(np.float16)
gate, up, down = weights(inner, width), weights(inner, width), weights(width, inner)  # (out, in), as in PyTorch
first, second, head = weights(width, inner), weights(inner, width), weights(width, classes)  # (in, out)
bias, gamma, beta = (rng.standard_normal(size).astype(np.float32) for size in (width, inner, inner))

# Weights left on the host are uploaded by each call; a real model would move them once, as x is here.
x_there = nbkern.to_device(x)
y = nbkern.gated_linear(x_there, gate, up)
y = nbkern.linear(y, down, bias, residual=x_there)
y = nbkern.gemm_layernorm_gemm(y, first, gamma, beta, second)
probabilities = nbkern.to_host(nbkern.gemm_softmax(y, head, scale=0.5))

wide = x.astype(np.float64)
gated = (wide @ gate.T) / (1 + np.exp(-wide @ gate.T)) * (wide @ up.T)
hidden = (gated @ down.T + bias + wide) @ first
normalised = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-5) * gamma + beta
expected = np.exp(0.5 * normalised @ second @ head)
expected /= expected.sum(1, keepdims=True)
np.testing.assert_allclose(probabilities, expected, rtol=5e-3)

print(f"The probabilities {probabilities.shape} agree with NumPy in float64.")
print(nbkern.explain(nbkern.gemm_layernorm_gemm, x, first, gamma, beta, second))
