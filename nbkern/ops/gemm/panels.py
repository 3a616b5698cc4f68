"""How a product is cut into panels: along its batch axes, M, N and K."""

from __future__ import annotations

from nbkern.launch.operation import Axes
from nbkern.ops.gemm.partial_sums import plan_add, plan_finish
from nbkern.ops.gemm.result_types import PartOf, dtype_of_parts, product_types
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request


def matmul_axes(request: Request) -> Axes:
    (a, b), keywords = request.inputs, request.settings
    rank = max(len(a.shape), len(b.shape), 2) - 2
    batch = tuple(f"batch {axis}" for axis in range(rank))
    rows, columns = ("M",) * (len(a.shape) > 1), ("N",) * (len(b.shape) > 1)

    def batch_of(operand: Layout) -> list[str | None]:
        lengths = operand.shape[:-2]
        return [None if n == 1 else name for name, n in zip(batch[rank - len(lengths) :], lengths, strict=True)]

    operands, result = product_types({"a": a, "b": b}, request.out, keywords.dtype)
    sums = dtype_of_parts(operands, result)
    names = (*batch_of(a), *rows, "K"), (*batch_of(b), "K", *columns), (*batch, *rows, *columns)
    return Axes(names, sums, keywords._replace(dtype=PartOf(operands)), plan_add, plan_finish)
