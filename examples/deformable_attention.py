"""Draws where three queries sample a feature pyramid, and what all of its queries gather.

It needs matplotlib: pip install ".[plot]". Give a path to save the picture somewhere else.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import nbkern

LEVELS = [(32, 48), (16, 24), (8, 12)]
POINTS = 4
SHOWN = {(8, 9): "white", (22, 27): "gold", (4, 45): "cyan"}  # queries, by row and column


def centres(height: int, width: int) -> np.ndarray:
    """Each pixel's (x, y), where 0 and 1 are the image's outer edges."""
    return np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height), -1)


def scene(xy: np.ndarray) -> np.ndarray:
    """Three channels to show as colours: a disc, a square and stripes."""
    x, y = 1.5 * xy[..., 0], xy[..., 1]
    shapes = np.hypot(x - 0.4, y - 0.4) < 0.25, np.maximum(abs(x - 1.0), abs(y - 0.65)) < 0.2, (x + y) % 0.5 < 0.2
    return (0.15 + np.stack(shapes, -1) * [0.8, 0.6, 0.5]).astype(np.float32)


# One image with one head. Its levels lie one after another in `value`.
maps = [scene(centres(*level)) for level in LEVELS]
value = np.concatenate([image.reshape(-1, 3) for image in maps])[None, :, None]

# Each pixel of the finest level is a query. A model would predict its offsets and weights; here the points form a
# ring on each level, around a place that a swirl has moved, and fine levels weigh more.
homes = centres(*LEVELS[0]).reshape(-1, 2)
radial = homes - 0.5
moved = homes + 0.9 * np.exp(-8 * (radial**2).sum(-1, keepdims=True)) * radial[:, ::-1] * [-1, 1]
angles = 2 * np.pi * (np.arange(POINTS) + np.arange(len(LEVELS))[:, None] / len(LEVELS)) / POINTS
offsets = np.stack([np.cos(angles), np.sin(angles)], -1) / np.array(LEVELS)[:, None, ::-1]  # one pixel of each level
locations = (moved[:, None, None] + offsets).astype(np.float32)[None, :, None]
weights = np.broadcast_to(np.float32([[0.6], [0.3], [0.1]]) / POINTS, locations.shape[:-1])

result = nbkern.deformable_attention(value, LEVELS, locations, weights)

figure = Figure(figsize=(10, 7.8), layout="constrained")
figure.suptitle("Three queries (+) and their sampling points, sized by weight. Beyond the edge lie zeros.")
panels = figure.subplots(2, 2).ravel()
titles = [f"level {level}: {height} x {width}" for level, (height, width) in enumerate(LEVELS)]
images = [*maps, result.reshape(*LEVELS[0], 3)]
for level, (panel, title, image) in enumerate(zip(panels, [*titles, "the result"], images, strict=True)):
    panel.imshow(image, extent=(0, 1, 1, 0), aspect=LEVELS[0][0] / LEVELS[0][1], interpolation="nearest")
    panel.set(title=title, xlim=(-0.06, 1.06), ylim=(1.06, -0.06), xticks=[0, 1], yticks=[0, 1], facecolor="black")
    for (row, column), colour in SHOWN.items():
        query = row * LEVELS[0][1] + column
        panel.plot(*homes[query], "+", color=colour, markersize=12, markeredgewidth=2)
        if level < len(LEVELS):
            points = locations[0, query, 0, level]
            for point in points:
                panel.plot(*np.transpose([homes[query], point]), color=colour, linewidth=0.6)
            panel.scatter(*points.T, s=400 * weights[0, query, 0, level], color=colour, edgecolors="black", zorder=3)

path = sys.argv[1] if len(sys.argv) > 1 else "deformable_attention.png"
figure.savefig(path)
print(f"{result.shape[1]:,} queries took {len(LEVELS) * POINTS} samples each. The picture is in {path}.")
print(nbkern.explain(nbkern.deformable_attention, value, LEVELS, locations, weights))
