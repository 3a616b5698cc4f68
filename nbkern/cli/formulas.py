"""What the demo's calls should give, in plain NumPy."""

import itertools
from typing import Any

import numpy as np

LEVELS = ((12, 17), (6, 9), (3, 5))
OFFSETS = (0, 100, 150)  # of the sequences that are packed end to end
PICKS = [[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]]  # each token's experts
_NUDGE = 1e-7  # of a location, for its derivative


def leaky_product(a: np.ndarray, b: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return (a @ b + shift) * np.where(a @ b + shift < 0, 0.1, 1)


def gated_product(x: np.ndarray, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return (x @ gate.T) / (1 + np.exp(-x @ gate.T)) * (x @ up.T)


def mixed_experts(x: np.ndarray, shares: np.ndarray, gate: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
    by_expert = np.stack([gated_product(x, *pair) @ last.T for *pair, last in zip(gate, up, down, strict=True)], 1)
    return np.einsum("tk,tko->to", shares, by_expert[np.arange(len(x))[:, None], PICKS])


def three_best(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return -np.sort(-a @ b)[:, :3], np.argsort(-a @ b)[:, :3]


def normalised_products(a: np.ndarray, b0: np.ndarray, gain: np.ndarray, beta: np.ndarray, b1: np.ndarray) -> Any:
    return layer_norm(a @ b0, gain, beta) @ b1


def convolved(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.tensordot(weight, _neighbours(x), ((1, 2, 3), (1, 4, 5))).swapaxes(0, 1)


def convolved_back(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return convolved(x, weight.swapaxes(0, 1)[..., ::-1, ::-1])


def convolution_gradients(grad: np.ndarray, x: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, ...]:
    return convolved_back(grad, weight), np.tensordot(grad, _neighbours(x), ((0, 2, 3),) * 2), grad.sum((0, 2, 3))


def _neighbours(x: np.ndarray) -> np.ndarray:
    """Each pixel's 3 x 3, on two more axes."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), axis=(2, 3))


def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float = 1e-6) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return rms_norm(x - x.mean(-1, keepdims=True), weight, 1e-5) + bias


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return _causal_weights(q, k) @ v


def causal_gradients(grad_out: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
    weights = _causal_weights(q, k)
    of_weights = grad_out @ v.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) / np.sqrt(q.shape[-1])
    return of_scores @ k, of_scores.mT @ q, weights.mT @ grad_out


def _causal_weights(q: np.ndarray, k: np.ndarray) -> np.ndarray:
    weights = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
    return weights / weights.sum(-1, keepdims=True)


def for_each_sequence(formula: Any, *packed: np.ndarray) -> np.ndarray:
    parts = (formula(*(x[start:end].swapaxes(0, 1) for x in packed)) for start, end in itertools.pairwise(OFFSETS))
    return np.concatenate(list(parts), axis=-2).swapaxes(-3, -2)


def weighted_samples(value: np.ndarray, locations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("bqhs,bshc->bqhc", _shares(locations, weights), value).reshape(*weights.shape[:2], -1)


def sampling_gradients(
    grad_out: np.ndarray, value: np.ndarray, locations: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    grad_out = grad_out.reshape(*weights.shape[:3], -1)
    of_pixels = np.einsum("bqhc,bshc->bqhs", grad_out, value)

    def of_weights(nudge: Any) -> np.ndarray:
        return np.einsum("bqhlps,bqhs->bqhlp", _nearness(locations + nudge), of_pixels)

    slopes = [weights * (of_weights(nudge) - of_weights(-nudge)) / (2 * _NUDGE) for nudge in _NUDGE * np.eye(2)]
    return np.einsum("bqhs,bqhc->bshc", _shares(locations, weights), grad_out), np.stack(slopes, -1), of_weights(0)


def _shares(locations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("bqhlps,bqhlp->bqhs", _nearness(locations), weights)


def _nearness(locations: np.ndarray) -> np.ndarray:
    """Of each sample to each pixel. Along each axis, it falls from 1 at the pixel's centre to 0 a pixel away."""
    parts = []
    for level, (height, width) in enumerate(LEVELS):
        x, y = np.moveaxis(locations[..., None, :] * (width, height) - 0.5, -1, 0)
        rows, columns = np.divmod(np.arange(height * width), width)
        is_own = np.arange(len(LEVELS))[:, None, None] == level
        parts.append(is_own * np.maximum(1 - abs(x - columns), 0) * np.maximum(1 - abs(y - rows), 0))
    return np.concatenate(parts, -1)
