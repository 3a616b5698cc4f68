"""What a user can override of a matrix product's kernel."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.plan.arithmetic import is_integer
from nbkern.plan.block import MAX_CLUSTER

CLUSTER_SPLIT_K = "cluster_split_k"
SCHEDULES = ("tiles", "split_k", "stream_k", CLUSTER_SPLIT_K)


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Overrides parts of a matrix product's kernel, as `config=`. **The fields may change between versions.**

    Fields left as None are chosen. A config that does not fit raises a `ValueError` that says why. The config that
    `nbkern.explain` reports for a call with several products, or with an epilogue that runs apart, describes one bare
    product and may not fit the whole call.

    Args:
        tile: The (rows, columns) of the result that a block makes at a time, and optionally the terms that it adds in
            each step. On Hopper, a float32 tile on the tensor cores is 128 x 128 x 32 at most, and a config that fits
            only that kernel or only the portable one selects it. A float64 tile has sides that are multiples of 16, and
            128 x 160 elements at most. complex128 counts as a real product with N and K doubled, and takes half as many
            elements.
        stages: How many steps' operands shared memory holds, from 1 to what fits. The portable path always has 2.
        cluster: The (rows, columns) of neighbouring blocks that share their loads. Hopper only, and not in float64.
            Clusters of more than two blocks leave some SMs idle.
        schedule: "tiles" keeps each tile in one block. "split_k" cuts the tiles of the last, short wave into equal
            parts, and "stream_k" shares that wave's steps equally among all blocks. With no short wave, both mean
            "tiles". "cluster_split_k" gives each tile to a cluster, whose blocks add their sums through shared memory
            in the same launch. It needs Hopper and stages that together hold a tile of 32-bit sums, and excludes
            `cluster` and `ping_pong`. With it, a reduction runs afterwards, and `gated_linear` makes two products.
        splits: For "split_k", the most parts a tile is cut into. For "cluster_split_k", a cluster's blocks, 2 to 8.
        ping_pong: Whether two warpgroups take whole tiles in turn, instead of halves of the same. Hopper only, and not
            in float64.
        swap: Whether the kernel computes `b.T @ a.T`, which suits few rows. `tile` and `cluster` then apply to the
            transposed result.
    """

    tile: tuple[int, ...] | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    schedule: str | None = None
    splits: int | None = None
    ping_pong: bool | None = None
    swap: bool | None = None

    def __post_init__(self) -> None:
        for name, lengths in (("tile", (2, 3)), ("cluster", (2,))):
            sizes = getattr(self, name)
            if sizes is not None:
                if (
                    not isinstance(sizes, tuple | list)
                    or len(sizes) not in lengths
                    or not all(is_integer(n, 1) for n in sizes)
                ):
                    wanted = " or ".join(map(str, lengths))
                    raise ValueError(f"config's {name} is {sizes!r}; it must be {wanted} positive integers.")
                object.__setattr__(self, name, tuple(map(int, sizes)))
        for name in ("stages", "splits"):
            count = getattr(self, name)
            if count is not None:
                if not is_integer(count, 1):
                    raise ValueError(f"config's {name} is {count!r}; it must be a positive integer.")
                object.__setattr__(self, name, int(count))
        for name in ("ping_pong", "swap"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"config's {name} is {getattr(self, name)!r}; it must be True, False or None.")
        if self.schedule not in (None, *SCHEDULES):
            raise ValueError(f"config's schedule is {self.schedule!r}; it must be one of {', '.join(SCHEDULES)}.")
        if self.splits is not None and self.schedule not in (None, "split_k", CLUSTER_SPLIT_K):
            raise ValueError(f"config's splits is for 'split_k' and {CLUSTER_SPLIT_K!r}, not {self.schedule!r}.")
        if self.schedule == CLUSTER_SPLIT_K and not 2 <= (self.splits or 2) <= MAX_CLUSTER:
            raise ValueError(
                f"config's splits is {self.splits}; a cluster that splits K has 2 to {MAX_CLUSTER} blocks."
            )

    def __repr__(self) -> str:
        return f"GemmConfig({', '.join(f'{name}={x!r}' for name, x in vars(self).items() if x is not None)})"


def shares_steps(config: GemmConfig) -> bool:
    """Whether it asks that several blocks share a tile's steps."""
    return config.schedule not in (None, "tiles") or config.splits is not None
