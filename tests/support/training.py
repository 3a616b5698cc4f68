"""The operations that only the PyTorch adapter calls, by keywords and with no PyTorch."""

import numpy as np

from nbkern.ops.layers.hidden import hidden_and_sums, through_gate, through_hidden
from nbkern.ops.loss import cross_entropy, cross_entropy_gradients, cross_entropy_statistics
from nbkern.ops.rowwise.norm_gradients import norm_gradients


def rms_norm_gradients(grad, x, weight, stream=None):
    return norm_gradients(grad, x, weight, None, 1e-6, False, True, None, stream=stream)


def layer_norm_gradients(grad, x, weight, passing, stream=None):
    return norm_gradients(grad, x, weight, passing, 1e-6, True, True, np.float32, stream=stream)


def around_hidden(x, grad, gate_weight, up_weight, stream=None):
    """`x` stands for the next layer's gradient too, and `up_weight` for its weight."""
    hidden, sums = hidden_and_sums(x, (gate_weight,), None, "silu", False)
    return hidden, sums, *through_hidden(x, up_weight, (grad,), "silu", False)


def around_gate(x, grad, gate_weight, up_weight, stream=None):
    weights = gate_weight, up_weight
    hidden, *sums = hidden_and_sums(x, weights, None, "silu", False)
    return hidden, *through_gate(grad, x, weights, "silu", False), *through_hidden(x, up_weight, sums, "silu", False)


def hidden_reference(function, x, grad, gate_weight, up_weight):
    """What one of those two gives."""

    def silu(it):
        return it / (1 + np.exp(-it))

    def slope(it):
        return (1 + it - silu(it)) / (1 + np.exp(-it))

    gate, up = x @ gate_weight.T, x @ up_weight.T
    if function is around_hidden:
        return silu(gate), gate, silu(grad), up * slope(grad)
    hidden, slopes = silu(gate) * up, (slope(gate) * up, silu(gate))
    return hidden, *(grad * it for it in slopes), hidden, *(up * it for it in slopes)


def summed_loss(x, weight, targets, stream=None):
    return cross_entropy(x, weight, targets, None, -100, "sum", 0.0, None, False, stream=stream)


def statistics_of_shard(x, weight, targets, stream=None):
    """The weight holds the middle third of the classes."""
    keywords = -100, "none", 0.0, None, False, (), (weight.shape[0], 3 * weight.shape[0])
    return cross_entropy_statistics(x, weight, targets, None, *keywords, stream=stream)


def loss_gradients(x, weight, targets, grad, tops, inverses, stream=None):
    keywords = -100, "none", 0.0, None, False, (True, True, False)
    return cross_entropy_gradients(x, weight, targets, None, grad, tops, inverses, *keywords, stream=stream)
