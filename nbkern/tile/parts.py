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
    """Warps that run the same branch of a kernel. With `registers` (Hopper), each of their threads gets so many.

    In the kernel, `block.name` has `is_mine`, `is_leader`, `sync()`, and `enter()`, which takes the registers.
    """

    warps: int
    registers: int | None = None

    def __post_init__(self) -> None:
        check_count("warps", self.warps, 1, MAX_THREADS // WARP)
        if self.registers is not None:
            check_count("registers", self.registers, 24, 256)


class TmaPipeline:
    """A ring of `stages` stages, each with the named tiles, which one thread fills by TMA (Hopper and later).

    The producer calls `acquire()`, loads each of the stage's tiles, and calls `commit()`. Every warp of the roles
    that it is `read_by` calls `wait()` and then the stage's `release()`. With `multicast`, the blocks of a cluster
    fill each other's stages, and must all take the same number of steps.
    """

    def __init__(
        self, stages: int, *, read_by: str | tuple[str, ...] = (), multicast: bool = False, **tiles: Tile
    ) -> None:
        self._stages, self._tiles, self._multicast = stages, _checked_tiles(stages, tiles), bool(multicast)
        self._readers = (read_by,) if isinstance(read_by, str) else tuple(read_by)


class CpAsyncPipeline:
    """A ring of `stages` stages, each with the named tiles, which the whole block fills with cp.async and reads.

    It has the steps of a `TmaPipeline`, but all threads take each. They fill `lookahead` stages first, and one more
    after each `wait()`: past the end, with `acquire(needed=False)`. `restart()` begins another such run.
    """

    def __init__(self, stages: int, **tiles: Tile) -> None:
        self._stages, self._tiles = stages, _checked_tiles(stages, tiles)


class Writer:
    """Shared memory through which `mma`'s fragments are rounded to `dtype` and stored by TMA: see `OutputTiles`."""

    def __init__(self, mma: Wgmma | WarpMma, dtype: DType) -> None:
        if not isinstance(mma, Wgmma | WarpMma):
            raise TypeError(f"mma is {mma!r}; it must be the tile.Wgmma or tile.WarpMma whose sums are stored.")
        if not isinstance(dtype, DType) or dtype not in (float16, bfloat16, float32):
            raise TypeError(f"dtype is {dtype!r}; a Writer stores tile.float16, tile.bfloat16 or tile.float32.")
        self._layout, self._piece = mma.layout, store_piece(mma.layout.warp_columns, dtype)


class Reducer:
    """Shared memory through which all the block's threads combine numbers: `sum`, `max`, `min` and `cumsum`."""


@dataclass(frozen=True, init=False)
class Block:
    """A kernel's block: its roles, pipelines, writers, reducers and scratch tiles. Each becomes an attribute.

    `warps` is for a block with no roles. `cluster` is the number of blocks in a cluster (Hopper and later).
    `blocks_per_sm` must fit on one SM together, which bounds each thread's registers.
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
