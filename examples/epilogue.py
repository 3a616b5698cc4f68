"""Run your own Python functions inside the matrix product's kernel: after the sums, and before them."""

# ruff: noqa: ANN001, ANN201

import math

import numpy as np

import nbkern

rng = np.random.default_rng(0)
m, n, k = 96, 136, 64
a = rng.standard_normal((m, k)).astype(np.float16)
b = (rng.standard_normal((k, n)) / k**0.5).astype(np.float16)
product = a.astype(np.float64) @ b.astype(np.float64)


# An epilogue gets each unrounded sum. An operand's annotation says which of its elements comes with that sum.
@nbkern.epilogue
def scaled_relu(acc, shift: nbkern.PerColumn, gain: nbkern.PerRow, skip: nbkern.PerElement, floor: nbkern.Scalar):
    return max(acc + shift, floor) * gain + skip


shift, gain, skip = (rng.standard_normal(shape).astype(np.float16) for shape in (n, m, (m, n)))
for floor in (0.0, -0.5):  # a new value compiles nothing
    result = nbkern.matmul(a, b, epilogue=scaled_relu(shift=shift, gain=gain, skip=skip, floor=floor))
    np.testing.assert_allclose(result, np.maximum(product + shift, floor) * gain[:, None] + skip, 1e-3, 1e-4)


# It may branch, and give reductions. This is a cross-entropy loss whose logits never reach memory.
@nbkern.epilogue
def loss_terms(acc, label: nbkern.PerRow, column: nbkern.PerColumn) -> tuple[nbkern.RowSum, nbkern.RowSum]:
    logit = 30 * math.tanh(acc / 30)  # capped, so that exp cannot overflow
    return math.exp(logit), logit if column == label else 0


labels = rng.integers(n, size=m)
total, chosen = nbkern.matmul(a, b, epilogue=loss_terms(label=labels, column=np.arange(n)))
logits = 30 * np.tanh(product / 30)
expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(m), labels]
np.testing.assert_allclose(np.log(total) - chosen, expected, atol=1e-4)


# A prologue changes each element of `a` on its way to the tensor cores. Its result is rounded to a's type.
@nbkern.prologue
def clipped(x, limit: nbkern.PerColumn):
    return min(max(x, -limit), limit)


limit = rng.uniform(0.5, 2, k).astype(np.float16)
result = nbkern.matmul(a, b, prologue=clipped(limit=limit))
np.testing.assert_allclose(result, a.clip(-limit, limit).astype(np.float64) @ b.astype(np.float64), 1e-3, 1e-4)

print("Both epilogues and the prologue agree with NumPy in float64.")
print(nbkern.explain(nbkern.matmul, a, b, epilogue=scaled_relu(shift=shift, gain=gain, skip=skip, floor=0.0)))
