"""The argument of a user's kernel for a `tile.InputImages`."""

from __future__ import annotations

import math
from typing import Any

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.im2col import CORNER_BITS, MAX_TMA_STRIDE, Im2col, Slide, lies_in_chunks
from nbkern.plan.program import numbered
from nbkern.plan.tiles import CHUNK
from nbkern.plan.toolkit import InputImages, UserKernel
from nbkern.plan.traced import most
from nbkern.plan.view import View


def usable_images(program: ProgramBuilder, name: str, view: View, is_overwritten: bool) -> View:
    if lies_in_chunks(view, view.dtype) and not is_overwritten:
        return view
    reason = "an output overlaps it" if is_overwritten else f"each pixel must be contiguous and start on {CHUNK} bytes"
    program.reasons.append(f"{name} is copied, because {reason}.")
    made = program.matrices(view.shape, view.dtype)
    copy(program, view, made, f"repack {name}")
    return made


def images_argument(user: UserKernel, name: str, declared: InputImages, view: View) -> dict[str, Any]:
    (images, *sizes, channels), by_tma = view.shape, "tma" in user.copies_of(declared)
    multiple = declared.tile.panel_width if by_tma else CHUNK // view.dtype.itemsize
    if channels % multiple:
        raise ValueError(
            f"{name} has {channels} channels; this kernel loads {multiple} at a time, and needs a multiple."
        )
    slides = []
    for size, taps in zip(sizes, declared.taps, strict=True):
        pixels = (size + 2 * declared.padding - (taps - 1) * declared.dilation - 1) // declared.stride + 1
        if pixels < 1:
            raise ValueError(f"{name} has shape {view.shape}; with its padding, it is smaller than its taps.")
        slides.append(Slide(pixels, taps, declared.stride, declared.dilation, -declared.padding))
    im2col = Im2col(view.with_axis(-2), tuple(slides), channels, images * math.prod(it.pixels for it in slides))
    if most(im2col.rows, im2col.terms) > MAX_LENGTH:
        raise ValueError(f"{name} has shape {view.shape}; its matrix can have {MAX_LENGTH:,} rows and columns at most.")
    if by_tma and not im2col.fits_tma:
        raise ValueError(
            f"{name} is declared beyond TMA's limits: a stride of {MAX_TMA_STRIDE}, and taps that reach under "
            f"{1 << CORNER_BITS[len(slides)] - 1} pixels past an edge. A CpAsyncPipeline has none."
        )
    tiles = im2col.tma_argument(user.access(declared)) if by_tma else None
    return {"shape": numbered(im2col.shape[2:]), "_by_tma": tiles, "_by_threads": im2col.argument()}
