"""A warp's matrix instructions: ldmatrix, stmatrix and mma.sync."""

import re

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions import fragments, sparse
from nbkern.emulator.instructions.decoding import TYPES, Instruction, Reader, Step, instruction
from nbkern.emulator.instructions.loads import columns_of
from nbkern.emulator.machine import transfers
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP

_MMA_SHAPES = {
    "f16": ("m16n8k8", "m16n8k16"),
    "bf16": ("m16n8k8", "m16n8k16"),
    "tf32": ("m16n8k4", "m16n8k8"),
    **dict.fromkeys(("e4m3", "e5m2", "s8", "u8"), ("m16n8k16", "m16n8k32")),
    "f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
}


def _whole_warps(act: Step) -> Step:
    def step(crew: Crew) -> None:
        if crew.gather():
            if not crew.active.are_whole_warps:
                raise Fault("operand", f"This instruction needs all {WARP} threads of a warp, and some have exited.")
            act(crew)

    return step


@instruction("ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def move_matrices(it: Instruction) -> Step:
    """Thread 8 * i + j names row j of matrix i. Thread t holds elements 2 * t and 2 * t + 1 of each matrix."""
    it.required("m8n8")
    it.required("b16")
    count, transposes, loads = int(it.required("x1", "x2", "x4")[1]), it.flag("trans"), it.name.startswith("ld")
    address, registers = it.shared_address(int(loads), it.space()), it.vector(int(not loads), count)
    writers = [it.writer(register, "b32") for register in registers if loads]
    readers = [it.reader(register, "b32") for register in registers if not loads]

    def oriented(halves: np.ndarray) -> np.ndarray:
        matrices = halves.reshape(-1, count, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3) if transposes else matrices)

    def act(crew: Crew) -> None:
        active, warps = crew.active, crew.warps(crew.active.bits)
        lanes, addresses = (
            it.reshape(-1, WARP)[:, : 8 * count].ravel() for it in (active.index, active.take(address(crew)))
        )
        crew.clocks.tick(warps)  # the warp acts as one, before and after
        if loads:
            rows = transfers.load(crew, "shared", addresses, lanes, 16)
            words = oriented(rows.view(np.uint16)).view(np.uint32).reshape(-1, count, WARP)
            for write, values in zip(writers, active.spread(words.swapaxes(0, 1).reshape(count, -1)), strict=True):
                write(crew, values)
        else:
            words = columns_of(crew, readers, np.dtype(np.uint32)).reshape(count, -1, WARP).swapaxes(0, 1)
            rows = oriented(np.ascontiguousarray(words).view(np.uint16)).view(np.uint8).reshape(-1, 16)
            transfers.store(crew, "shared", addresses, lanes, rows)
        crew.clocks.tick(warps)

    return _whole_warps(act)


@instruction("mma.sync.aligned", "mma.sp::ordered_metadata.sync.aligned")
def multiply(it: Instruction) -> Step:
    it.required("row")
    it.required("col")
    sums = it.required("f32", "f64", "s32")
    form, b_form = fragments.factor_formats(it, sums)
    it.required(sums)
    it.ignore("rn")
    is_sparse = "sp" in it.name
    shapes = [f"m16n8k{64 // form.storage.itemsize}"] if is_sparse else _MMA_SHAPES[form.name]
    rows, columns, depth = map(int, re.findall(r"\d+", it.required(*shapes)))
    metadata, selected = (it.source(4, "b32"), sparse.selector(it, 5, form)) if is_sparse else (None, 0)
    word = "b64" if sums == "f64" else "b32"
    per_register = WARP * TYPES[word].itemsize // form.storage.itemsize

    def operand(index: int, registers: int, type: str) -> Reader:
        readers = [it.reader(register, type) for register in it.vector(index, registers)]
        return lambda crew: columns_of(crew, readers, TYPES[type])

    a, b = (
        operand(1, rows * depth // per_register >> is_sparse, word),
        operand(2, depth * columns // per_register, word),
    )
    c, writers = operand(3, rows // 4, sums), [it.writer(register, sums) for register in it.vector(0, rows // 4)]

    def act(crew: Crew) -> None:
        left, right = fragments.a_matrix(a(crew), form, rows), fragments.b_matrix(b(crew), b_form)
        if metadata:
            terms = sparse.terms_of(columns_of(crew, [metadata], TYPES["b32"]), form, selected)
        product = sparse.product(left, terms, right) if metadata else left @ right
        total = product + fragments.sums_matrix(c(crew), rows)
        results = fragments.sums_registers(fragments.rounded_sums(total, sums))
        for write, values in zip(writers, crew.active.spread(results), strict=True):
            write(crew, values)
        crew.grid.tensor_multiply_adds += total.size * depth

    return _whole_warps(act)
