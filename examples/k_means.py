"""k-means in plain NumPy syntax. The same function runs on the host's arrays and on the GPU's."""

from typing import Any

import numpy as np

import nbkern


def k_means(points: Any, clusters: int, most_rounds: int = 50) -> tuple[Any, Any]:
    """Each cluster's centre, and each point's cluster."""
    centres = points[:clusters].copy()
    for _ in range(most_rounds):
        # The squared distances, less each point's own square, which decides nothing.
        labels = ((centres**2).sum(axis=1) - 2 * (points @ centres.T)).argmin(axis=1)
        members = (labels == np.arange(clusters)[:, None]).astype(points.dtype)
        counts = members.sum(axis=1, keepdims=True)
        moved = np.where(counts > 0, members @ points / np.maximum(counts, 1), centres)
        if (moved == centres).all():  # the one value that a round reads on the host
            break
        centres = moved
    return centres, labels


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    points = (2 * rng.standard_normal((4, 16))[rng.integers(4, size=600)] + rng.standard_normal((600, 16))).astype("f4")
    expected_centres, expected_labels = k_means(points, 4)

    points_there = nbkern.to_device(points)
    centres, labels = k_means(points_there, 4)
    spread = ((points_there - centres[labels]) ** 2).mean().item()

    np.testing.assert_array_equal(nbkern.to_host(labels), expected_labels)
    np.testing.assert_allclose(nbkern.to_host(centres), expected_centres, atol=1e-5)
    print(f"The device's clusters agree with the host's. The mean squared distance along an axis is {spread:.2f}.")
