"""`gemm_topk` of Dask arrays. Each block of the product keeps its own best, and a tree merges those along the rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from nbkern.launch.entry import is_number
from nbkern.ops import gemm
from nbkern.ops.arrays import apply, take
from nbkern.ops.functions.roles import EPILOGUE
from nbkern.ops.gemm import topk
from nbkern.ops.gemm.result_types import product_types
from nbkern.ops.gemm.topk.selection import Wanted
from nbkern.ops.lazy.checks import check_call, check_keywords
from nbkern.ops.lazy.functions import Shipped, trailing
from nbkern.ops.lazy.graph import Arrays, blocks_of, member, reduced
from nbkern.ops.lazy.products import factors_of
from nbkern.ops.lazy.terms import Term, aligned
from nbkern.ops.lazy.totals import Sides, best_of
from nbkern.ops.lazy.workers import Home, joined
from nbkern.plan.dtypes import DType, int32, sum_dtype

_MOST_COLUMNS = 2**31 - 1

Best = tuple[Any, Any]  # values, and their columns in the whole product


def gemm_topk(
    a: Any, b: Any, k: Any, bias: Any, epilogue: Any, largest: Any, softmax: Any, out: Any, tf32: Any, stream: Any
) -> tuple[da.Array, da.Array]:
    check_keywords(out, stream)
    own, operands = Shipped.of(epilogue, EPILOGUE)
    arrays = {"a": a, "b": b, **({} if bias is None or is_number(bias) else {"bias": bias}), **operands}
    call = _Topk(None if "bias" in arrays else bias, own, tf32)
    layouts = check_call(functools.partial(call, Wanted(k, largest, softmax)), arrays)
    if layouts["b"].shape[-1] > _MOST_COLUMNS:
        raise ValueError(f"b has shape {layouts['b'].shape}; int32 indices reach {_MOST_COLUMNS:,} columns at most.")

    modes, factors = factors_of(arrays, layouts)
    later = own.terms(modes, arrays, layouts) if own else {}
    if "bias" in arrays:
        later["bias"] = trailing(bias, layouts["bias"], modes.shape())
    terms, home = aligned(factors | later), Home.of(arrays.values())
    factors, later = ({name: terms[name] for name in its} for its in (factors, later))
    widths = factors["b"].array.chunks[-1]
    later["columns"] = Term(da.arange(sum(widths), chunks=(widths,), dtype=np.int32), modes.columns)

    sums = sum_dtype(product_types({name: layouts[name] for name in "ab"}, None, None)[0])
    wanted = Wanted(int(k), bool(largest), bool(softmax))
    tasks = _Tasks(call, Sides(bool(modes.rows), True), wanted._replace(softmax=False), sums)
    blocks = blocks_of("gemm_topk", tasks, factors, later, modes.shape())
    merge, last = functools.partial(_merge, tasks.wanted), functools.partial(_merge_last, wanted, home.deliver)
    best = reduced("best", blocks, [blocks.ndim - 1], merge, last)
    chunks = (*best.chunks, (wanted.k,))
    values, indices = (member(best, place, new_axis=best.ndim, chunks=chunks) for place in range(2))
    return home.holding(values, sums), home.holding(indices, int32)


@dataclass(frozen=True)
class _Topk:
    bias: float | None  # unless it is an array
    epilogue: Shipped | None
    tf32: Any

    def __call__(self, wanted: Wanted, arrays: Arrays) -> Best:
        return topk.gemm_topk(arrays["a"], arrays["b"], **wanted._asdict(), **self.scores(arrays), tf32=self.tf32)

    def scores(self, arrays: Arrays) -> dict[str, Any]:
        return {"bias": arrays.get("bias", self.bias), "epilogue": self.epilogue and self.epilogue.bound(arrays)}


@dataclass(frozen=True)
class _Tasks:
    call: _Topk
    sides: Sides
    wanted: Wanted
    sums: DType

    def whole(self, arrays: Arrays) -> Best:
        values, places = self.call(_among(self.wanted, arrays["columns"]), arrays)
        return values, take(arrays["columns"], places)

    def part(self, arrays: Arrays) -> Any:
        return gemm.matmul(arrays["a"], arrays["b"], dtype=self.sums.numpy, tf32=self.call.tf32)

    def finish(self, arrays: Arrays) -> Best:
        wanted = _among(self.wanted, arrays["columns"])
        values, places = best_of(arrays["total"], self.sides, wanted, **self.call.scores(arrays))
        return values, take(arrays["columns"], places)


def _among(wanted: Wanted, candidates: Any) -> Wanted:
    return wanted._replace(k=min(wanted.k, candidates.shape[-1]))


def _merge(wanted: Wanted, parts: Sequence[Best]) -> Best:
    """The parts are in the order of their columns. So of equal values, the earlier has the lower column."""
    candidates, columns = (joined(its, -1) for its in zip(*parts, strict=True))
    *outer, width = candidates.shape
    values, places = best_of(candidates, Sides(bool(outer), True), _among(wanted, candidates))
    row_starts = np.arange(0, math.prod(outer) * width, width).reshape(*outer, 1)
    return values, take(columns.reshape(columns.size), apply(np.add, (places, row_starts)))


def _merge_last(wanted: Wanted, deliver: Callable[[Any], Any], parts: Sequence[Best]) -> Best:
    values, columns = _merge(wanted, parts)
    return deliver(values), deliver(columns)
