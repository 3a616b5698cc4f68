"""From packing, quantizing and unpacking to their launches: some for each matrix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbkern.kernels.packed.plan import THREADS, Compress, PackCodes, PackScales, Quantize, Unpack
from nbkern.ops.arrays import clear
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy, made_plain
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import bfloat16, float8_e4m3fn, float16, float32, int32, uint8
from nbkern.plan.layout import Layout
from nbkern.plan.packing import SCALE_ROWS
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.view import View

_FAULTS = Layout.contiguous((1,), int32)  # not 0 if a value cannot be packed


def plan_pack(request: Request) -> Program:
    storage, fields, zero_fields = request.settings
    batch, packing = request.named["codes"].shape[:-2], storage.packing
    program = ProgramBuilder(request, Layout.contiguous((*batch, storage.bytes), uint8), [_FAULTS])
    memory, faults = program.results
    given = {name: made_plain(program, it, name) for name, it in program.named.items()}
    codes, scales = given["codes"].as_type(fields.dtype), given["scales"]
    clear(program, faults, "note that no code is wrong yet")
    for own, of_codes, of_scales, of_zeros in _matrices(batch, memory, codes, scales, given.get("zeros", scales)):
        words, stored, sources, places = (it.of(own.pointer) for it in storage.parts)
        for name, table in (("sources", sources), ("places", places)) if packing.is_reordered else ():
            copy(program, given[name], table, "keep the terms' order")
        arrays = {"source": of_codes, "sources": sources, "words": words, "faults": faults}
        _launch(program, "pack_codes", PackCodes(packing, fields), words.shape, terms=storage.terms, **arrays)
        arrays = {"scales": of_scales, "zeros": of_zeros, "groups": given["groups"], "stored": stored}
        threads = stored.shape[0] * SCALE_ROWS, *given["groups"].shape
        _launch(
            program, "pack_scales", PackScales(packing, scales.dtype, zero_fields), threads, faults=faults, **arrays
        )
    return program.finish("portable")


def plan_compress(request: Request) -> Program:
    (storage, prunes), batch, bits = request.settings, request.inputs[0].shape[:-2], request.inputs[0].dtype.unsigned
    program = ProgramBuilder(request, Layout.contiguous((*batch, storage.bytes), uint8), [_FAULTS])
    (memory, faults), packing = program.results, storage.packing
    clear(program, faults, "note that no weight is wrong yet")
    for own, weights in _matrices(batch, memory, made_plain(program, program.inputs[0], "weight").as_type(bits)):
        values = View(own.pointer, Layout.contiguous((storage.rows, storage.padded_terms // 2), bits))
        entries = storage.scales.of(own.pointer)
        threads = entries.shape[0] * SCALE_ROWS, storage.padded_terms // packing.span
        arrays = {"weights": weights, "values": values, "entries": entries, "faults": faults}
        _launch(program, "compress", Compress(packing, prunes), threads, **arrays)
    return program.finish("portable")


def plan_quantize(request: Request) -> Program:
    (format, length), (*batch, rows, terms), dtype = request.settings, request.inputs[0].shape, request.inputs[0].dtype
    of_scales = uint8 if format.name == "mxfp4" else dtype if dtype in (float16, bfloat16) else float32
    plan = Quantize(format, dtype, float8_e4m3fn if format.name == "fp8" else uint8, of_scales)
    groups = ceil_div(terms, length)
    layouts = (Layout.contiguous((*batch, rows, n), it) for n, it in ((terms, plan.codes), (groups, plan.scales)))
    program = ProgramBuilder(request, next(layouts), [*layouts, _FAULTS])
    *results, faults = program.results
    clear(program, faults, "note that no weight is wrong yet")
    for weights, codes, scales in _matrices(tuple(batch), made_plain(program, program.inputs[0], "weight"), *results):
        arrays = {"weights": weights, "codes": codes, "scales": scales, "faults": faults}
        _launch(program, "quantize", plan, (1, rows * groups * WARP), length=length, **arrays)
    return program.finish("portable")


def plan_unpack(request: Request) -> Program:
    (storage, dtype, gives_codes, first, count), batch = request.settings, request.inputs[0].shape[:-2]
    program = ProgramBuilder(request, Layout.contiguous((*batch, storage.rows, count), dtype))
    plan = Unpack(storage.packing, dtype.unsigned if gives_codes else dtype)
    for own, out in _matrices(batch, program.inputs[0], program.result.as_type(plan.dtype)):
        words, scales, _, places = (it.of(own.pointer) for it in storage.parts)
        _launch(program, "unpack", plan, out.shape, words=words, scales=scales, places=places, first=first, out=out)
    return program.finish("portable")


def plan_unpack_scales(request: Request) -> Program:
    (storage,), batch, groups = request.settings, request.inputs[0].shape[:-2], request.named["spans"].shape[0]
    packing, shape = storage.packing, (*batch, storage.rows, groups)
    of_zeros = Layout.contiguous((*batch, storage.rows * packing.has_zeros, groups), uint8)
    program = ProgramBuilder(request, Layout.contiguous(shape, packing.scale_dtype), [of_zeros])
    for own, scales, zeros in _matrices(batch, program.inputs[0], *program.results):
        arrays = {"stored": storage.scales.of(own.pointer), "spans": program.named["spans"], "scales": scales}
        _launch(program, "unpack_scales", packing, scales.shape, zeros=zeros, **arrays)
    return program.finish("portable")


def _matrices(batch: tuple[int, ...], *views: View) -> Iterator[list[View]]:
    for index in np.ndindex(*batch):
        parts = list(views)
        for axis, at in enumerate(index):
            parts = [it.along(axis, at, 1) for it in parts]
        yield [it.restrided(it.shape[len(batch) :], it.strides[len(batch) :]) for it in parts]


def _launch(program: ProgramBuilder, name: str, plan: Any, threads: tuple[int, ...], **given: Any) -> None:
    """`threads` are so many rows, each of so many."""
    work = Work(bytes_moved=sum(it.layout.size * it.dtype.itemsize for it in given.values() if isinstance(it, View)))
    program.launch(
        f"packed.{name}", plan, threads[0] * ceil_div(threads[1], THREADS), given, name.replace("_", " "), work
    )
