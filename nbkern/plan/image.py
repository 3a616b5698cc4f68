"""A kernel before and after compiling."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbkern.plan.names import Names

TENSOR_MAP = "tensor_map"
POINTER = "pointer"
TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64

# Gives the kernels that the same call might take at other sizes, likeliest first. Only a cache miss calls it.
Siblings = Callable[[], Iterable["KernelSpec"]]


@dataclass(frozen=True)
class KernelSpec:
    """Names a kernel without importing it: `builder(*settings)` makes it.

    The package's builders are "module:function" strings, so that a cache hit imports neither them nor Numba.
    Settings are plain frozen values whose repr says all about them.
    """

    builder: str | Callable[..., Any]
    settings: tuple[Hashable, ...] = ()
    siblings: Siblings | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ParameterSlot:
    """One field of the single block of bytes that is a kernel's only PTX parameter."""

    name: str  # dotted, as the kernel reaches it: "schedule.tiles_m"
    kind: str  # TENSOR_MAP, POINTER or a dtype's name
    offset: int
    length: int = 0  # of a table's column, which takes a list


@dataclass(frozen=True)
class KernelImage:
    """All that is needed to launch a kernel and to report on it. One cache entry."""

    name: str
    target: str
    ptx: str  # with line information
    cubin: bytes
    ptxas_log: str
    registers: int
    threads: int
    cluster: int  # blocks, as the PTX declares too. A launch puts its own in the place of ANY_CLUSTER
    shared_bytes: int  # dynamic
    overlaps_previous: bool  # waits for the stream's previous kernel by itself (programmatic dependent launch)
    parameters: tuple[ParameterSlot, ...]
    parameter_bytes: int
    names: Names
