"""A mixture of experts for training: a forward pass that keeps what its gradients need, and those gradients.

The picks' rows lie in groups of whole steps, so that the weights' gradients read the products' own results.

So only `x` and the result's gradient are copied for those. The first epilogue also stores the hidden values' two
slopes, by which an epilogue of the backward pass multiplies. That first product spills 8 bytes on Hopper, and the one
with the activation's gradient about 100 on the A100.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.kernels.experts.plan import ShareGradient
from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays.mapping import Term, clear, launch_map
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.experts.planner import (
    NO_FACTORS,
    WEIGHTS,
    ExpertKeywords,
    check_host_experts,
    check_layer,
    combine,
    sort,
)
from nbkern.ops.functions.marked import MarkedFunction, version_of
from nbkern.ops.functions.roles import PerElement
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.grouped.groups import Groups
from nbkern.ops.gemm.grouped.padding import (
    Padding,
    check_padded_rows,
    pad,
    padded_rows,
    spread,
    widest_vector,
)
from nbkern.ops.gemm.grouped.planner import multiply_groups
from nbkern.ops.gemm.grouped.terms import multiply_terms
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.gathered import Gathered
from nbkern.ops.gemm.operands.paired import as_one
from nbkern.ops.gemm.planner import method_and_dtype
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.layers.functions import biased, dual_epilogue, epilogue, for_each_differentiated_activation
from nbkern.ops.layers.gradients import as_matrix
from nbkern.ops.repack import made_plain
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.derivatives import slopes
from nbkern.plan.dtypes import DType, bfloat16, float32, int32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.view import View

_ROWS = "x", "experts", "shares"
_KEPT = "hidden", "by_pick", "order"
_DIFFERENTIATED = "x", "shares", *WEIGHTS


@for_each_differentiated_activation
def _gated_with_slopes(activation: Callable[[float], float]) -> MarkedFunction:
    """Keeping these, and not the sums, leaves the backward pass's epilogue next to nothing to do."""
    differentiated = slopes(activation)

    def gated_with_slopes(gate: float, up: float) -> tuple[float, float, float]:
        activated, slope = differentiated(gate)
        return slope * up, activated, activated * up

    return dual_epilogue(gated_with_slopes)


@epilogue
def _through_gate(grad: float, along_gate: PerElement, along_up: PerElement) -> tuple[float, float]:
    return grad * along_gate, grad * along_up


class _Keywords(NamedTuple):
    dtype: Any
    tf32: Any
    config: None
    wanted: tuple[bool, ...]


def experts_forward(
    x: Any,
    experts: Any,
    shares: Any,
    gate_weight: Any,
    up_weight: Any,
    down_weight: Any,
    *,
    activation: str | None = "silu",
    dtype: Any = None,
    tf32: bool = False,
    stream: Any = None,
) -> Any:
    """The result of `mixture_of_experts` with dense weights, and the three arrays that `experts_backward` takes."""
    inputs = x, experts, shares, gate_weight, up_weight, down_weight
    return run(_FORWARD, inputs, None, (dtype, tf32, None, _gated_with_slopes(activation)), stream)


def experts_backward(
    grad: Any,
    hidden: Any,
    by_pick: Any,
    order: Any,
    x: Any,
    experts: Any,
    shares: Any,
    gate_weight: Any,
    up_weight: Any,
    down_weight: Any,
    *,
    dtype: Any = None,
    tf32: bool = False,
    wanted: tuple[bool, ...] = (True,) * 5,
    stream: Any = None,
) -> tuple[Any, ...]:
    """Those that are `wanted` of the gradients of `x`, the shares and the three weights. A weight's lies as it does.

    With no `up_weight`, `gate_weight` holds each expert's rows of both, and so does its gradient.
    """
    inputs = grad, hidden, by_pick, order, x, experts, shares, gate_weight, down_weight
    made = run(_BACKWARD, inputs, None, (dtype, tf32, None, wanted), stream, {"up_weight": up_weight})
    return made if type(made) is tuple else (made,)


def _plan_forward(request: Request) -> Program:
    method, results = _method_and_results(request, request.named)
    program = ProgramBuilder(request, results[0], results[1:])
    out, hidden, by_pick, order = program.results
    if _is_empty(request.named):
        return _all_zeros(program)

    x, picks, shares = (_rows(program, name) for name in _ROWS)
    gate, up, down = (Operand(program.named[name].mT) for name in WEIGHTS)
    count, size = gate.shape[0], picks.layout.size
    sizes, *lists = sort(program, picks, count)
    padding = pad(program, order, sizes, lists, size, (x.shape[0], size))
    Groups(padding.sizes, None).clear_rest(program, hidden)
    clear(program, by_pick.along(0, size, by_pick.shape[0] - size), "zero the rows that no pick has")
    parts, gated = _side_by_side(hidden, 3), Fused(version_of(request.settings.activation), ())
    rows = Gathered(_for_each_expert(x, padding), indices=padding.sources)
    _multiply(program, rows, as_one(gate, up), parts, padding, method, gated)
    outcome = _multiply(program, parts[2], down, [by_pick], padding, method, scatters=True)
    combine(program, by_pick, picks, shares, NO_FACTORS, count, out.reshaped((x.shape[0], out.shape[-1])))
    return program.finish(*outcome)


def _plan_backward(request: Request) -> Program:
    given = _with_both_weights(request.named)
    method, made = _method_and_results(request, given)
    for name, layout in zip(("grad", *_KEPT), made, strict=True):
        if given[name].shape != layout.shape or (name != "grad" and given[name].dtype != layout.dtype):
            raise ValueError(f"{name} is {given[name].dtype} {given[name].shape}, unlike the forward pass's.")
    pairs = zip(_DIFFERENTIATED, request.settings.wanted, strict=True)
    names = [name for name, is_wanted in pairs if is_wanted and name in request.named]
    first, *further = (_gradient_of(request.named[name], name in WEIGHTS) for name in names)
    program = ProgramBuilder(request, first, further, keeps_strides=True)
    if _is_empty(given):
        return _all_zeros(program)

    named, wanted = program.named, dict(zip(names, program.results, strict=True))
    grad, picks, shares, hidden = (_rows(program, name) for name in ("grad", "experts", "shares", "hidden"))
    order = made_plain(program, named["order"], "order")
    padding = Padding.within(order, picks.layout.size, named["down_weight"].shape[0])
    outcome: Outcome = "portable", None
    if of_shares := wanted.pop("shares", None):
        _share_gradient(program, grad, _rows(program, "by_pick"), picks, padding, of_shares)
    if not wanted:
        return program.finish(*outcome)

    *factors, activated = _side_by_side(hidden, 3)
    grad_sums = program.matrices((hidden.shape[0], 2 * activated.shape[1]), method.dtype)
    with program.temporaries():
        shared = spread(program, grad, padding.sources, method.dtype, "the gradient", (shares, padding.targets))
        if of_down := wanted.pop("down_weight", None):
            outcome = multiply_terms(program, shared, activated, of_down, padding, method)
        if wanted:
            through = Fused(version_of(_through_gate), tuple(_for_each_expert(it, padding) for it in factors))
            down, halves = Operand(named["down_weight"]), _side_by_side(grad_sums, 2)
            outcome = _multiply(program, shared, down, halves, padding, _staging(program, method), through)
    firsts = [name for name in WEIGHTS[:2] if name in named]
    by_weight = dict(zip(firsts, _side_by_side(grad_sums, len(firsts)), strict=True))
    if of_x := wanted.pop("x", None):
        with program.temporaries():
            _input_gradient(program, by_weight, picks, padding, method, of_x)
    if wanted:
        rows = spread(program, _rows(program, "x"), padding.sources, method.dtype, "x")
        for name, of_weight in wanted.items():
            multiply_terms(program, by_weight[name], rows, of_weight, padding, method)
    return program.finish(*outcome)


def kept_dtype(operands: DType) -> DType:
    return Method.of(operands, "auto", False, None).for_intermediates.dtype


def _method_and_results(request: Request, given: Mapping[str, Layout]) -> tuple[Method, list[Layout]]:
    """Of the forward pass. `hidden` has the hidden values' two slopes, and then those values, side by side."""
    check_layer(given)
    method, stored = method_and_dtype(request, {name: given[name] for name in ("x", *WEIGHTS)}, None, [None])
    method, picks, (count, outputs, width) = method.for_intermediates, given["experts"].size, given["down_weight"].shape
    check_padded_rows(picks, count)
    return method, [
        Layout.contiguous((*given["x"].shape[:-1], outputs), stored),
        Layout.contiguous((padded_rows(picks, count), 3 * width), method.dtype),
        Layout.contiguous((padded_rows(picks, count), outputs), method.dtype),
        Layout.contiguous((Padding.length(picks, count),), int32),
    ]


def _with_both_weights(given: Mapping[str, Layout]) -> Mapping[str, Layout]:
    if "up_weight" in given or len((pair := given["gate_weight"]).shape) != 3:
        return {"up_weight": given["gate_weight"], **given}
    count, rows, inputs = pair.shape
    gate, up = (replace(pair, shape=(count, it, inputs)) for it in (rows - rows // 2, rows // 2))
    return {**given, "gate_weight": gate, "up_weight": up}


def _gradient_of(operand: Layout, is_weight: bool) -> Layout:
    if not (is_weight and operand.strides[1] == operand.dtype.itemsize < operand.strides[2]):
        return Layout.contiguous(operand.shape, operand.dtype)
    count, rows, columns = operand.shape
    batch, across, down = Layout.contiguous((count, columns, rows), operand.dtype).strides
    return Layout(operand.shape, (batch, down, across), operand.dtype)


def _is_empty(given: Mapping[str, Layout]) -> bool:
    """The result and all gradients are then zeros."""
    return not all(given[name].size for name in ("experts", "gate_weight", "down_weight"))


def _all_zeros(program: ProgramBuilder) -> Program:
    for result in program.results:
        clear(program, result, "write zeros, as a sum of no terms is")
    return program.finish("portable")


def _staging(program: ProgramBuilder, method: Method) -> Method:
    """Hopper's largest tile that leaves shared memory for two operands. Read by the threads, they would spill."""
    if method.on(program.card) != ("sm90", bfloat16):
        return method
    return replace(method, config=GemmConfig(tile=(128, 128), ping_pong=False))


def _rows(program: ProgramBuilder, name: str) -> View:
    return as_matrix(program, made_plain(program, program.named[name], name), name)


def _side_by_side(matrix: View, count: int) -> list[View]:
    width = matrix.shape[1] // count
    return [matrix.along(1, at * width, width) for at in range(count)]


def _for_each_expert(matrix: View, padding: Padding) -> View:
    return matrix.broadcast_to((*padding.sizes.shape, *matrix.shape))


def _multiply(
    program: ProgramBuilder,
    a: View | Operand,
    b: Operand,
    results: Sequence[View],
    padding: Padding,
    method: Method,
    fused: Fused | None = None,
    scatters: bool = False,
) -> Outcome:
    """Over the padded rows. If it `scatters`, the result's first rows are the picks', in their order."""
    a = Operand(_for_each_expert(a, padding)) if isinstance(a, View) else a
    outputs = [_for_each_expert(it, padding) for it in results]
    groups = Groups(padding.sizes, padding.targets if scatters else None)
    with program.temporaries():
        return multiply_groups(program, Problem(a, b, outputs[0], batching=groups).giving(outputs, fused), method)


def _input_gradient(
    program: ProgramBuilder, by_weight: Mapping[str, View], picks: View, padding: Padding, method: Method, out: View
) -> None:
    (*others, (last, grad)), width, earlier = by_weight.items(), out.shape[-1], None
    for name, other in others:
        part = program.matrices((other.shape[0], width), method.dtype)
        _multiply(program, other, Operand(program.named[name]), [part], padding, method)
        earlier = Fused(version_of(biased), (_for_each_expert(part, padding),))
    by_pick, one = program.matrices((grad.shape[0], width), method.dtype), program.contiguous((1,), float32)
    launch_map(program, None, [Term(1.0, float32)], [Term(one, float32)], "write 1, since the shares are applied")
    _multiply(program, grad, Operand(program.named[last]), [by_pick], padding, method, earlier, scatters=True)
    rows = out.reshaped((picks.shape[0], width))
    combine(program, by_pick, picks, one.broadcast_to(picks.shape), NO_FACTORS, padding.sizes.shape[0], rows)


def _share_gradient(
    program: ProgramBuilder, grad: View, by_pick: View, picks: View, padding: Padding, out: View
) -> None:
    plan = ShareGradient(grad.dtype, by_pick.dtype, picks.dtype, out.dtype, widest_vector(grad, by_pick))
    arrays = {"grad": grad, "by_pick": by_pick, "picks": picks, "out": out.reshaped(picks.shape)}
    blocks, effort = ceil_div(picks.layout.size, plan.WARPS), Work(bytes_moved=2 * by_pick.layout.span[1])
    arguments = {**arrays, "count": padding.sizes.shape[0]}
    program.launch("experts.share_gradient", plan, blocks, arguments, "make the shares' gradient", effort)


_FORWARD = Operation(
    "mixture_of_experts", (*_ROWS, *WEIGHTS), _plan_forward, ExpertKeywords, check_values=check_host_experts
)
_BACKWARD = Operation(
    "mixture_of_experts_backward", ("grad", *_KEPT, *_ROWS, "gate_weight", "down_weight"), _plan_backward, _Keywords
)
