"""The toolkit that kernels are written in. `nbkern.kernel` makes one launchable, and `docs/kernels.md` is the guide.

A kernel owns its loops. This package owns addresses, phases, byte counts, arrival counts and barrier numbers. The
attributes that are documented here are kept from release to release. Any others may change.
"""

from nbkern.compiler import convert, device_function, load_ptx, maximum, minimum, select, unrolled, when
from nbkern.plan.dtypes import (
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
)
from nbkern.plan.tiles import Tile
from nbkern.plan.toolkit import Input, InputImages, InputTiles, Output, OutputTiles, Schedule
from nbkern.tile.collectives import warp_cumsum, warp_max, warp_min, warp_sum
from nbkern.tile.fragment import Fragment, RowValues
from nbkern.tile.mma import WarpMma
from nbkern.tile.parts import Block, CpAsyncPipeline, Reducer, Role, TmaPipeline, Writer
from nbkern.tile.randomness import philox, uniform
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import block_count, block_index, lane_index, sync_block, sync_warp, thread_index, warp_index
from nbkern.tile.vectors import Vector
from nbkern.tile.wgmma import Wgmma

__all__ = [
    "Block",
    "CpAsyncPipeline",
    "Fragment",
    "Input",
    "InputImages",
    "InputTiles",
    "Output",
    "OutputTiles",
    "Reducer",
    "Role",
    "RowValues",
    "Schedule",
    "SharedTile",
    "Tile",
    "TmaPipeline",
    "Vector",
    "WarpMma",
    "Wgmma",
    "Writer",
    "bfloat16",
    "block_count",
    "block_index",
    "bool_",
    "convert",
    "device_function",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "lane_index",
    "load_ptx",
    "maximum",
    "minimum",
    "philox",
    "select",
    "sync_block",
    "sync_warp",
    "tfloat32",
    "thread_index",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uniform",
    "unrolled",
    "warp_cumsum",
    "warp_index",
    "warp_max",
    "warp_min",
    "warp_sum",
    "when",
]
