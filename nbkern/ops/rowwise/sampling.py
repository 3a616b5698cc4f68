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
from nbkern.plan.strided import array_argument, has_vectors
from nbkern.plan.toolkit import MOST_AXES
from nbkern.plan.traced import least
from nbkern.runtime.devices import choose_device
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import stream_handle


class _Rule(NamedTuple):
    dtypes: tuple[DType, ...]  # of an array; the first stands in beside a number
    least: float
    most: float
    wanted: str
    argument: Callable[[Any], Any]  # the kernel's, for a number
    absent: float | None = None  # for None, where that is allowed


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
        arguments = {name: array_argument(view) for name, view in arrays.items()} | numbers
        arguments |= {"group_length": group_length, "index_bits": length.bit_length()}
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


def refuse_frozen_draw(logits: Any, keywords: Mapping[str, Any], out: Any, stream: Any) -> None:
    """A repeated call takes the short way, which never asks about captures, so this comes before either way."""
    temperature = keywords["temperature"]
    if not (_is_literal(keywords["seed"]) and _is_literal(keywords["offset"])):
        return
    if is_number(temperature) and temperature == 0:  # nothing is drawn
        return
    if _is_captured({"out": out, "logits": logits, **keywords}, stream):
        raise ValueError(
            "seed and offset are Python numbers, so every replay of the graph that is being captured would repeat "
            "this draw. Pass one of them as a device array, and change it between replays."
        )


def _is_captured(arguments: Mapping[str, Any], stream: Any) -> bool:
    """By nbkern, or on the stream that the call will take, which is that of its first device array."""
    if (options := current_options()).recording:
        return True
    operands = (adopt(it, name) for name, it in arguments.items() if not (it is None or _is_literal(it)))
    if (home := next((it for it in operands if isinstance(it, DeviceOperand)), None)) is None:
        return False
    device, _ = choose_device(options, {home.name: home.ordinal})
    with device.current():
        return device.is_capturing(home.stream_source()() if stream is None else stream_handle(stream))


def _is_literal(value: Any) -> bool:
    """A graph freezes these."""
    return isinstance(value, (int, float, list, tuple, np.generic))
