"""Where a tile's chunks lie among the banks of shared memory."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from nbkern.pictures import style
from nbkern.plan.tiles import CHUNK, SWIZZLE_ROWS, Tile
from nbkern.plan.toolkit import check_count

BANK_BYTES, BANKS = 4, 32
ROW_BYTES = BANK_BYTES * BANKS
GROUPS = ROW_BYTES // CHUNK  # of the banks that one chunk covers


def chunk_offsets(tile: Tile, is_swizzled: bool) -> NDArray[Any]:
    """By line and chunk, for one repeat of the pattern."""
    lines, chunks = np.indices((SWIZZLE_ROWS, tile.swizzle // CHUNK))
    offset = tile.offset if is_swizzled else tile.unswizzled_offset
    return offset(*tile.position(chunks * CHUNK // tile.dtype.itemsize, lines))


def reads_by_bank(offsets: NDArray[Any]) -> NDArray[Any]:
    """How many of these chunks each group of banks must serve, one after another."""
    return np.bincount(offsets % ROW_BYTES // CHUNK, minlength=GROUPS)


def swizzle(tile: Tile, *, chunk: int = 0) -> Figure:
    """Draws where a tile's 16-byte chunks lie among the banks, without and with its swizzle.

    It shows the first eight rows, or columns if the tile is column-major. The pattern repeats from there, and every 128
    bytes along a longer row. The bars count the reads that each group of four banks serves in turn.

    Args:
        tile: An `nbkern.tile.Tile`.
        chunk: The chunk that is marked in each of the eight rows, as ldmatrix would read them.

    Returns:
        A matplotlib `Figure`.
    """
    if not isinstance(tile, Tile):
        raise TypeError(f"tile is {tile!r}; it must be a tile.Tile, such as tile.Tile(64, 64, tile.float16).")
    check_count("chunk", chunk, 0, tile.swizzle // CHUNK - 1)
    rows = tile.alignment // ROW_BYTES
    title = (
        f"A {tile.rows} x {tile.columns} {tile.dtype} tile in shared memory: reading chunk {chunk} of 8 {tile.major}s"
    )
    figure = style.titled_figure(11, 2.4 + 0.42 * rows, title)
    panels = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=(0.42 * rows, 0.9))
    for (memory, banks), is_swizzled in zip(panels.T, (False, True), strict=True):
        offsets = chunk_offsets(tile, is_swizzled)
        reads = reads_by_bank(offsets[:, chunk])
        name = f"With the {tile.swizzle}-byte swizzle" if is_swizzled else "Without a swizzle"
        memory.set_title(f"{name}: " + (f"{reads.max()}-way bank conflict" if reads.max() > 1 else "no conflict"))
        _draw_chunks(memory, offsets, chunk, tile.major[0])
        _draw_reads(banks, reads)
    panels[0, 0].set_ylabel("byte offset")
    panels[1, 0].set_ylabel("reads")
    key = f"{tile.major[0]}2 · 1 is chunk 1 of {tile.major} 2. A chunk is {CHUNK} bytes. Colours follow its number."
    figure.supxlabel(key, fontsize=10, color=style.FAINT)
    return figure


def _draw_chunks(axes: Any, offsets: NDArray[Any], read: int, letter: str) -> None:
    for (line, chunk), offset in np.ndenumerate(offsets):
        y, x = divmod(offset // CHUNK, GROUPS)
        is_read = chunk == read
        colour = style.BLUE if is_read else style.tint(style.PALETTE[(chunk - read) % GROUPS], 0.3)
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="white", linewidth=1.5))
        font = {"color": "white", "fontweight": "bold"} if is_read else {"color": style.INK}
        axes.text(x, y, f"{letter}{line} · {chunk}", ha="center", va="center", fontsize=9, **font)
    rows = offsets.size // GROUPS
    axes.set(xlim=(-0.5, GROUPS - 0.5), ylim=(rows - 0.5, -0.5))
    axes.set_yticks(range(rows), [row * ROW_BYTES for row in range(rows)])
    style.bare(axes)


def _draw_reads(axes: Any, reads: NDArray[Any]) -> None:
    bars = axes.bar(range(GROUPS), reads, 0.9, color=[style.VERMILION if n > 1 else style.BLUE for n in reads])
    axes.bar_label(bars, [str(n or "") for n in reads], fontweight="bold")
    width = BANKS // GROUPS
    axes.set_xticks(range(GROUPS), [f"{first}-{first + width - 1}" for first in range(0, BANKS, width)])
    axes.set(xlabel="banks", ylim=(0, 1.3 * SWIZZLE_ROWS), yticks=[])
    style.bare(axes)
    axes.spines.bottom.set(visible=True, color=style.GREY)
