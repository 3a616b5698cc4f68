"""The plan of the fused MLP: its tiles, and how shared memory is divided among them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from nbkern.plan.block import WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import Tile, TmaAccess, store_piece

ROWS = 64  # of a warpgroup
STEP = 64  # hidden values of each row that are made at a time; the inputs and outputs are padded to a multiple too
WIDEST = 256  # inputs, whose tile stays in shared memory; or outputs, whose sums stay in registers

_SHARED_BYTES = 226 * 1024  # of a Hopper block, less room for the barriers
_USUAL_STEPS = 256 // STEP  # of a hidden width whose weights should stay in shared memory


@dataclass(frozen=True)
class HopperMlp:
    """It serves any hidden width."""

    dtype: DType
    result_dtype: DType
    inputs: int  # padded
    outputs: int
    activation: FunctionPlan  # of the first product's sums
    epilogue: FunctionPlan  # of the second's

    @property
    def warpgroups(self) -> int:
        """A third keeps the tensor cores busy where products are short beside the activation."""
        return 3 if self.outputs <= 128 and self.inputs + self.outputs <= 256 else 2

    @property
    def tiling(self) -> Tiling:
        return Tiling(ROWS * self.warpgroups, self.outputs, STEP)

    @property
    def tiles(self) -> dict[str, Tile]:
        shapes = {"x": (ROWS, self.inputs), "weight0": (STEP, self.inputs), "weight1": (self.outputs, STEP)}
        return {name: Tile(*shape, self.dtype) for name, shape in shapes.items()}

    @property
    def accesses(self) -> dict[str, TmaAccess]:
        """Rows beyond an edge are left out. Those of `weight0` give hidden values that the kernel clears."""
        loads = {name: TmaAccess(tile, unsummed="rows") for name, tile in self.tiles.items()}
        return loads | {"result": TmaAccess(store_piece(STEP, self.result_dtype))}

    @property
    def x_stages(self) -> int:
        """For each warpgroup."""
        return self._depths[0]

    @property
    def weight_stages(self) -> int:
        return self._weight_stages(*self._depths)

    @property
    def _depths(self) -> tuple[int, int]:
        """Stages of x, and staging buffers of a warp. Each is doubled unless that costs a usual step's weights."""
        return max(((2, 2), (1, 2), (1, 1)), key=lambda depths: min(self._weight_stages(*depths), _USUAL_STEPS))

    def _weight_stages(self, x_stages: int, buffers: int) -> int:
        (x, weight0, weight1), staging = (tile.bytes for tile in self.tiles.values()), self._staging(buffers)
        taken = self.warpgroups * x_stages * x + staging.count * staging.tile.bytes
        return (_SHARED_BYTES - taken) // (weight0 + weight1)

    def _staging(self, buffers: int) -> ScratchPlan:
        piece = self.accesses["result"].tile
        return ScratchPlan("result", piece, min(buffers, self.outputs // piece.columns) * WARPGROUP * self.warpgroups)

    @functools.cached_property
    def block(self) -> BlockPlan:
        warps, tiles = WARPGROUP * self.warpgroups, self.tiles
        consumer, producer = (160, 32) if self.warpgroups == 3 else (232, 40)
        roles = RolePlan("consumer", warps, consumer), RolePlan("producer", WARPGROUP, producer)
        # A stage of x always goes to the same warpgroup, so none can run a lap ahead, where parities would deceive it.
        of_x = PipelinePlan("x", self.x_stages * self.warpgroups, (("tile", tiles["x"]),), WARPGROUP)
        of_weights = (
            PipelinePlan(name, self.weight_stages, (("tile", tiles[name]),), warps) for name in ("weight0", "weight1")
        )
        return BlockPlan(roles, (of_x, *of_weights), (self._staging(self._depths[1]),), overlaps_previous=True)
