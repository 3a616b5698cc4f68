"""Deformable attention and its gradients by their formulas in float64, with what a kernel may differ by."""

import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Problem:
    value: np.ndarray
    levels: tuple[tuple[int, int], ...]
    locations: np.ndarray
    weights: np.ndarray
    grad_out: np.ndarray

    def __str__(self):
        arrays = (f"{name} {x.dtype} {x.shape}" for name, x in vars(self).items() if name != "levels")
        return f"levels {self.levels}, {', '.join(arrays)}"


@dataclass(frozen=True)
class Expected:
    exact: np.ndarray
    bound: np.ndarray


@dataclass(frozen=True)
class Corner:
    """One of the four pixels around each sample. Arrays are (batch, queries, heads, levels, points)."""

    inside: np.ndarray
    index: tuple[np.ndarray, ...]  # into value
    share: np.ndarray  # of the sample; zero outside the map
    share_error: np.ndarray  # from rounding the sample's position, in units of the arithmetic's epsilon
    slopes: np.ndarray  # of the share along the location's x and y, on one more axis


def sides_of(levels):
    """Each level's (W, H), to broadcast against locations."""
    return np.array(levels, np.int64).reshape(-1, 1, 2)[..., ::-1]


def corners(problem):
    sides = sides_of(problem.levels)
    areas = sides.prod(-1)
    with np.errstate(invalid="ignore", over="ignore"):
        position = problem.locations.astype(np.float64) * sides - 0.5
    position = np.where(np.abs(position) < 2**40, position, -2)
    floor = np.floor(position)
    batch, _, head, _, _ = np.indices(problem.weights.shape, sparse=True)
    for step in map(np.array, itertools.product((0, 1), repeat=2)):
        pixel = (floor + step).astype(np.int64)
        inside = ((pixel >= 0) & (pixel < sides)).all(-1)
        nearness = (1 - np.abs(position - pixel)) * inside[..., None]
        row = areas.cumsum(0) - areas + pixel[..., 1] * sides[..., 0] + pixel[..., 0]
        yield Corner(
            inside=inside,
            index=tuple(np.broadcast_to(at, inside.shape)[inside] for at in (batch, row, head)),
            share=nearness.prod(-1),
            share_error=(np.abs(position) + 2).sum(-1) * inside,
            slopes=(2 * step - 1) * sides * nearness[..., ::-1],
        )


def reference(problem):
    value, terms = problem.value.astype(np.float64), np.prod(problem.weights.shape[3:])
    out, error = np.zeros((2, *problem.weights.shape[:3], value.shape[-1]))
    for corner in corners(problem):
        weighted = _weights_at(corner, problem)[..., None] * _pixels_at(corner, value)
        out += (weighted * corner.share[..., None]).sum((3, 4))
        error += (np.abs(weighted) * (corner.share * _sum_error(4 * terms) + corner.share_error)[..., None]).sum((3, 4))
    return _expect(out.reshape(problem.grad_out.shape), error.reshape(problem.grad_out.shape), problem.value, problem)


def reference_gradients(problem):
    """Of the values, locations and weights."""
    value, channels = problem.value.astype(np.float64), problem.value.shape[-1]
    grad_out = problem.grad_out.astype(np.float64).reshape(*problem.weights.shape[:3], 1, 1, channels)
    grad_value, value_size, value_error, terms = np.zeros((4, *value.shape))
    grad_locations, locations_error = np.zeros((2, *problem.locations.shape))
    grad_weights, weights_error = np.zeros((2, *problem.weights.shape))
    for corner in corners(problem):
        weights, inside = _weights_at(corner, problem), corner.inside
        upstream = np.where(inside[..., None], grad_out, 0)
        weighted, share = (weights[..., None] * upstream)[inside], corner.share[inside][:, None]
        np.add.at(grad_value, corner.index, weighted * share)
        np.add.at(value_size, corner.index, np.abs(weighted) * share)
        np.add.at(value_error, corner.index, np.abs(weighted) * corner.share_error[inside][:, None])
        np.add.at(terms, corner.index, 1)

        products = upstream * _pixels_at(corner, value)
        dot, dot_error = products.sum(-1), np.abs(products).sum(-1) * (_sum_error(channels) + corner.share_error)
        grad_weights += dot * corner.share
        weights_error += dot_error
        grad_locations += (weights * dot)[..., None] * corner.slopes
        locations_error += (np.abs(weights) * dot_error)[..., None] * sides_of(problem.levels)
    return (
        _expect(grad_value, value_error + value_size * _sum_error(terms), problem.value, problem),
        _expect(grad_locations, locations_error, problem.locations, problem),
        _expect(grad_weights, weights_error, problem.weights, problem),
    )


def _pixels_at(corner, value):
    pixels = np.zeros((*corner.inside.shape, value.shape[-1]))
    pixels[corner.inside] = value[corner.index]
    return pixels


def _weights_at(corner, problem):
    return np.where(corner.inside, problem.weights.astype(np.float64), 0)


def _sum_error(terms):
    return 4 + np.sqrt(terms)


def _expect(exact, error, like, problem):
    """One rounding to the dtype of `like`, after arithmetic in float32 or float64. What nothing reaches is 0."""
    limits, epsilon = ml_dtypes.finfo(like.dtype), 2.0**-51 if problem.value.dtype == np.float64 else 2.0**-23
    rounding = 0.51 * float(limits.eps) * np.abs(exact) + float(limits.smallest_subnormal) * (error > 0)
    return Expected(exact, rounding + epsilon * error)
