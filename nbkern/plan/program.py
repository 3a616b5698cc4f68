"""What a call does, as a value: launches over numbered buffers, with no address in it.

An operation is a pure function from a `Request` to a `Program`, which `explain` prints.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbkern.plan.arithmetic import round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType
from nbkern.plan.image import KernelSpec
from nbkern.plan.layout import Layout
from nbkern.plan.tuning import Tuning

ALIGNMENT = 256  # bytes, of every buffer that a call allocates


@dataclass(frozen=True)
class Pointer:
    """The address of a buffer's element (0, ..., 0), plus bytes."""

    buffer: int
    offset: int = 0


NOWHERE = Pointer(-1)  # for a parameter that the kernel will not follow: any buffer does


class PixelWalk(NamedTuple):
    """Of im2col mode. Along each axis, pixels run from `lower` to `upper` beyond an image's last, `steps` apart."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


class TensorMap(NamedTuple):
    """A TMA descriptor, innermost axis first.

    Elements outside `sizes` read as zero. They are not written, except up to the next 16 bytes of the innermost axis.
    """

    pointer: Pointer
    dtype: DType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for every axis but the first
    box: tuple[int, ...]
    swizzle: int  # bytes: 0, 32, 64 or 128
    walk: PixelWalk | None = None  # with one, the axes are (channels, *axes, images) and the box is (channels, pixels)


@dataclass(frozen=True)
class Work:
    """Roughly what a launch does, padding included. The emulator foresees its running time from it."""

    tensor_multiply_adds: int = 0  # by wgmma
    scalar_multiply_adds: int = 0
    bytes_moved: int = 0  # to and from global memory, each time they are moved
    warp_multiply_adds: int = 0  # by mma.sync, which takes the emulator far longer than wgmma

    @classmethod
    def on_path(cls, path: str, multiply_adds: int, bytes_moved: int, further_scalar: int = 0) -> Work:
        """Of a kernel whose products run on the units that its path uses."""
        tensor, warp, scalar = (multiply_adds * (path == it) for it in ("sm90", "sm80", "portable"))
        return cls(tensor, scalar + further_scalar, bytes_moved, warp)


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    blocks: int
    # By parameter name: a number, Pointer or TensorMap (None for one that goes unused), or a mapping of them.
    arguments: Mapping[str, Any]
    purpose: str
    work: Work = Work()
    cluster: int = 1  # blocks, if the kernel leaves that to its launch


def numbered(items: Iterable[Any]) -> dict[str, Any]:
    """The launch argument for a tuple."""
    return {str(place): item for place, item in enumerate(items)}


def table_argument(rows: Sequence[Any]) -> dict[str, Any]:
    """The launch argument for a `ParameterTable`, from that for each of its rows."""

    def columns(fields: Sequence[Any]) -> Any:
        is_record = isinstance(fields[0], dict)
        return {name: columns([it[name] for it in fields]) for name in fields[0]} if is_record else list(fields)

    return {"columns": columns(rows)}


@dataclass(frozen=True)
class Request:
    """A call, less its addresses. Host arrays appear as they will lie on the device."""

    inputs: tuple[Layout, ...]
    out: Layout | None
    out_overlaps_input: bool
    card: Card
    arch: str  # the highest path allowed, or "auto"
    settings: Any  # the operation's own keywords as the user gave them: a tuple, named if the operation says how
    names: tuple[str, ...] = ()  # of the inputs
    scalars: tuple[tuple[str, float], ...] = ()  # by name: numbers that may change from call to call
    at_out: tuple[str, ...] = ()  # the inputs that `out` overlaps, if they all start where it does
    overwritten: tuple[str, ...] = ()  # inputs that are only read, yet overlap one that is written in place
    tuning: Tuning | None = None  # with None, the heuristics choose
    memory_limit: int | None = None  # for new results and scratch; it only decides what a planner does without

    @property
    def named(self) -> dict[str, Layout]:
        """The inputs. One that the call left out is not among them."""
        return dict(zip(self.names, self.inputs, strict=False))

    def out_spoils_input(self, in_place: Collection[str]) -> bool:
        """As `out_overlaps_input`, for a kernel that can update the inputs `in_place` where `out` is the same view."""
        if not self.at_out:
            return self.out_overlaps_input
        return any(name not in in_place or self.named[name] != self.out for name in self.at_out)


@dataclass(frozen=True)
class Program:
    """Buffers are numbered: the inputs, the results, then the scratch buffers."""

    results: tuple[Layout, ...]  # the request's `out`, if it has one; the others are new, and have no gaps
    scratch: tuple[int, ...]  # sizes in bytes; each starts uninitialised
    launches: tuple[Launch, ...]
    path: str
    config: Any = None
    reasons: tuple[str, ...] = ()

    @property
    def scratch_offsets(self) -> tuple[int, ...]:
        """Where each scratch buffer starts in one that holds them all, and where the last ends."""
        return 0, *itertools.accumulate(round_up(size, ALIGNMENT) for size in self.scratch)
