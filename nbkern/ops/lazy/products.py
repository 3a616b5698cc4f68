"""`matmul` and `linear` of Dask arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from nbkern.ops import gemm, layers
from nbkern.ops.arrays import apply
from nbkern.ops.functions.marked import MarkedFunction
from nbkern.ops.functions.roles import EPILOGUE, PROLOGUE
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.result_types import dtype_of_parts, product_types
from nbkern.ops.lazy.checks import check_call, check_keywords
from nbkern.ops.lazy.functions import Shipped, trailing
from nbkern.ops.lazy.graph import Arrays, blocks_of, member, reduced
from nbkern.ops.lazy.terms import Term, aligned
from nbkern.ops.lazy.totals import Sides, add_up, rounded, through_epilogue
from nbkern.ops.lazy.workers import Home, on_device
from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout

_ROWS, _COLUMNS, _TERMS = 0, 1, 2  # as modes. Those of the batch are negative


def matmul(
    a: Any, b: Any, out: Any, epilogue: Any, prologue: Any, dtype: Any, tf32: Any, config: Any, stream: Any
) -> Any:
    check_keywords(out, stream, config)
    (after, later), (before, earlier) = Shipped.of(epilogue, EPILOGUE), Shipped.of(prologue, PROLOGUE)
    call, arrays = _Matmul(dtype, tf32, None, after, before), {"a": a, "b": b, **earlier, **later}
    return _graph("matmul", replace(call, config=config), arrays, check_call(call, arrays))


def linear(
    x: Any,
    weight: Any,
    bias: Any,
    activation: Any,
    residual: Any,
    rms_weight: Any,
    out: Any,
    dtype: Any,
    tf32: Any,
    config: Any,
    stream: Any,
) -> Any:
    check_keywords(out, stream, config)
    if rms_weight is not None:
        raise TypeError(
            "rms_weight cannot go with a Dask array; apply rms_norm to chunks of whole rows, with map_blocks."
        )
    after, later = None, dict[str, Any]()
    if not (bias is None and activation is None and residual is None):
        source = functools.partial(_linear_epilogue, activation)
        after, later = Shipped.from_source(source, {"bias": bias, "residual": residual})

    def call(arrays: Arrays) -> Any:
        given = {"bias": bias, "residual": residual, **arrays}
        return layers.linear(**given, activation=activation, dtype=dtype, tf32=tf32)

    layouts = check_call(call, {"x": x, "weight": weight, **later})
    layouts |= {"a": layouts["x"], "b": layouts["weight"]}
    product = _Matmul(dtype, tf32, config, after, None, transposes=True)
    return _graph("linear", product, {"a": x, "b": weight, **later}, layouts)


def _linear_epilogue(activation: Any) -> MarkedFunction:
    return layers.functions.linear(activation)


def factors_of(
    arrays: Arrays, layouts: Mapping[str, Layout], transposes: bool = False
) -> tuple[BroadcastShapes, dict[str, Term]]:
    """The modes of `a @ b`, and the two as terms."""
    ranks = [len(layouts[name].shape) for name in "ab"]
    modes = BroadcastShapes(tuple(range(2 - max(ranks), 0)), (_ROWS,) * (ranks[0] > 1), (_COLUMNS,) * (ranks[1] > 1))
    of_b = (_COLUMNS, _TERMS) if transposes else replace(modes, rows=(_TERMS,)).shape()
    a = trailing(arrays["a"], layouts["a"], replace(modes, columns=(_TERMS,)).shape())
    return modes, {"a": a, "b": trailing(arrays["b"], layouts["b"], of_b)}


@dataclass(frozen=True)
class _Matmul:
    dtype: Any
    tf32: Any
    config: Any
    epilogue: Shipped | None
    prologue: Shipped | None
    transposes: bool = False

    def __call__(self, arrays: Arrays) -> Any:
        after, before = (it and it.bound(arrays) for it in (self.epilogue, self.prologue))
        a, b = arrays["a"], arrays["b"].T if self.transposes else arrays["b"]
        return gemm.matmul(a, b, epilogue=after, prologue=before, dtype=self.dtype, tf32=self.tf32, config=self.config)


@dataclass(frozen=True)
class _Tasks:
    """A block is a tuple only if it has several results."""

    call: _Matmul
    sides: Sides
    sums: DType
    stored: DType
    deliver: Callable[[Any], Any]

    def whole(self, arrays: Arrays) -> Any:
        return self._delivered(self.call(arrays))

    def part(self, arrays: Arrays) -> Any:
        return replace(self.call, dtype=self.sums.numpy, epilogue=None)(arrays)

    def finish(self, arrays: Arrays) -> Any:
        total, epilogue = arrays["total"], self.call.epilogue
        if epilogue is None:
            return self.deliver(rounded(total, self.stored))
        return self._delivered(through_epilogue(total, self.sides, epilogue.bound(arrays), self.stored))

    def _delivered(self, results: Any) -> Any:
        first, *others = map(self.deliver, results if type(results) is tuple else [results])
        return (first, *others) if others else first


def _graph(name: str, call: _Matmul, arrays: Arrays, layouts: Mapping[str, Layout]) -> Any:
    modes, factors = factors_of(arrays, layouts, call.transposes)
    if call.prologue:
        factors |= call.prologue.terms(replace(modes, columns=(_TERMS,)), arrays, layouts)
    later = call.epilogue.terms(modes, arrays, layouts) if call.epilogue else {}
    terms, home = aligned(factors | later), Home.of(arrays.values())
    operands, stored = product_types({it: layouts[it] for it in "ab"}, None, call.dtype)
    sums = dtype_of_parts(operands, stored)
    tasks = _Tasks(call, Sides(bool(modes.rows), bool(modes.columns)), sums, stored, home.deliver)
    factors, later = ({it: terms[it] for it in own} for own in (factors, later))
    blocks = blocks_of(name, tasks, factors, later, modes.shape())
    if call.epilogue is None:
        return home.holding(blocks, stored)
    signature, results = call.epilogue.source().signature, []
    for place, kind in enumerate(signature.results):
        own = member(blocks, place) if len(signature.results) > 1 else blocks
        results.append(home.holding(_across(own, modes, kind, home), sums) if kind else home.holding(own, stored))
    return tuple(results) if signature.returns_tuple else results[0]


def _across(blocks: da.Array, modes: BroadcastShapes, kind: Reduction, home: Home) -> da.Array:
    """Each block has reduced its own rows or columns."""
    axes = [modes.shape().index(mode) for mode in (modes.columns if kind.by_row else modes.rows)]
    merge = functools.partial(_merge, kind.kind)
    last = functools.partial(_merge_last, kind.kind, home.deliver)
    return reduced(kind.kind, blocks, axes, merge, last) if axes else blocks


def _merge(kind: str, parts: Sequence[Any]) -> Any:
    parts = [*map(on_device, parts)]
    return add_up(parts) if kind == "sum" else functools.reduce(lambda *pair: apply(np.maximum, pair), parts)


def _merge_last(kind: str, deliver: Callable[[Any], Any], parts: Sequence[Any]) -> Any:
    return deliver(_merge(kind, parts))
