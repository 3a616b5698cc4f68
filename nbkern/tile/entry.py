"""Makes a kernel of a user's function: describes its parameters, and does what each kernel must do first and last."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Kernel, Parameter, Scalar, bind
from nbkern.plan import toolkit
from nbkern.plan.dtypes import DType, bool_, int32, int64
from nbkern.plan.image import POINTER
from nbkern.plan.strided import StridedAccess
from nbkern.plan.toolkit import Declared, UserKernel
from nbkern.tile.arrays import InputArray, OutputArray, TiledInput, TiledOutput
from nbkern.tile.block import PlannedBlock
from nbkern.tile.im2col import Im2colArray, Im2colTiles
from nbkern.tile.schedule import Place, PlannedSchedule
from nbkern.tile.strided import StridedArray
from nbkern.tile.threads import block_count, block_index, cluster_rank
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.tma_writer import TmaWriter

_wgmma = bind("wgmma")


@dataclass(frozen=True)
class Tasks:
    """A user's schedule, which deals out whole tiles."""

    _schedule: PlannedSchedule
    _batch_axes: int

    def cursor(self) -> _Cursor:
        return _Cursor(self, block_index() // self._schedule.tiling.cluster)


@dataclass(frozen=True)
class _Cursor:
    tasks: Tasks
    patch: Scalar

    @property
    def more(self) -> Scalar:
        return self.patch < self.tasks._schedule.whole

    @property
    def item(self) -> Place:
        """Its batch is in the order of an array's axes."""
        schedule = self.tasks._schedule
        place = schedule.place(self.patch, cluster_rank(schedule.tiling.cluster))
        return replace(place, batch=place.batch[: self.tasks._batch_axes][::-1])

    def following(self) -> _Cursor:
        return _Cursor(self.tasks, self.patch + block_count() // self.tasks._schedule.tiling.cluster)


def build(user: UserKernel) -> Kernel:
    block = PlannedBlock(user.block)
    parameters = {name: _describe(user, declared) for name, declared in user.parameters}

    def enter(arguments: list[Any]) -> list[Any]:
        block.enter(*(getattr(it, name, None) for it in arguments for name in ("_by_tma", "_target")))
        return [_after_entry(it) if type(it) is InputArray else it for it in arguments]

    def leave() -> None:
        for ring in user.block.pipelines:
            if ring.multicast:
                block.pipeline(ring.name).close_if_producer()
        for output in [it for it in parameters.values() if isinstance(it, TiledOutput)][:1]:
            output._writer.close()

    return Kernel(user.body, user.block, parameters, enter, leave)


def as_kernel(block: Any) -> Callable[[Callable[..., None]], Kernel]:
    """As `nbkern.kernel`, for a kernel that an operation's planner launches. `array_argument` fills its arrays."""
    return lambda body: build(UserKernel(body, block._plan, _annotated(body)))


def _annotated(body: Callable[..., None]) -> tuple[tuple[str, Declared], ...]:
    return tuple((name, it.annotation) for name, it in inspect.signature(body).parameters.items())


def _after_entry(array: InputArray) -> InputArray:
    """Its loads may move, but not ahead of the wait for the stream's previous kernel."""
    (pointer,) = _wgmma.pin((array._pointer,), registers=1, type=int64)
    return replace(array, _pointer=pointer)


def _describe(user: UserKernel, declared: Declared) -> Any:
    if isinstance(declared, DType):
        return Parameter(declared)
    if isinstance(declared, toolkit.Schedule):
        return Tasks(PlannedSchedule(user.tiling(declared)), declared.ndim - 2)
    shape = (Parameter(int32),) * declared.ndim
    if isinstance(declared, toolkit.Loaded):
        copies, access, dtype = user.copies_of(declared), user.access(declared), user.dtype_of(declared)
        by_tma: GlobalTiles = GlobalTiles.describe(access)
        by_threads: Any = StridedArray.describe(StridedAccess(dtype))
        if isinstance(declared, toolkit.InputImages):
            shape, rank = shape[:2], len(declared.taps)
            by_tma, by_threads = Im2colTiles.of_rank(access, rank), Im2colArray.describe(dtype, rank)
        return TiledInput(
            shape, declared.tile, by_tma if "tma" in copies else None, by_threads if "cp.async" in copies else None
        )
    if isinstance(declared, toolkit.OutputTiles):
        plan = declared.writer
        writer = TmaWriter(plan.layout, PlannedBlock(user.block).scratch(plan.staging.name), plan.warps, defers=False)
        return TiledOutput(shape, writer, GlobalTiles.describe(user.access(declared)))
    geometry = declared.dtype, shape, (Parameter(int64),) * declared.ndim, Parameter(POINTER), declared.vec
    if isinstance(declared, toolkit.Input):
        return InputArray(*geometry)
    return OutputArray(*geometry, Parameter(bool_), toolkit.fragment_warps(user.block))
