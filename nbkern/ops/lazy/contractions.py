"""`einsum` of Dask arrays. The operands meet in pairs, as they do on one GPU, and each step is a graph of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da

from nbkern.ops.arrays import contractions
from nbkern.ops.arrays.contractions.order import steps_of
from nbkern.ops.arrays.contractions.planner import floats_first
from nbkern.ops.arrays.contractions.subscripts import Modes, einsum_equation, lengths_of
from nbkern.ops.gemm.dispatch import Method
from nbkern.ops.gemm.result_types import dtype_of_parts, product_types
from nbkern.ops.lazy.checks import check_call, check_keywords
from nbkern.ops.lazy.graph import Arrays, blocks_of
from nbkern.ops.lazy.terms import Term, aligned
from nbkern.ops.lazy.totals import rounded
from nbkern.ops.lazy.workers import Home
from nbkern.plan.dtypes import DType


def einsum(
    subscripts: Any, operands: Sequence[Any], out: Any, dtype: Any, tf32: Any, config: Any, stream: Any
) -> da.Array:
    """`subscripts` are a string, or sublists that have been read."""
    check_keywords(out, stream, config)
    arrays = {f"operands[{at}]": it for at, it in enumerate(operands)}
    layouts = check_call(lambda given: _call(subscripts, given, dtype=dtype, tf32=tf32), arrays)
    equation, home = einsum_equation(subscripts, layouts), Home.of(operands)
    common, stored = product_types(floats_first(layouts), None, dtype)
    method = Method.of(common, "auto", tf32, config)
    later = method.for_intermediates

    terms = list(map(Term, operands, equation.operands))
    steps = steps_of(equation, {mode: length or 1 for mode, length in lengths_of(equation, layouts).items()})
    for step in steps:
        modes, result = (equation.result, stored) if step is steps[-1] else (step.kept, later.dtype)
        factors = aligned({str(at): terms[at] for at in step.sources})
        own = method if max(step.sources) < len(operands) else later
        sublists = _numbered([*(it.modes for it in factors.values()), modes])
        tasks = _Tasks(sublists, own.tf32, config, dtype_of_parts(common, result), result, home.deliver)
        terms.append(Term(home.holding(blocks_of("einsum", tasks, factors, {}, modes), result), modes))
    return terms[-1].array


def _numbered(terms: Sequence[Modes]) -> tuple[tuple[int, ...], ...]:
    numbers = {mode: at for at, mode in enumerate(dict.fromkeys(itertools.chain(*terms)))}
    return tuple(tuple(map(numbers.__getitem__, modes)) for modes in terms)


def _call(subscripts: Any, arrays: Arrays, **keywords: Any) -> Any:
    if isinstance(subscripts, str):
        return contractions.einsum(subscripts, *arrays.values(), **keywords)
    pairs = itertools.chain.from_iterable(zip(arrays.values(), subscripts, strict=False))
    return contractions.einsum(*pairs, *subscripts[len(arrays) :], **keywords)


@dataclass(frozen=True)
class _Tasks:
    sublists: tuple[tuple[int, ...], ...]
    tf32: bool
    config: Any
    sums: DType
    stored: DType
    deliver: Callable[[Any], Any]

    def whole(self, arrays: Arrays) -> Any:
        return self.deliver(self._in(self.stored, arrays))

    def part(self, arrays: Arrays) -> Any:
        return self._in(self.sums, arrays)

    def finish(self, arrays: Arrays) -> Any:
        return self.deliver(rounded(arrays["total"], self.stored))

    def _in(self, dtype: DType, arrays: Arrays) -> Any:
        return _call(self.sublists, arrays, dtype=dtype.numpy, tf32=self.tf32, config=self.config)
