"""What the built-in kernels use beside `nbkern.tile`. Anyone may import it, but it can change in any release.

These pieces are nearer the hardware: some take addresses, and some trust the host to have checked a layout.
`nbkern.experimental` launches a `Kernel`, as examples/own_operation.py shows.
"""

from nbkern.compiler import (
    Kernel,
    Parameter,
    ParameterTable,
    Scalar,
    Value,
    bind,
    bounded,
    capability,
    numba_type,
    pick,
    plain_function,
    reinterpret,
    undefined,
)
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import REDUCER_SLAB, WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import LARGEST, DType, function_dtype, sum_dtype
from nbkern.plan.image import POINTER, TENSOR_MAP
from nbkern.plan.listed import ENTRIES
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import BATCH_AXES, CHUNK, Sharing, Slab, TmaAccess, store_piece
from nbkern.tile import elements
from nbkern.tile.block import PlannedBlock
from nbkern.tile.collectives import BlockReducer
from nbkern.tile.divisor import Divisor, unravel
from nbkern.tile.double_mma import DoubleMma
from nbkern.tile.elements import exchange, from_lane, over_lanes, register_dtype, sum_over_lanes
from nbkern.tile.entry import as_kernel
from nbkern.tile.exchange import Exchange, Posted
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ELEMENTS, ATOM_ROWS, QUAD, FragmentLayout, pinned
from nbkern.tile.group_pipeline import FullGroup, GroupPipeline, LineSource
from nbkern.tile.im2col import Im2colArray, Im2colGrid, Im2colTiles, SlideAxis
from nbkern.tile.mma import PendingSlice
from nbkern.tile.pipeline import EmptyStage, FullStage, Pipeline
from nbkern.tile.products import MadeOperand
from nbkern.tile.reused_ring import ReusedRing
from nbkern.tile.ring import JoinedSource, Ring
from nbkern.tile.scalar_mma import ScalarMma, fill
from nbkern.tile.schedule import AnyClusterSchedule, Place, PlannedSchedule, Task
from nbkern.tile.scratch_tile import fence_for_async
from nbkern.tile.shared import Scratch, SharedSlab
from nbkern.tile.sliced_mma import SlicedGroupMma, SlicedMma
from nbkern.tile.slices import SlicedPipeline
from nbkern.tile.sparse_mma import SparseTerms, SparseWarpMma, SparseWgmma, sparse_depth
from nbkern.tile.strided import StridedArray, StridedMatrix
from nbkern.tile.threads import any_lane, ballot, cluster_rank, elect_one, end_basic_block
from nbkern.tile.tma import GlobalBoxes, GlobalTiles, MulticastTiles, PackedTiles, ScatteredTiles
from nbkern.tile.tma_writer import TmaWriter
from nbkern.tile.turns import Turns
from nbkern.tile.wgmma import Pending, SlimWgmma
from nbkern.tile.wgmma_sums import sum_of_products
from nbkern.tile.widening import NarrowTile
from nbkern.tile.widening_mma import WideningMma
from nbkern.tile.writer import DirectWriter, Offset, Partials, Sums, Written

__all__ = [
    "ATOM_COLUMNS",
    "ATOM_ELEMENTS",
    "ATOM_ROWS",
    "BATCH_AXES",
    "CHUNK",
    "ENTRIES",
    "LARGEST",
    "POINTER",
    "QUAD",
    "REDUCER_SLAB",
    "TENSOR_MAP",
    "WARP",
    "WARPGROUP",
    "AnyClusterSchedule",
    "BlockPlan",
    "BlockReducer",
    "DType",
    "DirectWriter",
    "Divisor",
    "DoubleMma",
    "EmptyStage",
    "Exchange",
    "FragmentLayout",
    "FullGroup",
    "FullStage",
    "GlobalBoxes",
    "GlobalTiles",
    "GroupPipeline",
    "Im2colArray",
    "Im2colGrid",
    "Im2colTiles",
    "JoinedSource",
    "Kernel",
    "LineSource",
    "MadeOperand",
    "MulticastTiles",
    "NarrowTile",
    "Offset",
    "PackedTiles",
    "Parameter",
    "ParameterTable",
    "Partials",
    "Pending",
    "PendingSlice",
    "Pipeline",
    "PipelinePlan",
    "Place",
    "PlannedBlock",
    "PlannedSchedule",
    "Posted",
    "ReusedRing",
    "Ring",
    "RolePlan",
    "Scalar",
    "ScalarMma",
    "ScatteredTiles",
    "Scratch",
    "ScratchPlan",
    "SharedSlab",
    "Sharing",
    "Slab",
    "SlicedGroupMma",
    "SlicedMma",
    "SlicedPipeline",
    "SlideAxis",
    "SlimWgmma",
    "SparseTerms",
    "SparseWarpMma",
    "SparseWgmma",
    "StridedAccess",
    "StridedArray",
    "StridedMatrix",
    "Sums",
    "Task",
    "Tiling",
    "TmaAccess",
    "TmaWriter",
    "Turns",
    "Value",
    "WideningMma",
    "Written",
    "any_lane",
    "as_kernel",
    "ballot",
    "bind",
    "bounded",
    "capability",
    "ceil_div",
    "cluster_rank",
    "elect_one",
    "elements",
    "end_basic_block",
    "exchange",
    "fence_for_async",
    "fill",
    "from_lane",
    "function_dtype",
    "numba_type",
    "over_lanes",
    "pick",
    "pinned",
    "plain_function",
    "register_dtype",
    "reinterpret",
    "sparse_depth",
    "store_piece",
    "sum_dtype",
    "sum_of_products",
    "sum_over_lanes",
    "undefined",
    "unravel",
]
