"""The plans of the kernels that pack and unpack. Each takes one matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbkern.plan.dtypes import DType
from nbkern.plan.packing import Format, Packing

THREADS = 256


@dataclass(frozen=True)
class Fields:
    """How an array holds a matrix of codes, or of zero points."""

    dtype: DType
    bits: int | None = None  # of each, the first lowest. With None, each element is one
    along: Literal["rows", "columns"] = "columns"  # those of one element lie in neighbouring ones of these
    evens_first: bool = False
    offset: int = 0  # that is added to each element


@dataclass(frozen=True)
class PackCodes:
    packing: Packing
    source: Fields


@dataclass(frozen=True)
class PackScales:
    packing: Packing
    source: DType
    zeros: Fields | None


@dataclass(frozen=True)
class Quantize:
    """A warp takes one group of a row."""

    format: Format
    source: DType
    codes: DType
    scales: DType


@dataclass(frozen=True)
class Compress:
    packing: Packing
    prunes: bool


@dataclass(frozen=True)
class Unpack:
    packing: Packing
    dtype: DType  # an unsigned integer type gets the codes


@dataclass(frozen=True)
class Reorder:
    dtype: DType
