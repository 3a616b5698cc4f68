"""Which thread holds which element of an MMA's sums, and in which register."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

import nbkern
from nbkern import tile
from nbkern.pictures import style
from nbkern.plan.block import WARP
from nbkern.plan.toolkit import check_count
from nbkern.tile.fragment import ATOM_ROWS, QUAD, FragmentLayout

DETAIL_COLUMNS = 16


def holders(layout: FragmentLayout) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each element's thread and register. A kernel stores them from a real fragment, on the emulator."""

    @nbkern.kernel(tile.Block(warps=layout.warps))
    def number_registers(out: tile.Output(tile.int32, ndim=2)) -> None:  # type: ignore[valid-type]
        out.store(_numbered(layout), 0, 0)

    numbers = np.full(layout.shape, -1, np.int32)
    with nbkern.options(device="emulator", card="H100", arch="auto"):
        number_registers[1](numbers)
    return np.divmod(numbers, layout.elements)


def _numbered(layout: FragmentLayout) -> tile.Fragment:
    first = tile.thread_index() * layout.elements
    return tile.Fragment(layout, tile.int32, tuple(first + register for register in range(layout.elements)))


def fragment(mma: tile.Wgmma | tile.WarpMma, *, thread: int = 0) -> Figure:
    """Draws the warp that holds each of an MMA's sums, and enlarges a corner to show each lane and register.

    The numbers come from a small kernel that stores them from a real fragment, so a new layout costs a compile.

    Args:
        mma: An `nbkern.tile.Wgmma` or `nbkern.tile.WarpMma`.
        thread: The thread whose sums are marked, and whose warp is enlarged.

    Returns:
        A matplotlib `Figure`.
    """
    if not isinstance(mma, tile.Wgmma | tile.WarpMma):
        raise TypeError(f"mma is {mma!r}; it must be a tile.Wgmma or a tile.WarpMma.")
    check_count("thread", thread, 0, WARP * mma.layout.warps - 1)
    threads, registers = holders(mma.layout)
    top, left = np.argwhere(threads // WARP == thread // WARP)[0]
    detail = np.s_[top : top + ATOM_ROWS, left : left + min(DETAIL_COLUMNS, mma.layout.warp_columns)]
    title = f"The {mma.rows} x {mma.columns} sums of a {type(mma).__name__}: {mma.layout.elements} in each thread"
    figure = style.titled_figure(12.5, 6.2, title)
    whole, corner = figure.subplots(1, 2, width_ratios=(1, 1.45))
    _draw_warps(whole, threads, thread, detail)
    _draw_lanes(corner, threads, registers, thread, detail)
    for axes in (whole, corner):
        axes.set(xlabel="column", ylabel="row")
        style.bare(axes)
    return figure


def _draw_warps(axes: Any, threads: NDArray[Any], thread: int, detail: tuple[slice, slice]) -> None:
    warps, (rows, columns) = threads // WARP, threads.shape
    colours = np.array([style.tint(colour, 0.35) for colour in style.PALETTE])[warps % len(style.PALETTE)]
    colours[threads == thread] = style.tint(style.INK, 1)
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    lefts = np.flatnonzero(np.diff(warps[0], prepend=-1))
    tops = np.flatnonzero(np.diff(warps[:, 0], prepend=-1))
    for top, bottom in zip(tops, (*tops[1:], rows), strict=True):
        for left, right in zip(lefts, (*lefts[1:], columns), strict=True):
            corner, size = (left - 0.5, top - 0.5), (right - left, bottom - top)
            axes.add_patch(Rectangle(corner, *size, fill=False, edgecolor="white", linewidth=1.5))
            label = f"warp {warps[top, left]}"
            if warps[top, left] == thread // WARP:  # clear of the outline, and between the marked rows
                y = top + thread % WARP // QUAD + ATOM_ROWS // 4
                axes.text(right - 0.5 - columns / 50, y, label, ha="right", va="center")
            else:
                axes.text((left + right - 1) / 2, (top + bottom - 1) / 2, label, ha="center", va="center")
    down, across = detail
    corner, size = (across.start - 0.5, down.start - 0.5), (across.stop - across.start, down.stop - down.start)
    axes.add_patch(
        Rectangle(corner, *size, fill=False, edgecolor=style.VERMILION, linewidth=2, clip_on=False, zorder=3)
    )
    axes.set_xticks(range(0, columns, max(8, columns // 64 * 8)))
    axes.set_yticks(range(0, rows, max(ATOM_ROWS, rows // 256 * ATOM_ROWS)))
    axes.set_title(f"By warp, with thread {thread} in black")


def _draw_lanes(
    axes: Any, threads: NDArray[Any], registers: NDArray[Any], thread: int, detail: tuple[slice, slice]
) -> None:
    rows, columns = (range(part.start, part.stop) for part in detail)
    for row in rows:
        for column in columns:
            holder = threads[row, column]
            strength = 0.45 if holder // QUAD % 2 else 0.22
            face = style.INK if holder == thread else style.tint(style.PALETTE[holder % QUAD], strength)
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=face, edgecolor="white"))
            font = {"ha": "center", "va": "center", "color": "white" if holder == thread else style.INK}
            axes.text(column, row - 0.17, f"T{holder}", fontsize=8, fontweight="bold", **font)
            axes.text(column, row + 0.25, f"r{registers[row, column]}", fontsize=7.5, **font)
    axes.set(xlim=(columns[0] - 0.5, columns[-1] + 0.5), ylim=(rows[-1] + 0.5, rows[0] - 0.5))
    axes.set(xticks=columns, yticks=rows)
    axes.set_title(f"The outlined corner of warp {thread // WARP}: thread (T) and register (r)")
