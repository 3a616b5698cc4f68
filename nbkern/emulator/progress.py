"""A progress bar for launches that take more than a moment."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbkern.emulator.machine.grid import Grid
from nbkern.plan.program import Work

DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.2
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@contextlib.contextmanager
def progress_bar(grid: Grid, work: Work) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. It draws only on a terminal."""
    bar: Any = None
    next_refresh = time.monotonic() + DELAY_SECONDS

    def show() -> None:
        nonlocal bar, next_refresh
        if time.monotonic() < next_refresh:
            return
        next_refresh = time.monotonic() + REFRESH_SECONDS
        done = _fraction_done(grid, work)
        if bar is None:
            from tqdm import tqdm  # most launches end before they need it

            title = f"Emulating {grid.program.name[:40]}"
            bar = tqdm(desc=title, total=1.0, initial=done, bar_format=_FORMAT, miniters=0, leave=False, disable=None)
        bar.update(done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()


def _fraction_done(grid: Grid, work: Work) -> float:
    """A persistent kernel's blocks all end together, so the work that can be counted serves too."""
    multiply_adds = work.tensor_multiply_adds + work.warp_multiply_adds
    counted, expected = (
        (grid.tensor_multiply_adds, multiply_adds) if multiply_adds else (grid.bytes_moved, work.bytes_moved)
    )
    return max(grid.blocks_done / grid.blocks, min(counted / expected, 0.99) if expected else 0.0)
