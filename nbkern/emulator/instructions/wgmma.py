"""wgmma: a warpgroup's asynchronous matrix product. Each instruction's sum is taken in float64 and rounded once.

A product of FP8 keeps only 14 bits of that sum, and cuts the others off. That is about what Hopper does.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence

import numpy as np

from nbkern.emulator.faults import Fault, UnsupportedPtx
from nbkern.emulator.floats import FORMATS
from nbkern.emulator.instructions import fragments, sparse
from nbkern.emulator.instructions.decoding import TYPES, Instruction, Reader, Step, instruction
from nbkern.emulator.instructions.swizzle import CHUNK, swizzled
from nbkern.emulator.machine import reports
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARPGROUP
from nbkern.emulator.machine.pending import Pending, Value, eventual
from nbkern.emulator.machine.spaces import shared_offset
from nbkern.emulator.text.operands import Register

ROWS, WARPS, DEPTH_BYTES = 64, 4, 32
_SWIZZLES = (0, 128, 64, 32)
_U32 = np.dtype(np.uint32)
_KEPT_OF_FP8_SUMS = 0xFFFFFC00
Matrix = Callable[[], np.ndarray]  # read when the product is taken
Rounding = Callable[[np.ndarray], np.ndarray]


class Product:
    """One wgmma."""

    def __init__(self, crew: Crew, product: Matrix, start: Matrix | None, finish: Rounding, registers: int) -> None:
        self.in_flight = True
        self.register_count = registers
        self._block, self._issuers, self._pc = crew.block, crew.active.bits << crew.first_thread, crew.pc
        self._inputs: tuple[Matrix, Matrix | None, Rounding] | None = (product, start, finish)
        self._registers: np.ndarray | None = None

    def matrix(self) -> np.ndarray:
        if self._inputs:
            (product, start, finish), self._inputs = self._inputs, None
            total = product()
            if start:
                total += start()
            self._matrix = finish(total)
        return self._matrix

    def registers(self) -> np.ndarray:
        if self._registers is None:
            self._registers = fragments.sums_registers(self.matrix())
        return self._registers

    def touched(self, verb: str) -> Fault:
        return Fault(
            "accumulator",
            f"This {verb} of a wgmma that is still in flight.",
            f"the wgmma was issued by {reports.party(self._block, self._issuers, self._pc)}",
            "A wgmma.commit_group and a wgmma.wait_group that covers that group must come first.",
        )


@functools.lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, rows: int, mn_major: bool, depth_bytes: int) -> tuple[np.ndarray, int, int]:
    """The 16-byte chunks of an operand, by row or, if it is MN-major, by depth; and their lowest and highest."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise UnsupportedPtx("The emulator does not model a wgmma descriptor with a base offset.")
    if mn_major:
        line, across = np.arange(depth_bytes // 2)[:, None], np.arange(rows // 8) * CHUNK
        between_groups, between_atoms = (stride, leading) if span else (leading, stride)
    else:
        line, across = np.arange(rows)[:, None], np.arange(0, depth_bytes, CHUNK)
        between_groups, between_atoms = stride, leading
        if 0 < span < depth_bytes:
            raise UnsupportedPtx("The emulator does not model a sparse wgmma whose b has a swizzle of 32 bytes.")
    pitch = span or CHUNK  # an atom is 8 lines of this many bytes
    offsets = line % 8 * pitch + line // 8 * between_groups + across % pitch + across // pitch * between_atoms
    addresses = swizzled(start + offsets, span).ravel()
    return addresses, int(addresses.min()), int(addresses.max())


def _uniform(crew: Crew, values: np.ndarray, what: str) -> int:
    if len(values) > 1 and np.count_nonzero(values != values[0]):
        message = f"The threads of a warpgroup give a wgmma different {what}."
        raise Fault("operand", message, lane=int((values != values[0]).argmax()))
    return int(values[0])


def _shared_operand(
    crew: Crew,
    read: Reader,
    rows: int,
    form: fragments.Factor,
    mn_major: bool,
    stamp: int,
    depth_bytes: int = DEPTH_BYTES,
) -> Matrix:
    descriptor, cluster = _uniform(crew, read(crew), "descriptors"), crew.cluster
    addresses, low, high = _chunk_addresses(descriptor, rows, mn_major, depth_bytes)
    offsets = addresses + (shared_offset(crew, low, high + CHUNK - low, False, 0) - low)
    pieces = cluster.shadow.pieces(offsets, CHUNK)
    known_to_all = crew.clocks.table[crew.first_warp : crew.first_warp + WARPS].min(axis=0)
    cluster.shadow.async_read(pieces, known_to_all, crew.wgmmas.agent, stamp)
    cluster.shadow.check_swizzle(pieces, _SWIZZLES[descriptor >> 62])

    def matrix() -> np.ndarray:
        values = form.decode(cluster.shared.reshape(-1, CHUNK).take(offsets // CHUNK, axis=0).view(form.storage))
        return values.reshape(-1, rows).T if mn_major else values.reshape(rows, -1)

    return matrix


def _stacked(values: Sequence[Value], dtype: np.dtype) -> np.ndarray:
    registers = np.empty((len(values), WARPGROUP), dtype)
    for row, value in enumerate(values):
        registers[row] = eventual(value, dtype)
    return registers


def _coarse_sums(total: np.ndarray) -> np.ndarray:
    return (FORMATS["f32"].encode(total, None, "rz") & _KEPT_OF_FP8_SUMS).view(np.float32)


def _product(a: Matrix, terms: np.ndarray | None, b: Matrix) -> np.ndarray:
    if terms is None:
        return (a().reshape(ROWS, -1) @ b().T).reshape(WARPS, ROWS // WARPS, -1)
    return sparse.product(a().reshape(terms.shape), terms, b().T)


def _negated(matrix: Matrix) -> Matrix:
    return lambda: -matrix()


def _starting_sums(values: Sequence[Value], dtype: np.dtype) -> Matrix:
    """Usually they are the whole of an earlier product, in order, and need not pass through registers."""
    earlier = values[0].producer if isinstance(values[0], Pending) else None
    rows = [value.row for value in values if isinstance(value, Pending) and value.producer is earlier]
    if isinstance(earlier, Product) and len(rows) == len(values) and rows == list(range(earlier.register_count)):
        return earlier.matrix
    return lambda: fragments.sums_matrix(_stacked(values, dtype), ROWS // WARPS)


def _require_fence(crew: Crew, inputs: Sequence[Value]) -> None:
    """Registers written just after the fence are let pass: the compiler moves such writes, and ptxas mends that."""
    groups = crew.wgmmas
    written = {id(value) for value in inputs if isinstance(value, np.ndarray)} if groups.waited_since_fence else None
    if groups.at_fence is None or (written and written.difference(map(id, groups.at_fence))):
        raise Fault(
            "accumulator", "Missing wgmma.fence: none lies between this wgmma and the writing of its registers."
        )


def _register_numbers(it: Instruction, index: int, count: int) -> list[int]:
    numbers = [
        operand.index for operand in it.vector(index, count) if isinstance(operand, Register) and operand.bits == 32
    ]
    if len(numbers) != count:
        raise ValueError(f"operand {index + 1} must be 32-bit registers")
    return numbers


def _metadata_number(it: Instruction) -> list[int]:
    if not (isinstance(operand := it.operands[3], Register) and operand.bits == 32):
        raise ValueError("its metadata must be a 32-bit register")
    return [operand.index]


@instruction("wgmma.mma_async.sync.aligned", "wgmma.mma_async.sp.sync.aligned")
def multiply(it: Instruction) -> Step:
    it.program.has_wgmma = True
    shape = re.fullmatch(r"m64n(\d+)k(\d+)", it.modifiers.pop(0))
    type = it.required("f32", "s32")
    form, b_form = fragments.factor_formats(it, type)
    columns, depth = map(int, shape.groups()) if shape else (0, 0)
    is_sparse = "sp" in it.name
    depth_bytes, after = DEPTH_BYTES << is_sparse, 3 + 2 * is_sparse  # the operands
    granule = 16 if type == "s32" and columns > 24 else 8
    if columns % granule or not 8 <= columns <= 256 or depth * form.storage.itemsize != depth_bytes:
        raise ValueError("there is no such shape")
    sums = _register_numbers(it, 0, columns // 2)
    a_numbers = _register_numbers(it, 1, 4) if isinstance(it.operands[1], tuple) else []
    a_descriptor = None if a_numbers else it.source(1, "b64")
    b_descriptor, accumulates = it.source(2, "b64"), it.source(after, "pred")
    metadata, selected = (_metadata_number(it), sparse.selector(it, 4, form)) if is_sparse else ([], 0)
    signs, transposes = 0 if type == "s32" else 2, 0 if form.storage.itemsize != 2 else 1 if a_numbers else 2
    if len(it.operands) != after + 1 + signs + transposes:
        raise ValueError(f"it takes {after + 1 + signs + transposes} operands")
    negates = signs > 0 and it.constant(after + 1) != it.constant(after + 2)
    a_transposed, b_transposed = transposes == 2 and bool(it.constant(-2)), transposes > 0 and bool(it.constant(-1))
    finish: Rounding = _coarse_sums if form.name in fragments.FP8 else lambda it: fragments.rounded_sums(it, type)
    current_sums = operator.itemgetter(*sums)

    def step(crew: Crew) -> None:
        if not crew.gather(whole_crew=True):
            return
        if crew.active.count != WARPGROUP:
            raise Fault(
                "operand", f"A wgmma needs all {WARPGROUP} threads of a warpgroup, and has {crew.active.count}."
            )
        registers, groups = crew.registers, crew.wgmmas
        old_sums = current_sums(registers) if _uniform(crew, accumulates(crew), "values of scale-d") else ()
        a_values = [registers[number] for number in a_numbers]
        words = [registers[number] for number in metadata]
        _require_fence(crew, (*old_sums, *a_values, *words))
        terms = sparse.terms_of(_stacked([words[0].view(_U32)], _U32), form, selected) if words else None
        stamp = groups.next_time() + crew.origin(0)
        if a_values or words:
            crew.clocks.use_loads(crew.warps(crew.active.bits))
        if a_descriptor:
            a = _shared_operand(crew, a_descriptor, ROWS, form, a_transposed, stamp)
        else:
            held = _stacked([value.view(_U32) for value in a_values], _U32)
            a = functools.partial(fragments.a_matrix, held, form, ROWS // WARPS)
        b = _shared_operand(crew, b_descriptor, columns, b_form, b_transposed, stamp, depth_bytes)
        start = _starting_sums(old_sums, TYPES[type]) if old_sums else None
        product = Product(
            crew, functools.partial(_product, _negated(a) if negates else a, terms, b), start, finish, len(sums)
        )
        groups.add(product, sums + a_numbers + metadata)
        for row, number in enumerate(sums):
            registers[number] = Pending(product, row)
        crew.grid.tensor_multiply_adds += ROWS * columns * depth

    return step


def _per_warp(act: Step) -> Step:
    return lambda crew: act(crew) if crew.gather() else None


@instruction("wgmma.fence.sync.aligned")
def fence(it: Instruction) -> Step:
    return _per_warp(lambda crew: crew.wgmmas.fence())


@instruction("wgmma.commit_group.sync.aligned")
def commit(it: Instruction) -> Step:
    return _per_warp(lambda crew: crew.wgmmas.commit())


@instruction("wgmma.wait_group.sync.aligned")
def wait(it: Instruction) -> Step:
    allowed = it.constant(0)
    return _per_warp(lambda crew: crew.wgmmas.wait(allowed))
