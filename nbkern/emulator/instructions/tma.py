"""Bulk copies between global and shared memory: of a tensor's box, or of plain bytes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nbkern.emulator.faults import Fault, UnsupportedPtx
from nbkern.emulator.instructions.boxes import BOX_ALIGNMENT, Box, PixelBox
from nbkern.emulator.instructions.decoding import Instruction, Step, do_nothing, instruction
from nbkern.emulator.instructions.mbarrier import barrier_at, offset_of
from nbkern.emulator.instructions.swizzle import CHUNK
from nbkern.emulator.machine.clocks import NEVER
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.in_flight import Operation
from nbkern.emulator.machine.lanes import WARP
from nbkern.emulator.machine.mbarrier import Mbarrier
from nbkern.emulator.machine.spaces import allocation_of, misaligned
from nbkern.emulator.tensor_map import TiledTensor, decode_tensor_map
from nbkern.emulator.text.operands import Address, Operand
from nbkern.plan.image import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES

Scalar = Callable[[Crew, int], int]  # one thread's value of an operand


def _scalar(it: Instruction, operand: Operand, type: str) -> Scalar:
    read = it.reader(operand, type)

    def value(crew: Crew, lane: int) -> int:
        values = read(crew)
        return int(values[lane % len(values)])

    return value


def _tensor_box(it: Instruction, operand: Operand, writes: bool) -> Callable[[Crew, int], Box]:
    it.ignore("tile")
    offsets = _im2col_offsets(it) if not writes and it.flag("im2col") else []
    rank = int(it.required("1d", "2d", "3d", "4d", "5d")[0])
    if not isinstance(operand, Address) or len(operand.coordinates) != rank:
        raise ValueError(f"it needs a tensor map and {rank} coordinates")
    place, coordinates = _scalar(it, operand, "s64"), [_scalar(it, it_, "s32") for it_ in operand.coordinates]

    def box(crew: Crew, lane: int) -> Box:
        tensor, corner = _tensor_at(crew, place(crew, lane), lane), [read(crew, lane) for read in coordinates]
        if len(tensor.sizes) != rank:
            raise Fault(
                "operand", f"A copy with {rank} coordinates uses a tensor map of {len(tensor.sizes)} axes.", lane=lane
            )
        if corner[0] * tensor.itemsize % CHUNK:
            raise misaligned("the corner of this copy's box", tensor.address + corner[0] * tensor.itemsize, CHUNK, lane)
        if writes and min(corner) < 0:
            raise Fault(
                "bounds", f"Out of bounds: a TMA store cannot start at the negative coordinates {corner}.", lane=lane
            )
        if tensor.swizzle > tensor.box[0] * tensor.itemsize:
            raise UnsupportedPtx("The emulator does not model a TMA box whose rows are narrower than its swizzle.")
        if len(offsets) != (rank - 2 if tensor.walk else 0):
            raise Fault("operand", "A copy and its tensor map must both be tiled, or both in im2col mode.", lane=lane)
        if offsets:
            return PixelBox(crew, lane, tensor, corner, [read(crew, lane) for read in offsets])
        return Box(crew, lane, tensor, corner, writes, BOX_ALIGNMENT)

    return box


def _im2col_offsets(it: Instruction) -> list[Scalar]:
    if len(it.operands) < 4 or not isinstance(offsets := it.operands[3], tuple):
        raise ValueError("im2col mode needs a vector of offsets")
    return [_scalar(it, offset, "u16") for offset in offsets]


def _tensor_at(crew: Crew, address: int, lane: int) -> TiledTensor:
    if address % TENSOR_MAP_ALIGNMENT:
        raise misaligned("this tensor map", address, TENSOR_MAP_ALIGNMENT, lane)
    allocation = allocation_of(crew, address, TENSOR_MAP_BYTES, False, lane)
    tensor = decode_tensor_map(allocation.view(address - allocation.base, TENSOR_MAP_BYTES).tobytes())
    if tensor is None:
        raise Fault("operand", f"The bytes at {address:#x} are not a tensor map.", lane=lane)
    return tensor


def _byte_run(it: Instruction, operand: Operand, writes: bool) -> Callable[[Crew, int], Box]:
    place, length = _scalar(it, operand, "s64"), _scalar(it, it.operands[2], "u32")

    def box(crew: Crew, lane: int) -> Box:
        address, nbytes = place(crew, lane), length(crew, lane)
        if address % CHUNK:
            raise misaligned("this copy's global memory", address, CHUNK, lane)
        if nbytes % CHUNK or not nbytes:
            raise Fault("operand", f"A bulk copy's size must be a positive multiple of 16, not {nbytes}.", lane=lane)
        return Box(crew, lane, TiledTensor(address, 1, 0, (nbytes,), (1,), (nbytes,)), [0], writes, CHUNK)

    return box


@instruction("cp.async.bulk.tensor", "cp.async.bulk")
def bulk_copy(it: Instruction) -> Step:
    it.ignore("L2::cache_hint")
    is_tensor, destination, source = it.name.endswith("tensor"), it.space(), it.space()
    decode_box = _tensor_box if is_tensor else _byte_run
    if (destination, source) == ("global", "shared"):
        it.required("bulk_group")
        return _store(decode_box(it, it.operands[0], True), _scalar(it, it.operands[1], "u32"))
    if source != "global" or destination not in ("shared", "cluster"):
        raise ValueError("it models bulk copies only between global and shared memory")
    it.required("mbarrier::complete_tx::bytes")
    rest = it.operands[2 if is_tensor else 3 :]
    further = [operand for operand in rest[1:] if not isinstance(operand, tuple)]
    mask = _scalar(it, further[0], "b16") if it.flag("multicast::cluster") else None
    place, signal = _scalar(it, it.operands[0], "u32"), _scalar(it, rest[0], "u32")
    return _load(decode_box(it, it.operands[1], False), place, signal, mask, destination == "cluster")


def _load(
    box_of: Callable[[Crew, int], Box], place: Scalar, signal: Scalar, mask: Scalar | None, in_cluster: bool
) -> Step:
    def step(crew: Crew) -> None:
        stride, size = crew.grid.shared_stride, crew.cluster.size
        for lane in crew.active.index.tolist():
            box = box_of(crew, lane)
            offsets = box.offsets_at(crew, place(crew, lane), in_cluster, lane)
            barrier, home = offset_of(crew, signal(crew, lane), in_cluster, lane), int(offsets[0]) // stride
            ranks = mask(crew, lane) if mask else 1 << home
            if not 0 < ranks < 2**size:
                raise Fault("operand", f"The multicast mask {ranks:#b} does not fit a cluster of {size}.", lane=lane)
            if not mask and barrier // stride != home:
                raise Fault("operand", "A copy's mbarrier must be in the block that it copies to.", lane=lane)
            for rank in range(size):
                if ranks >> rank & 1:
                    target = barrier_at(crew, rank * stride + barrier % stride, crew.lanes(1 << lane))
                    _start_load(crew, lane, box, offsets + (rank - home) * stride, target)

    return step


def _start_load(crew: Crew, lane: int, box: Box, offsets: np.ndarray, barrier: Mbarrier) -> None:
    cluster, block, source = crew.cluster, barrier.block, crew.origin(lane)
    pieces = cluster.shadow.pieces(offsets, CHUNK)
    clock = crew.clocks.table[crew.first_warp + lane // WARP]
    cluster.shadow.async_write(pieces, clock, barrier.agent, NEVER + source, box.swizzle)

    def land() -> None:
        cluster.shared.reshape(-1, CHUNK)[offsets // CHUNK] = box.read()
        cluster.shadow.written[pieces] = barrier.time + source
        del block.loads_in_flight[operation]
        block.visit({barrier.agent: barrier.time + source})
        barrier.deliver(box.nbytes)

    operation = Operation(land)
    block.loads_in_flight[operation] = source
    cluster.start(operation)


def _store(box_of: Callable[[Crew, int], Box], place: Scalar) -> Step:
    def start(crew: Crew, lane: int) -> None:
        box, cluster, warp = box_of(crew, lane), crew.cluster, crew.first_warp + lane // WARP
        offsets, time = box.offsets_at(crew, place(crew, lane), False, lane), crew.bulk_stores.next_time()
        pieces, agent = cluster.shadow.pieces(offsets, CHUNK), crew.clocks.bulk_stores + warp
        cluster.shadow.async_read(pieces, crew.clocks.table[warp], agent, time + crew.origin(lane))
        on_its_way = []

        def read() -> None:
            on_its_way.append(cluster.shared.reshape(-1, CHUNK).take(offsets // CHUNK, axis=0))

        def write() -> None:
            box.write(on_its_way.pop())
            crew.grid.changes += 1

        crew.bulk_stores.add(Operation(read, write), np.array([lane]), time)

    def step(crew: Crew) -> None:
        for lane in crew.active.index.tolist():
            start(crew, lane)

    return step


@instruction("cp.async.bulk.commit_group")
def commit(it: Instruction) -> Step:
    return lambda crew: crew.bulk_stores.commit()


@instruction("cp.async.bulk.wait_group")
def wait(it: Instruction) -> Step:
    only_reads, allowed = it.flag("read"), it.constant(0)
    return lambda crew: crew.bulk_stores.wait(allowed, only_reads)


@instruction("cp.async.bulk.prefetch")
def prefetch(it: Instruction) -> Step:
    it.ignore("tensor", "1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "im2col", "L2::cache_hint")
    return do_nothing
