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


def kept_and_gradients(grad, x, experts, shares, *weights):
    """With SiLU, for matrices of tokens: what the forward pass keeps, and the five gradients."""
    (count, outputs, width), k, dtype = weights[2].shape, experts.shape[1], x.dtype
    grad, x, *weights = (it.astype(np.float64) for it in (grad, x, *weights))
    sizes = -(-np.bincount(experts[(experts >= 0) & (experts < count)], minlength=count) // 64) * 64
    starts, rows = np.cumsum([0, *sizes]), (experts.size + 63 * count) // 64 * 64
    hidden, by_pick, picks = np.zeros((rows, 3 * width)), np.zeros((rows, outputs)), np.full(rows, -1)
    gradients = [np.zeros(it.shape) for it in (x, shares, *weights)]
    grad_x, grad_shares, grad_gates, grad_ups, grad_downs = gradients
    for expert, (gate_weight, up_weight, down_weight) in enumerate(zip(*weights, strict=True)):
        tokens, slots = np.nonzero(experts == expert)
        own, span = tokens * k + slots, slice(starts[expert], starts[expert] + len(tokens))
        gate, up = x[tokens] @ gate_weight.T, x[tokens] @ up_weight.T
        shared = grad[tokens] * shares[tokens, slots, None]
        sigmoid = (1 + np.tanh(gate / 2)) / 2
        *slopes, values = sigmoid * (1 + gate * (1 - sigmoid)) * up, gate * sigmoid, gate * sigmoid * up
        hidden[span], by_pick[own], picks[span] = np.hstack([*slopes, values]), values @ down_weight.T, own
        grad_gate, grad_up = (shared @ down_weight * it for it in slopes)
        np.add.at(grad_x, tokens, grad_gate @ gate_weight + grad_up @ up_weight)
        grad_shares[tokens, slots] = (grad[tokens] * by_pick[own]).sum(1)
        grad_gates[expert], grad_ups[expert] = grad_gate.T @ x[tokens], grad_up.T @ x[tokens]
        grad_downs[expert] = shared.T @ values
    order = np.concatenate([sizes, starts, picks // k, picks]).astype(np.int32)
    return (hidden.astype(dtype), by_pick.astype(dtype), order), gradients


def assert_gradients(got, expected, dtype):
    """Within a few roundings of each one's largest element."""
    for it, right in zip(got, expected, strict=True):
        bound = 3 * float(ml_dtypes.finfo(dtype).eps) * np.abs(right).max()
        np.testing.assert_allclose(it.astype(np.float64), right, rtol=0, atol=bound, equal_nan=False)
