"""`nbkern.torch.matmul`, with a prologue and an epilogue. Each one's gradients are an epilogue of the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import nbkern
from nbkern.ops.arrays import reduce
from nbkern.ops.functions import derived
from nbkern.ops.functions.marked import MarkedFunction, parts_of
from nbkern.ops.functions.roles import EPILOGUE, PROLOGUE, ColumnSum, PerElement, RowSum, Use
from nbkern.ops.gemm.broadcast import BroadcastShapes, axes_of, axes_of_role
from nbkern.torch.autocast import narrowed
from nbkern.torch.functions import FunctionOperator, Values, checked
from nbkern.torch.products import empty_product, gradient_of, matmul_op, product_dtypes, uses_tf32
from nbkern.torch.refusals import check_tensors
from nbkern.torch.sums import summed_to

Gradients = dict[int, Tensor]  # by an argument's place: the sum or the element is 0, and the operands follow

_is_top = nbkern.elementwise(lambda value, top: 1.0 if value == top else 0.0)
_share = nbkern.elementwise(lambda is_top, grad, count: is_top * (grad / count))


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    epilogue: Any = None,
    prologue: Any = None,
    dtype: torch.dtype | None = None,
    tf32: bool | None = None,
) -> Any:
    """`nbkern.matmul`, with gradients for `a`, `b` and every float tensor among the functions' operands.

    Only the operands are saved. The backward pass of an epilogue makes the product again, and one more in float32 for a
    `RowMax` or `ColumnMax`. That of a prologue runs it again in a pass.

    Args:
        a, b, epilogue, prologue, dtype: As for `nbkern.matmul`, with tensors for arrays.
        tf32: Whether float32 may be rounded to TF32. None follows `torch.set_float32_matmul_precision` as each product
            runs, where "high" and "medium" mean True.
    """
    check_tensors(a=a, b=b)
    if epilogue is None and prologue is None:
        return matmul_op(*narrowed(a, b), dtype, tf32)
    (before, first), (after, second) = _bound(prologue, PROLOGUE), _bound(epilogue, EPILOGUE)
    keys = [None if it is None else it.key for it in (before, after)]
    results = _FUSED([*narrowed(a, b), *first, *second], *keys, dtype, tf32)
    return tuple(results) if after is not None and after.signature.returns_tuple else results[0]


def _bound(given: Any, use: Use) -> tuple[MarkedFunction | None, Values]:
    if given is None:
        return None, []
    marked, operands = parts_of(given, use)
    return marked, checked(operands.items())


def _split(values: Values, prologue: MarkedFunction | None) -> tuple[Tensor, Tensor, Values, Values]:
    """The matrices, and each function's operands."""
    a, b, *operands = values
    count = len(prologue.signature.operands) if prologue else 0
    return a, b, operands[:count], operands[count:]


def _with(marked: MarkedFunction | None, operands: Values) -> Any:
    return marked and marked(**{it.name: x for it, x in zip(marked.signature.operands, operands, strict=True)})


def _compute(values: Values, prologue: Any, epilogue: Any, dtype: Any, tf32: bool | None) -> list[Tensor]:
    a, b, first, second = _split(values, prologue)
    functions = {"prologue": _with(prologue, first), "epilogue": _with(epilogue, second)}
    results = nbkern.matmul(a, b, **functions, dtype=dtype, tf32=uses_tf32(tf32, a, b))
    return list(results) if isinstance(results, tuple) else [results]


def _describe(values: Values, prologue: Any, epilogue: Any, dtype: Any, tf32: bool | None) -> list[Tensor]:
    a, b, *operands = values
    shapes = BroadcastShapes(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1], b.shape[1:][-1:])
    like, types = empty_product((), dtype, a=a, b=b), _Types.of(a, b, dtype)
    device = next((it.device for it in operands if isinstance(it, Tensor) and it.is_cuda), like.device)
    return [
        like.new_empty(shapes.shape(*axes_of(kind)), dtype=types.sums if kind else like.dtype, device=device)
        for kind in (epilogue.signature.results if epilogue else (None,))
    ]


@dataclass(frozen=True)
class _Types:
    factors: torch.dtype  # that the matrices are brought to
    grads: torch.dtype  # of the gradients that are stored for each element

    @classmethod
    def of(cls, a: Tensor, b: Tensor, dtype: torch.dtype | None) -> _Types:
        factors, result = product_dtypes(dtype, a=a, b=b)
        return cls(factors, torch.promote_types(factors, result))

    @property
    def sums(self) -> torch.dtype:
        return torch.promote_types(self.factors, torch.float32)


@dataclass(frozen=True)
class _Matrices:
    """Gives what a function reads both a matrix's axes, which a role or a vector leaves out."""

    has_rows: bool
    has_columns: bool

    def spread(self, value: Any, by_row: bool = True, by_column: bool = True) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value if by_column and self.has_columns else value.unsqueeze(-1)
        return value if by_row and self.has_rows else value.unsqueeze(-2)

    def operands(self, marked: MarkedFunction, values: Values) -> Values:
        return [self.spread(x, *axes_of_role(it.role)) for it, x in zip(marked.signature.operands, values, strict=True)]


def _differentiate(
    values: Values, grads: Values, wanted: Sequence[int], prologue: Any, epilogue: Any, dtype: Any, tf32: bool | None
) -> list[Tensor]:
    """Nothing was stored but the operands, so the prologue's result and the product are made again."""
    a, b, first, second = _split(values, prologue)
    types, tf32 = _Types.of(a, b, dtype), uses_tf32(tf32, a, b)
    of_a, of_result = _Matrices(a.ndim > 1, True), _Matrices(a.ndim > 1, b.ndim > 1)
    a, b = of_a.spread(a), _Matrices(True, b.ndim > 1).spread(b)
    # The places among the values of each function's arguments. The sum has none.
    before, after = [0, *range(2, 2 + len(first))], [-1, *range(2 + len(first), len(values))]
    needs_a, needs_b = any(at in wanted for at in before), 1 in wanted
    first = of_a.operands(prologue, first) if prologue else []
    left = _transformed(prologue, [a, *first], types) if prologue and (epilogue or needs_b) else a

    found: dict[int, Any] = {}
    if epilogue:
        second = of_result.operands(epilogue, second)
        grads = _for_each_element(epilogue, grads, of_result, (left, b), second, types, tf32)
        targets = {0: None} if needs_a or needs_b else {}
        targets |= {place: second[place - 1] for place, at in enumerate(after) if at in wanted}
        made = _through(epilogue, (left, b), [*second, *grads], targets, types, tf32)
        found |= {after[place]: it for place, it in made.items()}
    of_sum: Any = found.get(-1) if epilogue else of_result.spread(grads[0])
    if needs_b:
        found[1] = gradient_of(b, left.mT, of_sum, tf32)
    if needs_a and prologue:
        targets = {place: [a, *first][place] for place, at in enumerate(before) if at in wanted}
        made = _through(prologue, (of_sum, b.mT), [a, *first], targets, types, tf32)
        found |= {before[place]: it for place, it in made.items()}
    elif needs_a:
        found[0] = gradient_of(a, of_sum, b.mT, tf32)
    return [found[at] for at in wanted]


def _transformed(prologue: MarkedFunction, arguments: Values, types: _Types) -> Tensor:
    """The prologue's result, from its arithmetic in the product."""
    arguments = [x.to(types.sums) if isinstance(x, Tensor) and x.dtype == torch.float64 else x for x in arguments]
    return derived.on_its_own(prologue, nbkern.elementwise)(*arguments, dtype=types.factors)[0]


def _for_each_element(
    epilogue: MarkedFunction,
    grads: Values,
    matrices: _Matrices,
    factors: tuple[Tensor, Tensor],
    operands: Values,
    types: _Types,
    tf32: bool,
) -> Values:
    """From the gradients of the results, those of what the function gave, before any reduction.

    A maximum's is shared among the elements that reach it. They are found among stored values, since a product that
    is made again may add in another order, and so miss the forward pass's maximum by a bit.
    """
    kinds = epilogue.signature.results
    grads = [matrices.spread(grad, *axes_of(kind)) for grad, kind in zip(grads, kinds, strict=True)]
    maxima = {at: -1 if it.by_row else -2 for at, it in enumerate(kinds) if it and it.kind == "max"}
    if members := tuple(at for at in maxima if grads[at] is not None):
        function = derived.unreduced(epilogue, derived.as_epilogue, members)(*operands)
        stored = nbkern.matmul(*factors, epilogue=function, dtype=types.sums, tf32=tf32)
        for at, candidates in zip(members, stored, strict=True):
            if candidates.numel():
                is_top = _is_top(candidates, reduce("max", candidates, maxima[at], keepdims=True))
                grads[at] = _share(is_top, grads[at], reduce("sum", is_top, maxima[at], keepdims=True))
    return grads


def _through(
    marked: MarkedFunction,
    factors: tuple[Tensor, Tensor],
    operands: Values,
    targets: dict[int, Any],
    types: _Types,
    tf32: bool,
) -> Gradients:
    """One product, whose epilogue makes the gradients of some arguments. A target is the argument, or None for the sum.

    It also adds up those that were broadcast along the rows or the columns. What then remains to add is small.
    """
    rows, columns = factors[0].shape[-2], factors[1].shape[-1]

    def role(target: Tensor | None) -> Any:
        height, width = (rows, columns) if target is None else target.shape[-2:]
        return ColumnSum if height != rows else RowSum if width != columns else PerElement

    roles = tuple(map(role, targets.values()))
    function = derived.backward(marked, derived.as_epilogue, tuple(targets), roles)(*operands)
    stored = [it for it, kind in zip(targets.values(), roles, strict=True) if it is not None and kind is PerElement]
    is_mixed = any(it.dtype != types.grads for it in stored)  # 16 bits may lack the range or the digits of another type
    dtype = torch.promote_types(types.grads, types.sums) if is_mixed else types.grads
    made = nbkern.matmul(*factors, epilogue=function, dtype=dtype, tf32=tf32)
    found = {}
    for (place, target), kind, terms in zip(targets.items(), roles, made, strict=True):
        terms = terms if kind is PerElement else terms.unsqueeze(-2 if kind is ColumnSum else -1)
        if target is None:
            found[place] = terms.to(types.grads)
        else:
            found[place] = terms if target.numel() == terms.numel() else summed_to(terms, target.shape, target.dtype)
    return found


_FUSED = FunctionOperator(
    "fused_matmul",
    "str? prologue, str? epilogue, ScalarType? dtype, bool? tf32",
    2,
    _compute,
    _describe,
    _differentiate,
)
