"""The operations that only the PyTorch adapter calls, by keywords and with no PyTorch."""

from nbkern.ops.loss import cross_entropy, cross_entropy_gradients
from nbkern.ops.rowwise.norm_gradients import norm_gradients


def rms_norm_gradients(grad, x, weight, stream=None):
    return norm_gradients(grad, x, weight, None, 1e-6, False, True, None, stream=stream)


def summed_loss(x, weight, targets, stream=None):
    return cross_entropy(x, weight, targets, None, -100, "sum", 0.0, None, False, stream=stream)


def loss_gradients(x, weight, targets, grad, tops, inverses, stream=None):
    keywords = -100, "none", 0.0, None, False, (True, True, False)
    return cross_entropy_gradients(x, weight, targets, None, grad, tops, inverses, *keywords, stream=stream)
