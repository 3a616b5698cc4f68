"""From a call of `sample` to its launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkern.kernels.rowwise.plan import GROUPS, KEYWORDS, LANE_LOGITS, THREADS, WARP_LOGITS, Sample
from nbkern.launch.entry import is_number
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.rowwise.arrays import FLOATS, as_rows, check_count, check_dtype, check_rows, plain_inputs
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import DType, float32, int32, int64, uint32, uint64
from nbkern.plan.layout import Layout, broadcasts
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.strided import has_vectors
from nbkern.plan.toolkit import MOST_AXES
from nbkern.plan.traced import least


class _Rule(NamedTuple):
    dtypes: tuple[DType, ...]  # of an array; the first stands in beside a number
    least: float
    most: float
    wanted: str
    argument: Callable[[Any], Any]  # the kernel's, for a number
    absent: float | None = None  # for None, where that is allowed


_LITERALS = int, float, list, tuple, np.generic  # which a graph freezes
_INTEGERS = int64, int32, uint32, uint64
_REALS = float32, *(it for it in FLOATS if it != float32), int32, int64
_BITS = _Rule(_INTEGERS, -(2**63), 2**64 - 1, "an integer of 64 bits", lambda it: it & 2**64 - 1)
_RULES = {
    "seed": _BITS,
    "offset": _BITS,
    "temperature": _Rule(_REALS, 0, 3.4e38, "0 or more, and finite in float32", lambda it: it * 1.0),
    "top_k": _Rule(_INTEGERS, 1, math.inf, "an integer, 1 or more", lambda it: least(it, 2**31 - 1), 0),
    "top_p": _Rule(_REALS, math.ulp(0.0), 1, "above 0, and 1 at most", lambda it: it * 1.0, 1.0),
}


def plan_sample(request: Request) -> Program:
    numbers, layout = _check(request), request.inputs[0]
    shape, length = layout.shape[:-1], layout.shape[-1]
    program = ProgramBuilder(request, Layout.contiguous(shape, int32))
    if not layout.size:
        return program.finish("portable")
    rows, group_length = math.prod(shape), round_up(ceil_div(length, GROUPS), WARP_LOGITS)
    groups = ceil_div(length, group_length)
    check_count("logits", layout, rows * groups, "groups of logits")
    given = {name: it if name == "logits" else it.broadcast_to(shape) for name, it in plain_inputs(program).items()}
    with as_rows(program, request, given, len(shape), MOST_AXES - 1) as (given, (out,)):
        logits, unused = given["logits"], out.restrided((0,) * len(out.shape), out.strides)
        dtypes = tuple(given[name].dtype if name in given else _RULES[name].dtypes[0] for name in KEYWORDS)
        vec = min(LANE_LOGITS, 16 // logits.dtype.itemsize)
        plan = Sample(logits.dtype, dtypes, len(out.shape), vec if has_vectors(logits, vec) else 1)
        arrays = {f"{name}_array": given.get(name, unused) for name in KEYWORDS} | {"logits": logits, "out": out}
        arrays["keys"], arrays["floats"] = (program.contiguous((rows, 2, groups), it) for it in (uint64, float32))
        arguments = {**arrays, **numbers, "group_length": group_length, "index_bits": length.bit_length()}
        program.reasons.append(f"A row is cut into {groups} groups of {group_length} logits, read in {plan.vec}s.")
        work, blocks = Work(bytes_moved=4 * layout.size), ceil_div(rows * groups, THREADS // WARP)
        program.launch("rowwise.summarize", plan, blocks, arguments, "summarize each group", work)
        work = Work(bytes_moved=4 * layout.size, scalar_multiply_adds=rows * GROUPS * 500)
        program.launch("rowwise.draw", plan, rows, arguments, "cut and draw", work)
    return program.finish("portable")


def _check(request: Request) -> dict[str, Any]:
    """Gives each keyword's number, which is 0 where it has an array."""
    given, scalars, numbers = request.named, dict(request.scalars), {}
    logits = given["logits"]
    check_rows("logits", logits, 1, "(..., vocabulary)")
    if not logits.shape[-1]:
        raise ValueError(f"logits has shape {logits.shape}; the vocabulary cannot be empty.")
    for name, rule in _RULES.items():
        if name in given:
            check_dtype(name, given[name], rule.dtypes)
            if not broadcasts(given[name].shape, logits.shape[:-1]):
                raise ValueError(
                    f"{name} has shape {given[name].shape}; it must broadcast to the rows, {logits.shape[:-1]}."
                )
            numbers[name] = rule.argument(0)
        elif name not in scalars and rule.absent is not None:
            numbers[name] = rule.absent
        else:
            value, kinds = scalars.get(name), int if rule.dtypes is _INTEGERS else int | float
            if isinstance(value, bool) or not isinstance(value, kinds):
                raise TypeError(f"{name} is {value!r}; it must be {rule.wanted}.")
            if not rule.least <= value <= rule.most:
                raise ValueError(f"{name} is {value!r}; it must be {rule.wanted}.")
            numbers[name] = rule.argument(value)
    return numbers


def check_host_keywords(request: Request, on_host: Mapping[str, NDArray[Any]]) -> None:
    for name in (name for name in ("temperature", "top_k", "top_p") if name in on_host):
        _check(request)
        rule, values = _RULES[name], on_host[name].astype(np.float64)
        if len(wrong := np.argwhere(~((values >= rule.least) & (values <= rule.most)))):
            at = tuple(wrong[0].tolist())
            raise ValueError(f"{name}{list(at) or ''} is {on_host[name][at]}; it must be {rule.wanted}.")


def is_frozen(seed: Any, offset: Any, temperature: Any) -> bool:
    """Whether a graph would hold the draw itself. At a temperature of 0, nothing is drawn."""
    are_literal = isinstance(seed, _LITERALS) and isinstance(offset, _LITERALS)
    return are_literal and not (is_number(temperature) and temperature == 0)
