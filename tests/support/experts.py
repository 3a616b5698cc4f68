"""A mixture of experts by its formula in float64."""

import ml_dtypes
import numpy as np

from support.checking import random_array


def random_layer(tokens, k, count, widths, dtype, seed=0):
    """x, experts, shares and the three weights. `widths` are the inputs, the hidden values and the outputs."""
    rng, (inputs, hidden, outputs) = np.random.default_rng(seed), widths
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    shapes = (hidden, inputs), (hidden, inputs), (outputs, hidden)
    weights = [(rng.standard_normal((count, *it)) / max(it[1], 1) ** 0.5).astype(dtype) for it in shapes]
    experts, shares = rng.integers(count, size=(*tokens, k), dtype=np.int32), rng.random((*tokens, k), np.float32)
    return [random_array(rng, (*tokens, inputs), dtype), experts, shares, *weights]


def assert_experts(out, x, experts, shares, *weights):
    """With SiLU. An expert that is out of range adds nothing."""
    eps = float(ml_dtypes.finfo(x.dtype).eps)
    x, gate_weight, up_weight, down_weight = (it.astype(np.float64) for it in (x, *weights))
    expected, squares = np.zeros((2, *x.shape[:-1], down_weight.shape[1]))
    for *token, slot in np.argwhere((experts >= 0) & (experts < len(gate_weight))):
        expert, share = experts[*token, slot], float(shares[*token, slot])
        gate = gate_weight[expert] @ x[*token]
        hidden = gate * (1 + np.tanh(gate / 2)) / 2 * (up_weight[expert] @ x[*token])
        expected[*token] += share * (down_weight[expert] @ hidden)
        squares[*token] += share**2 * (down_weight[expert] ** 2 @ hidden**2)
    # The hidden values and each expert's result are rounded, and their errors add as random ones do.
    bound = eps * (np.abs(expected) + (4 if eps > 1e-5 else 16) * np.sqrt(squares))
    assert out.shape == expected.shape
    assert not len(wrong := np.argwhere(~(np.abs(out.astype(np.float64) - expected) <= bound))), wrong[:8]
