"""atom and red, and the fences that order them."""

import numpy as np

from nbkern.emulator.floats import exact_sum
from nbkern.emulator.instructions.decoding import (
    FLOAT_TYPES,
    SCOPES,
    TYPES,
    Instruction,
    Step,
    bits_of,
    do_nothing,
    instruction,
)
from nbkern.emulator.instructions.floating import Function, extreme, format_of, on_elements
from nbkern.emulator.instructions.loads import rows_of, vector_length
from nbkern.emulator.instructions.warp import REDUCTIONS
from nbkern.emulator.machine import transfers
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.spaces import Target, locate

_INTEGER: dict[str, Function] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: old ^ (old ^ new) * (old == expected),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _float_update(name: str, type: str, flushes: bool) -> Function:
    form = format_of(type)

    def add(old: np.ndarray, term: np.ndarray) -> np.ndarray:
        return form.encode(*exact_sum(form.decode(old), form.decode(term)))

    if name != "add":
        return on_elements(extreme(form, name == "max"), type)
    return on_elements((lambda old, term: form.flush(add(form.flush(old), form.flush(term)))) if flushes else add, type)


@instruction("atom", "red")
def atomic(it: Instruction) -> Step:
    it.ignore("noftz", "L2::cache_hint", *SCOPES)
    order = it.option("relaxed", "acquire", "release", "acq_rel") or "relaxed"
    space, count, type, first = it.space(), vector_length(it), it.type(), int(it.name == "atom")
    if type in FLOAT_TYPES:
        name = it.required("add", "min", "max")
        # Only in global memory does a float32 addition flush subnormals.
        updates = {
            place: _float_update(name, type, type == "f32" and place == "global") for place in ("global", "shared")
        }
        type = bits_of(type)
    else:
        name = it.required(*_INTEGER)
        updates = dict.fromkeys(("global", "shared"), _INTEGER[name])
    dtype, address = TYPES[type], it.address(first, space)
    writers = [it.writer(operand, type) for operand in it.vector(0, count)] if first else []
    sources = range(first + 1, first + (3 if name == "cas" else 2))
    operands = [[it.reader(operand, type) for operand in it.vector(index, count)] for index in sources]
    nbytes = count * dtype.itemsize
    if space != "global":
        it.may_store_to_shared(nbytes)

    def step(crew: Crew) -> None:
        active = crew.active
        addresses, values = active.take(address(crew)), [rows_of(crew, readers, dtype) for readers in operands]
        found, changes = np.empty((active.count, count), dtype), crew.grid.changes
        for target in locate(crew, space, addresses, active.index, nbytes, writes=True):
            if target.space == "shared":
                crew.cluster.shadow.atomic(crew.cluster.shadow.access(crew, target.offsets, nbytes, target.lanes))
            update = updates.get(target.space, updates["shared"])
            found[target.chosen] = _apply(crew, target, update, [value[target.chosen] for value in values])
            transfers.release(crew, target, order)
            if writers:
                transfers.acquire(crew, target, order)
        for write, column in zip(writers, active.spread(np.ascontiguousarray(found.T)), strict=False):
            write(crew, column)
        if crew.grid.changes == changes:
            crew.polled(addresses.tobytes() + found.tobytes())

    return step


def _apply(crew: Crew, target: Target, update: Function, values: list[np.ndarray]) -> np.ndarray:
    """Threads go in a random order. Each round serves one thread at every address that still has any."""
    cells = target.data.view(values[0].dtype).reshape(-1, values[0].shape[1])
    index, found = target.offsets // values[0][0].nbytes, np.empty_like(values[0])
    queue = np.frombuffer(crew.grid.random.randbytes(2 * len(index)), np.uint16)
    order = np.lexsort((queue, index))
    place_in_queue = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    for turn in range(int(place_in_queue.max()) + 1):
        served = order[place_in_queue == turn]
        old = found[served] = cells[index[served]]
        new = update(old.ravel(), *(value[served].ravel() for value in values))
        cells[index[served]] = new.reshape(old.shape)
        crew.grid.changes += old.tobytes() != new.tobytes()
    return found


@instruction("fence", "membar")
def fence(it: Instruction) -> Step:
    it.ignore("sc", "acq_rel", "acquire", "release", "gl", *SCOPES)
    only_mbarriers = it.flag("mbarrier_init")
    return lambda crew: crew.clocks.fence(crew.warps(crew.active.bits), only_mbarriers)


@instruction("fence.proxy.async")
def proxy_fence(it: Instruction) -> Step:
    if it.space() == "global":
        return do_nothing
    return lambda crew: crew.clocks.proxy_fence(crew.warps(crew.active.bits))
