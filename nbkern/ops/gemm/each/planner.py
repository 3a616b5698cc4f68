"""From a call of `matmul_each` to its launches: a product for each combination of types and major axes.

Addresses, sizes and strides travel among the kernel's parameters, so nothing is uploaded and a graph keeps them. Those
have room for 256 pairs, but for the tensor maps of only 85. Operands that need repacking take a launch for each 256.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.kernels.gemm.plan import SIDES, Load, Side
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.dispatch import Method
from nbkern.ops.gemm.each.launches import Copy, Kind, Product, launch_copies, launch_products
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.result_types import product_types
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.repack import closer_major
from nbkern.plan.dtypes import DType
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.strided import is_plain
from nbkern.plan.tiles import CHUNK, aligned_major
from nbkern.plan.view import View


class Keywords(NamedTuple):
    pairs: int  # the inputs are so many of `a_list`, of `b_list` and perhaps of `out`
    dtype: Any


def plan_each(request: Request) -> Program:
    count = request.settings.pairs
    checked = [_check(request, at) for at in range(count)]
    new = [result for _, result in checked] if len(request.inputs) == 2 * count else []
    program = ProgramBuilder(request, new[0] if new else None, new[1:])
    views = program.inputs + program.results

    by_type: dict[tuple[str, DType], list[Product]] = defaultdict(list)
    for at, (common, result) in enumerate(checked):
        if result.size:
            product = Product(*views[at::count])
            by_type[_path_and_type(request, product, common)].append(product)

    overwritten = {program.named[name].pointer.buffer for name in request.overwritten}
    before: list[Copy] = []
    after: list[Copy] = []
    by_kind: dict[Kind, list[Product]] = defaultdict(list)
    for (path, dtype), products in by_type.items():
        *operands, results = zip(*products, strict=True)
        sides = (_fitted(program, *it, dtype, path, overwritten, before) for it in zip(operands, SIDES, strict=True))
        for (a, of_a), (b, of_b), c in zip(*sides, results, strict=True):
            if not is_plain(c):
                after.append(Copy(program.matrices(c.shape, c.dtype, closer_major(c)), c))
                c = after[-1].source
            by_kind[Kind(path, of_a, of_b, c.dtype)].append(Product(a, b, c))

    launch_copies(program, before, "repack operands")
    for kind, products in by_kind.items():
        launch_products(program, kind, products)
    launch_copies(program, after, "repack results")
    return program.finish("sm80" if any(kind.path == "sm80" for kind in by_kind) else "portable")


def _check(request: Request, at: int) -> tuple[DType, Layout]:
    """A pair's common type, and its result."""
    a, b, *out = request.inputs[at :: request.settings.pairs]
    name_of_a, name_of_b = f"a_list[{at}]", f"b_list[{at}]"
    for name, operand in (name_of_a, a), (name_of_b, b):
        if len(operand.shape) != 2:
            raise ValueError(f"{name} has shape {operand.shape}; it must be a matrix, with two axes.")
    shape = shapes_of(a, b, (name_of_a, name_of_b)).shape()
    if out and out[0].shape != shape:
        raise ValueError(f"out[{at}] has shape {out[0].shape}; the product has {shape}.")
    common, stored = product_types({name_of_a: a, name_of_b: b}, out[0] if out else None, request.settings.dtype)
    if common.kind == "complex":
        raise TypeError(f"The product of {name_of_a} and {name_of_b} would be {common}; matmul_each's must be real.")
    return common, Layout.contiguous(shape, stored)


def _path_and_type(request: Request, product: Product, common: DType) -> tuple[str, DType]:
    """Never sm90: each matrix would need a tensor map, and a kernel's parameters hold too few of those."""
    arch = "portable" if request.arch == "portable" else "sm80"
    method = Method.of(common, arch, tf32=False, config=None)
    return method.for_operands(product.a.dtype, product.b.dtype, request.card)


def _fitted(
    program: ProgramBuilder,
    matrices: Sequence[View],
    side: Side,
    dtype: DType,
    path: str,
    overwritten: set[int],
    copies: list[Copy],
) -> list[tuple[View, Load]]:
    """Each as a kernel takes it. One that can have either major axis gets the commoner, which saves a launch."""
    fits = [Operand(it).fit(side, dtype, path) for it in matrices]
    ((usual, _),) = Counter(it.load.major for it in fits).most_common(1)
    found = []
    for matrix, (_, load, repacks) in zip(matrices, fits, strict=True):
        if not matrix.layout.size:  # it is not read, but cp.async is still given its addresses
            matrix = View(program.buffer(CHUNK), Layout(matrix.shape, (0, 0), load.dtype))
        elif repacks or matrix.pointer.buffer in overwritten:
            copies.append(Copy(matrix, program.matrices(matrix.shape, load.dtype, usual)))
            matrix = copies[-1].target
        if load.major != usual and (not matrix.layout.size or aligned_major(matrix, usual)):
            load = replace(load, major=usual)
        found.append((matrix, load))
    return found
