"""A user's block plan, and the parts that it is made of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.plan.block import (
    MAX_CLUSTER,
    MAX_THREADS,
    REDUCER_SLAB,
    WARP,
    BlockPlan,
    PipelinePlan,
    RolePlan,
    ScratchPlan,
)
from nbkern.plan.dtypes import DType, bfloat16, float16, float32
from nbkern.plan.tiles import Tile, store_piece
from nbkern.plan.toolkit import WriterPlan, check_count, fragment_warps
from nbkern.tile.block import PlannedBlock
from nbkern.tile.block import Role as PlannedRole
from nbkern.tile.collectives import BlockReducer
from nbkern.tile.mma import WarpMma
from nbkern.tile.ring import Ring
from nbkern.tile.scratch_tile import ScratchTile
from nbkern.tile.wgmma import Wgmma

_STAGE_METHODS = ("beside", "commit", "release")
_BUFFERS = 2  # of a writer, for each warp: one is filled while TMA reads the other


@dataclass(frozen=True)
class Role:
    """A part of a `Block`: the warps that take one branch of a warp-specialized kernel.

    Roles get their warps in the order given, and those that read a pipeline must come first. In the kernel, a role has:

    - `is_mine`, which is true in the role's threads.
    - `is_leader`, which is true in one of them. Whole warps must ask for it.
    - `sync()`, a barrier for the role's threads.
    - `enter()`, which takes the role's `registers`. It comes first in the role's branch.

    Args:
        warps: The number of warps.
        registers: The registers that each thread has after `enter()`, on Hopper. To trade registers, every role must be
            a multiple of 4 warps and ask for a multiple of 8.
    """

    warps: int
    registers: int | None = None

    def __post_init__(self) -> None:
        check_count("warps", self.warps, 1, MAX_THREADS // WARP)
        if self.registers is not None:
            check_count("registers", self.registers, 24, 256)


class TmaPipeline:
    """A part of a `Block`: a ring of stages that one thread fills by TMA. It needs Hopper or later.

    The producer, which may be a reader too, calls `empty = ring.acquire()`, loads each of the stage's tiles once with
    `empty.name.load(array, row, column)`, and calls `empty.commit()`. Each reading warp calls `stage = ring.wait()`,
    uses each `stage.name` as a `SharedTile`, and calls `stage.release()`. That gives the stage back once the warp's
    loads from it have returned.

    Args:
        stages: The ring's depth.
        read_by: The name of the role that reads it, or a tuple of names. A block with no roles needs none.
        multicast: Whether the blocks of a cluster fill each other's stages. They must then all take the same number of
            steps.
        **tiles: The tiles of a stage, by name.
    """

    def __init__(
        self, stages: int, *, read_by: str | tuple[str, ...] = (), multicast: bool = False, **tiles: Tile
    ) -> None:
        self._stages, self._tiles, self._multicast = stages, _checked_tiles(stages, tiles), bool(multicast)
        self._readers = (read_by,) if isinstance(read_by, str) else tuple(read_by)


class CpAsyncPipeline:
    """A part of a `Block` with no roles: a ring of stages that all threads fill with cp.async, and read.

    It has the steps of a `TmaPipeline`, but all threads take every one. They fill `ring.lookahead` stages first, and
    one more after reading each. Past the last tile they must still call `acquire(needed=False)` and `commit()`.
    `ring.restart()` begins another such run.

    Args:
        stages: The ring's depth.
        **tiles: The tiles of a stage, by name.
    """

    def __init__(self, stages: int, **tiles: Tile) -> None:
        self._stages, self._tiles = stages, _checked_tiles(stages, tiles)


class Writer:
    """A part of a `Block`: the shared memory through which `OutputTiles` are stored.

    Args:
        mma: The `Wgmma` or `WarpMma` whose fragments it stores.
        dtype: The type that they are rounded to, which is float16, bfloat16 or float32.
    """

    def __init__(self, mma: Wgmma | WarpMma, dtype: DType) -> None:
        if not isinstance(mma, Wgmma | WarpMma):
            raise TypeError(f"mma is {mma!r}; it must be the tile.Wgmma or tile.WarpMma whose sums are stored.")
        if not isinstance(dtype, DType) or dtype not in (float16, bfloat16, float32):
            raise TypeError(f"dtype is {dtype!r}; a Writer stores tile.float16, tile.bfloat16 or tile.float32.")
        self._layout, self._piece = mma.layout, store_piece(mma.layout.warp_columns, dtype)


class Reducer:
    """A part of a `Block`: the shared memory for reductions over all its threads.

    In the kernel, `sum(x)`, `max(x)` and `min(x)` give every thread the result. A tuple of up to four numbers gives a
    tuple, for the same two barriers. `cumsum(x)` is the sum over the threads up to and including this one. All threads
    must make the call. The order is fixed, a NaN propagates, and bools count as int32.
    """


@dataclass(frozen=True, init=False)
class Block:
    """Declares a kernel's thread block and its shared memory. Each part becomes an attribute, for the kernel to use.

    A kernel can use only the block that it was declared with. It sets up the block's barriers before its first
    statement, and finishes its stores after the last.

    A `Tile` among the parts is uninitialised scratch. It is read like a `SharedTile`, and written with
    `block.name[i, j] = value`, `block.name.fill(fragment)` or the atomics of an `Output`. Its indices are not checked.
    Put a barrier between its writers and its readers. If wgmma reads it, each writer must call `block.name.fence()`
    before that barrier.

    Args:
        warps: The number of warps, in a block with no roles.
        cluster: The number of blocks in a cluster, up to 8. More than one needs Hopper or later.
        blocks_per_sm: How many blocks must fit on an SM together. This limits each thread's registers.
        **parts: Any `Role`, `TmaPipeline`, `CpAsyncPipeline`, `Writer`, `Reducer` or `Tile`, by name.
    """

    _plan: BlockPlan
    _writers: tuple[WriterPlan, ...]

    def __init__(
        self,
        *,
        warps: int | None = None,
        cluster: int = 1,
        blocks_per_sm: int = 1,
        **parts: Role | TmaPipeline | CpAsyncPipeline | Writer | Reducer | Tile,
    ) -> None:
        check_count("cluster", cluster, 1, MAX_CLUSTER)
        check_count("blocks_per_sm", blocks_per_sm, 1, 32)
        for name, part in parts.items():
            if name.startswith("_") or not isinstance(
                part, Role | TmaPipeline | CpAsyncPipeline | Writer | Reducer | Tile
            ):
                raise TypeError(
                    f"{name} is {part!r}. Beside warps, cluster and blocks_per_sm, a block takes a Role, TmaPipeline, "
                    "CpAsyncPipeline, Writer, Reducer or Tile under any name with no leading underscore."
                )
        roles = _roles(warps, _of_kind(parts, Role))
        rings = _of_kind(parts, TmaPipeline | CpAsyncPipeline)
        readers = {name: _readers(name, ring, roles) for name, ring in rings.items()}
        pipelines = tuple(_pipeline(name, ring, sum(map(roles.get, readers[name]))) for name, ring in rings.items())  # type: ignore[arg-type]
        working = _working_warps(roles, {role for names in readers.values() for role in names})
        writers = tuple(
            WriterPlan(ScratchPlan(name, writer._piece, _BUFFERS * working), writer._layout, working)
            for name, writer in _of_kind(parts, Writer).items()
        )
        registers = {name: role.registers for name, role in _of_kind(parts, Role).items()}
        role_plans = tuple(RolePlan(name, count, registers.get(name)) for name, count in roles.items())
        scratch = tuple(ScratchPlan(name, tile, 1) for name, tile in _of_kind(parts, Tile).items())
        scratch += tuple(writer.staging for writer in writers)
        scratch += tuple(ScratchPlan(name, REDUCER_SLAB, 1) for name in _of_kind(parts, Reducer))
        plan = BlockPlan(role_plans, pipelines, scratch, cluster, blocks_per_sm, overlaps_previous=True)
        object.__setattr__(self, "_plan", plan)
        object.__setattr__(self, "_writers", writers)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        parts = self._parts()
        if name not in parts:
            raise AttributeError(f"the block has no {name}; it has {', '.join(parts)}")
        return parts[name]

    def _is_foreign(self, value: Any) -> bool:
        """Whether it is an unlike block or a part of one, whose offsets and counts mean nothing in this."""
        if isinstance(value, Block):
            return value != self
        return (
            isinstance(value, PlannedRole | Ring | ScratchTile | BlockReducer) and value not in self._parts().values()
        )

    def _parts(self) -> dict[str, Any]:
        block, warps = PlannedBlock(self._plan), fragment_warps(self._plan)
        parts: dict[str, Any] = {role.name: block.role(role.name) for role in self._plan.roles}
        parts |= {ring.name: block.pipeline(ring.name) for ring in self._plan.pipelines}
        for it in self._plan.scratch:
            offset, is_reducer = self._plan.shared.data[it.name], it.tile == REDUCER_SLAB
            parts[it.name] = (
                BlockReducer(offset, self._plan.threads // WARP) if is_reducer else ScratchTile(it.tile, offset, warps)
            )
        return parts | {writer.staging.name: writer for writer in self._writers}


def _checked_tiles(stages: Any, tiles: dict[str, Any]) -> tuple[tuple[str, Tile], ...]:
    check_count("stages", stages)
    for name, tile in tiles.items():
        if not isinstance(tile, Tile):
            raise TypeError(f"{name} is {tile!r}; a pipeline's stage holds tiles, such as {name}=tile.Tile(...).")
        if name.startswith("_") or name in _STAGE_METHODS:
            raise ValueError(f"A stage's tile cannot be named {name}; choose another name.")
    return tuple(tiles.items())


def _of_kind(parts: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if isinstance(part, kind)}


def _roles(warps: int | None, named: dict[str, Role]) -> dict[str, int]:
    """The warps of each."""
    if (warps is None) == (not named):
        raise TypeError("A block takes either warps=count, or roles such as consumer=tile.Role(warps=4).")
    return {name: role.warps for name, role in (named or {"worker": Role(warps)}).items()}  # type: ignore[arg-type]


def _readers(name: str, ring: TmaPipeline | CpAsyncPipeline, roles: dict[str, int]) -> set[str]:
    if isinstance(ring, CpAsyncPipeline):
        if len(roles) > 1:
            raise ValueError(f"The whole block fills {name} with cp.async, so it cannot have roles; use a TmaPipeline.")
        return set(roles)
    readers = set(ring._readers or (roles if len(roles) == 1 else ()))
    if not readers or not readers <= set(roles):
        raise ValueError(f"{name} has read_by={ring._readers}; name the roles that read it, among {', '.join(roles)}.")
    return readers


def _pipeline(name: str, ring: TmaPipeline | CpAsyncPipeline, reading_warps: int) -> PipelinePlan:
    if isinstance(ring, CpAsyncPipeline):
        return PipelinePlan(name, ring._stages, ring._tiles, reading_warps, copies="cp.async")
    return PipelinePlan(name, ring._stages, ring._tiles, reading_warps, ring._multicast)


def _working_warps(roles: dict[str, int], readers: set[str]) -> int:
    """Those that may hold fragments, whose layouts count warps from the block's first."""
    if readers != set(list(roles)[: len(readers)]):
        raise ValueError(
            f"Roles get their warps in order, and those that read a pipeline come first: {sorted(readers)}."
        )
    return sum(warps for name, warps in roles.items() if name in readers or not readers)
