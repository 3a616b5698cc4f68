"""From a cross-entropy to its launches. The backward pass makes the logits again, a panel of classes at a time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.loss.plan import THREADS, Finish, Label, Weigh
from nbkern.ops.arrays import convert
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.planner import method_and_dtype
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.loss import functions
from nbkern.ops.loss.checks import LossKeywords, check
from nbkern.ops.repack import made_plain
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import float16, int32, sum_dtype
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Program, Request, Work
from nbkern.plan.traced import least, most
from nbkern.plan.view import View

_PANEL_BYTES, _NARROWEST, _WIDEST_TILE = 2**28, 4096, 256
_LARGEST_HALF = 2.0**14  # of a logit's gradient in float16, so that small probabilities keep their bits


@dataclass(frozen=True)
class _Logits:
    """What both passes make them of."""

    x: View
    weight: View
    bias: View | None
    labels: View
    numbers: View  # of the classes
    keywords: LossKeywords
    method: Method

    @classmethod
    def of(cls, program: ProgramBuilder, keywords: LossKeywords, method: Method) -> _Logits:
        x, weight, bias = program.named["x"], program.named["weight"], program.named.get("bias")
        targets = made_plain(program, program.named["targets"], "targets")
        labels, numbers = (program.contiguous(it.shape[:1], int32) for it in (x, weight))
        arrays = {"targets": targets, "labels": labels, "classes": numbers, "ignore_index": keywords.ignore_index}
        arrays |= dict(zip(("first", "count"), keywords.classes_of(weight), strict=True))
        blocks = ceil_div(most(x.shape[0], weight.shape[0]), THREADS)
        _launch(program, Label(targets.dtype), blocks, arrays, "label the rows")
        # Unsplit, both passes add the same terms in the same order.
        method = replace(method, config=GemmConfig(schedule="tiles"))
        return cls(x, weight, bias and made_plain(program, bias, "bias"), labels, numbers, keywords, method)

    def panel(self, first: int, count: int) -> _Logits:
        weight, numbers = (it.along(0, first, count) for it in (self.weight, self.numbers))
        return replace(self, weight=weight, numbers=numbers, bias=self.bias and self.bias.along(0, first, count))

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.weight.shape[0]

    def by_row(self, vector: View) -> View:
        return vector.with_axis(-1).broadcast_to(self.shape)

    def operands(self, classes: int) -> tuple[Any, ...]:
        cap, smoothing = self.keywords.softcap, self.keywords.label_smoothing
        numbers, bias = (it and it.broadcast_to(self.shape) for it in (self.numbers, self.bias))
        shares = smoothing / classes if smoothing else None, 1.0 - smoothing
        return self.by_row(self.labels), numbers, bias, cap and cap * 1.0, cap and 1 / cap, *shares

    def make(self, program: ProgramBuilder, epilogue: Fused, *outputs: View | Reduced) -> Outcome:
        nowhere = View(NOWHERE, Layout(self.shape, (0, 0), sum_dtype(self.method.dtype)))
        return multiply(program, Problem.dense(self.x, self.weight.mT, nowhere).giving(outputs, epilogue), self.method)

    def reduce(self, program: ProgramBuilder, expected: View, tops: View, inverses: View) -> Outcome:
        totals = Reduced(Reduction("softmax", by_row=True), (self.by_row(tops), self.by_row(inverses)))
        epilogue = Fused(version_of(functions.statistics), self.operands(self.keywords.classes_of(self.weight)[1]))
        return self.make(program, epilogue, totals, Reduced(Reduction("sum", by_row=True), (self.by_row(expected),)))


def plan_statistics(request: Request) -> Program:
    method = _checked_method(request)
    by_row = Layout.contiguous(request.named["x"].shape[:1], sum_dtype(method.dtype))
    program = ProgramBuilder(request, by_row, [by_row] * 2)
    return program.finish(*_Logits.of(program, request.settings, method).reduce(program, *program.results))


def plan_loss(request: Request) -> Program:
    method, keywords, (rows, _) = _checked_method(request), request.settings, request.named["x"].shape
    by_row, is_reduced = Layout.contiguous((rows,), sum_dtype(method.dtype)), keywords.reduction != "none"
    program = ProgramBuilder(request, Layout.contiguous((), by_row.dtype) if is_reduced else by_row, [by_row] * 2)
    logits, (loss, tops, inverses) = _Logits.of(program, keywords, method), program.results
    expected = program.contiguous(by_row.shape, by_row.dtype)
    outcome = logits.reduce(program, expected, tops, inverses)

    unused = loss.restrided((0,), (0,))
    results = {"losses": unused, "total": loss.with_axis(0)} if is_reduced else {"losses": loss, "total": unused}
    arrays = {"labels": logits.labels, "tops": tops, "inverses": inverses, "expected": expected, **results}
    _launch(program, Finish(by_row.dtype), 1, arrays | {"averages": keywords.reduction == "mean"}, "finish the loss")
    return program.finish(*outcome)


def plan_gradients(request: Request) -> Program:
    method, keywords, given = _checked_method(request), request.settings, request.named
    layouts = given["x"], given["weight"], given.get("bias", given["weight"])
    first, *further = (
        Layout.contiguous(it.shape if is_wanted else (0,), it.dtype)
        for it, is_wanted in zip(layouts, keywords.wanted, strict=True)
    )
    program, real = ProgramBuilder(request, first, further), sum_dtype(method.dtype)
    logits, (grad_x, grad_weight, grad_bias) = _Logits.of(program, keywords, method), program.results
    (rows, classes), (wants_x, wants_weight, wants_bias) = logits.shape, keywords.wanted
    factors, scale = _weigh(program, logits)

    width = _panel_width(rows, classes, method)
    count = ceil_div(classes, width)
    sums_of_x = program.matrices(logits.x.shape, real) if wants_x and count > 1 else None
    sums_of_bias = program.contiguous((classes,), real)
    program.reasons.append(f"The logits' gradients are made in {count:,} panels of up to {width:,} classes.")

    def scaled_product(a: View, b: View, c: View, so_far: View | None = None) -> None:
        epilogue = Fused(version_of(functions.scaled), (scale.broadcast_to(c.shape), so_far))
        multiply(program, Problem.dense(a, b, c).giving([c], epilogue), method)

    for index in program.in_turn(range(count)):
        said, span = len(program.reasons), (index * width, least(width, classes - index * width))
        panel = logits.panel(*span)
        grads, statistics = (
            program.matrices(panel.shape, method.dtype),
            (program.named["tops"], program.named["inverses"], factors),
        )
        operands = panel.operands(keywords.classes_of(logits.weight)[1])
        epilogue = Fused(version_of(functions.gradient), (*operands, *map(panel.by_row, statistics)))
        outputs: list[View | Reduced] = [grads]
        if wants_bias:
            epilogue = epilogue.then(Fused(version_of(functions.also_summed), (scale.broadcast_to(panel.shape),)))
            sums = sums_of_bias.along(0, *span).broadcast_to(panel.shape)
            outputs.append(Reduced(Reduction("sum", by_row=False), (sums,)))
        outcome = panel.make(program, epilogue, *outputs)
        if wants_weight:
            scaled_product(grads.mT, panel.x, grad_weight.along(0, *span))
        if wants_x:
            scaled_product(
                grads,
                panel.weight,
                sums_of_x if sums_of_x and index < count - 1 else grad_x,
                sums_of_x if index else None,
            )
        if index:
            del program.reasons[said:]
    if wants_bias:
        convert(program, sums_of_bias, grad_bias, "round the bias's gradient")
    return program.finish(*outcome)


def _checked_method(request: Request) -> Method:
    check(request)
    return method_and_dtype(request, {name: request.named[name] for name in ("x", "weight")}, None, [None])[0]


def _weigh(program: ProgramBuilder, logits: _Logits) -> tuple[View, View]:
    real, rows = sum_dtype(logits.method.dtype), logits.labels.shape
    factors, scale = program.contiguous(rows, real), program.contiguous((1,), real)
    grads = made_plain(program, program.named["grad"], "grad").broadcast_to(rows)
    arguments = {"labels": logits.labels, "grads": grads, "factors": factors, "scale": scale}
    numbers = {
        "averages": logits.keywords.reduction == "mean",
        "largest": _LARGEST_HALF if logits.method.dtype == float16 else 1.0,
    }
    _launch(program, Weigh(real), 1, arguments | numbers, "weigh the rows")
    return factors, scale


def _panel_width(rows: int, classes: int, method: Method) -> int:
    """They are about equal, so that the last makes no thin product."""
    widest = most(_PANEL_BYTES // most(rows * method.dtype.itemsize, 1), _NARROWEST)
    return round_up(ceil_div(classes, ceil_div(classes, widest)), _WIDEST_TILE)


def _launch(program: ProgramBuilder, plan: Hashable, blocks: int, given: Mapping[str, Any], purpose: str) -> None:
    effort = Work(bytes_moved=sum(it.layout.span[1] for it in given.values() if isinstance(it, View)))
    program.launch(f"loss.{type(plan).__name__.lower()}", plan, blocks, given, purpose, effort)
