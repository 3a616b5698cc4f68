"""Plans a launch of a user's kernel: checks its arrays, repacks those that it cannot take, and fills its parameters."""

from __future__ import annotations

import functools
import re
from typing import Any

from nbkern.errors import CompileError, DeviceError
from nbkern.launch import cache
from nbkern.launch.operation import Operation
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.kernel.images import images_argument, usable_images
from nbkern.ops.kernel.signature import KernelSignature, length_names
from nbkern.ops.repack import contiguous_copy, copy, repacked
from nbkern.plan.arithmetic import MAX_COUNT, MAX_LENGTH
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType
from nbkern.plan.image import KernelSpec
from nbkern.plan.program import Program, Request, Work, numbered
from nbkern.plan.schedule import Division
from nbkern.plan.strided import array_argument, has_vectors, is_plain, strided
from nbkern.plan.tiles import CHUNK, aligned_major, suits_tma_stores
from nbkern.plan.toolkit import Array, Input, InputImages, InputTiles, Output, OutputTiles, Schedule, UserKernel
from nbkern.plan.traced import least, most
from nbkern.plan.view import View
from nbkern.runtime.options import current_options

BLOCKS = "[blocks]"  # among the scalars
_LACKING = re.compile(r"(?:Instruction|Feature|Modifier) '(.+?)'.* (?:not supported on|requires) \.target")


def operation_of(signature: KernelSignature) -> Operation:
    user = signature.describe()
    arrays = {name: it for name, it in signature.parameters if isinstance(it, Array)}
    written = tuple(name for name, it in arrays.items() if isinstance(it, Output | OutputTiles))
    planner = functools.partial(_plan, user, arrays)
    return Operation(signature.name, tuple(arrays), planner, updates=written, takes_literals=False)


def _plan(user: UserKernel, arrays: dict[str, Array], request: Request) -> Program:
    scalars: dict[str, Any] = dict(request.scalars)
    schedules = {name: it for name, it in user.parameters if isinstance(it, Schedule)}
    program = ProgramBuilder(request, None)
    given = dict(zip(arrays, program.inputs, strict=True))
    for name, view in given.items():
        _check_array(name, view, user.dtype_of(arrays[name]), arrays[name])
    spec = _compiled(user, request.card)
    shapes = {name: tuple(map(scalars.pop, length_names(name, it))) for name, it in schedules.items()}
    if (blocks := scalars.pop(BLOCKS, None)) is None:
        blocks = max(_persistent_blocks(user, schedules[name], shape, program) for name, shape in shapes.items())
    if blocks == 0:
        return program.finish("")

    arguments = scalars | {name: _schedule(user, name, schedules[name], it, blocks) for name, it in shapes.items()}
    used = {name: _usable(program, name, it, arrays[name], name in request.overwritten) for name, it in given.items()}
    arguments |= {name: _array(user, name, arrays[name], view) for name, view in used.items()}
    least_work = Work(bytes_moved=sum(view.layout.size * view.dtype.itemsize for view in given.values()))
    program.launch_spec(spec, blocks, arguments, "run the kernel", least_work)
    for name, view in given.items():
        if isinstance(arrays[name], Output | OutputTiles) and used[name] is not view:
            copy(program, used[name], view, f"copy {name} back")
    return program.finish("")


def _check_array(name: str, view: View, dtype: DType, declared: Array) -> None:
    if view.dtype != dtype:
        raise TypeError(f"{name} has dtype {view.dtype}, but the kernel declares it as {dtype}; convert it first.")
    if len(view.shape) != declared.ndim:
        raise ValueError(f"{name} has shape {view.shape}, but the kernel declares it with ndim={declared.ndim}.")
    if isinstance(declared, Input | Output) and view.shape[-1] % declared.vec:
        raise ValueError(f"{name} has shape {view.shape}, but its last axis must be a multiple of vec={declared.vec}.")
    if any(length > MAX_LENGTH for length in view.shape):
        raise ValueError(f"{name} has shape {view.shape}; an axis can have {MAX_LENGTH:,} elements at most.")


def _compiled(user: UserKernel, card: Card) -> KernelSpec:
    """The block shows some of what a kernel needs of the card, and ptxas finds the rest."""
    spec, lacking = KernelSpec("nbkern.tile.entry:build", (user,)), _lacking(user, card)
    if lacking is None:
        try:
            if not (options := current_options()).note_kernel:  # `precompile` does that later
                cache.get_image(spec, card.target, options.debug)
            return spec
        except CompileError as error:
            found = _LACKING.search(str(error))
            if found is None:
                raise
            lacking = found[1]
    raise DeviceError(
        f"{user.body.__name__} uses {lacking}, which the {card.name} ({card.target}) does not have. Run it on a "
        'Hopper GPU, or on the emulator\'s with nbkern.options(device="emulator", card="H100").'
    )


def _lacking(user: UserKernel, card: Card) -> str | None:
    block, stores_tiles = user.block, any(isinstance(it, OutputTiles) for _, it in user.parameters)
    copies = {ring.copies for ring in block.pipelines}
    needs = {
        "TMA": ("tma" in copies or stores_tiles, (9, 0)),
        "clusters": (block.cluster > 1, (9, 0)),
        "cp.async": ("cp.async" in copies, (8, 0)),
    }
    return next((name for name, (is_used, least) in needs.items() if is_used and card.capability < least), None)


def _persistent_blocks(user: UserKernel, schedule: Schedule, shape: tuple[int, ...], program: ProgramBuilder) -> int:
    block, card = user.block, program.card
    patches = user.tiling(schedule).count(shape)
    room = max(card.resident_clusters(block.cluster, block.resident_on(card)), 1)
    program.reasons.append(f"{patches * block.cluster:,} tiles, and room for {room * block.cluster:,} blocks at once.")
    return least(patches, room) * block.cluster


def _schedule(user: UserKernel, name: str, schedule: Schedule, shape: tuple[int, ...], blocks: int) -> dict[str, Any]:
    tiling = user.tiling(schedule)
    patches, workers = tiling.count(shape), blocks // tiling.cluster
    if patches + workers > MAX_COUNT:
        raise ValueError(f"{name} is {shape}, which makes {patches:,} tiles; {MAX_COUNT:,} is the most.")
    division = Division(patches, 1, most(least(workers, patches), 1), patches)
    return {"_schedule": division.argument(tiling, tuple(most(length, 1) for length in shape))}


def _usable(program: ProgramBuilder, name: str, view: View, declared: Array, is_overwritten: bool) -> View:
    """The array or a copy. That of an output starts with its contents too, since the kernel may write only some."""
    if isinstance(declared, Input | Output):
        is_reached = is_plain(view) if declared.vec == 1 else has_vectors(view, declared.vec)
        if not view.layout.size or (is_reached and not is_overwritten):
            return view
        if is_overwritten:
            reason = "an output overlaps it"
        elif is_plain(view):
            reason = f"its vectors of {declared.vec} elements are not contiguous and aligned"
        else:
            reason = "its elements are misaligned or byte-swapped"
        program.reasons.append(f"{name} is copied, because {reason}.")
        return contiguous_copy(program, view, f"repack {name}")
    if not view.layout.size:
        raise ValueError(f"{name} has shape {view.shape}, but an array that is moved in tiles cannot be empty.")
    if isinstance(declared, InputImages):
        return usable_images(program, name, view, is_overwritten)
    major = declared.tile.major if isinstance(declared, InputTiles) else "row"
    if is_overwritten:
        reason = "an output overlaps it"
    elif aligned_major(view, only=major) is None:
        reason = f"its tiles need each {major} to be contiguous and to start on {CHUNK} bytes"
    elif isinstance(declared, OutputTiles) and not suits_tma_stores(view):
        reason = f"TMA would write past the end of a row that is not a multiple of {CHUNK} bytes"
    else:
        return view
    program.reasons.append(f"{name} is copied, because {reason}.")
    return repacked(program, view, view.dtype, major, f"repack {name}")


def _array(user: UserKernel, name: str, declared: Array, view: View) -> dict[str, Any]:
    """For the records of `tile.arrays`."""
    if isinstance(declared, Input | Output):
        return array_argument(view)
    if isinstance(declared, InputImages):
        return images_argument(user, name, declared, view)
    by_tma = user.access(declared).argument(view)
    return {"shape": numbered(view.shape), "_by_tma": by_tma, "_target": by_tma, "_by_threads": strided(view)}
