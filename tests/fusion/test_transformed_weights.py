"""A transform of `b`, which no public keyword asks for, through an operation that is made here."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytest
from support.fusion import AMPERE, HOPPER, NARROW, PING_PONG, PORTABLE, Call, Way, check, ways
from support.fusion_functions import per_column, per_row, prologue_call
from support.fusion_reference import Bounded, product_after, wide
from support.marks import full
from support.user_functions import perturbed

import nbkern
from nbkern import GemmConfig
from nbkern.experimental import Layout, Operation, ProgramBuilder, run
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.dispatch import multiply
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import method_and_dtype
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.dtypes import DType, float16, uint8
from nbkern.plan.tiles import Tile


class Keywords(NamedTuple):
    dtype: Any
    tf32: Any
    config: Any
    pull: float
    transforms_a: bool


@nbkern.prologue
def magnitude(x):
    return abs(x)


def plan(request):
    """a @ perturbed(weight).T, or the same of a's magnitudes."""
    a, weight, keywords = request.named["a"], request.named["weight"], request.settings
    method, stored = method_and_dtype(request, {"a": a, "weight": weight}, request.out, [])
    program = ProgramBuilder(request, Layout.contiguous((a.shape[0], weight.shape[0]), stored))
    a, weight, mean, gain, noise = program.inputs
    operands = (view.broadcast_to(weight.shape) for view in (mean.with_axis(-1), gain, noise))
    on_weight = Fused(version_of(perturbed), (*operands, keywords.pull))
    on_a = Fused(version_of(magnitude), ()) if keywords.transforms_a else None
    problem = Problem(Operand(a, on_a), Operand(weight, on_weight).T, program.result)
    return program.finish(*multiply(program, problem, method))


OPERATION = Operation("transformed_linear", ("a", "weight", "mean", "gain", "noise"), plan, Keywords)


def weights_call(sizes, dtype=np.float16, transforms_a=False):
    def call(a, weight, mean, gain, noise, pull, out, config, tf32):
        return run(OPERATION, (a, weight, mean, gain, noise), out, (None, tf32, config, pull, transforms_a), None)

    def expected(a, weight, mean, gain, noise, pull, tf32):
        def formula(x):
            return (x - per_row(mean)) * per_column(gain) + wide(noise) + pull / x

        turned = product_after(formula, weight, (abs(a) if transforms_a else a).T, tf32)
        return Bounded(turned.value.T, turned.slack.T, turned.sum_dtype)

    m, n, k = sizes
    operands = prologue_call((n, m, k), dtype).operands
    return Call(call, expected, {"weight": operands.pop("a"), "a": operands.pop("b").T.copy(), **operands})


def turned(way, name, sizes, **fields):
    return replace(way, name=name, sizes=sizes, config=replace(way.config, **fields))


WIDE = turned(HOPPER, "sm90", HOPPER.sizes, swap=True), turned(AMPERE, "sm80", AMPERE.sizes, swap=True)
NARROW_16 = tuple(turned(way, f"{way.path} x 16", (5, 328, 296), tile=(64, 16), swap=True) for way in (NARROW, AMPERE))
NARROW_32 = tuple(turned(way, f"{way.path} x 32", (21, 328, 296), tile=(64, 32), swap=True) for way in (NARROW, AMPERE))


@ways([*WIDE, *NARROW_16, *NARROW_32, turned(PING_PONG, "cluster", PING_PONG.sizes, swap=True)], always=NARROW_16)
def test_a_swap_takes_it_through_registers(device, way):
    report, _ = check(device, way, weights_call(way.sizes))
    assert [launch.purpose for launch in report.launches] == ["multiply"]


@ways(NARROW_16, always=())
def test_both_operands_are_transformed_in_one_launch(device, way):
    report, _ = check(device, way, weights_call(way.sizes, transforms_a=True))
    assert len(report.launches) == 1


@ways([Way(path, path) for path in ("sm90", "sm80")], always=())
@pytest.mark.parametrize("rows", [3, 141])
def test_the_planner_swaps_by_itself(device, way, rows):
    report, _ = check(device, way, weights_call((rows, 136, 200)))
    assert report.config.swap and "run the prologue" not in str(report)


@pytest.mark.full
@ways([NARROW, turned(AMPERE, "sm80", AMPERE.sizes, tile=(64, 32))])
def test_few_columns_need_no_swap(device, way):
    report, _ = check(device, way, weights_call((141, 40, 200)))
    assert len(report.launches) == 1


@pytest.mark.parametrize(
    "way", [HOPPER, full(PORTABLE), full(Way("unswapped", "sm80", GemmConfig(swap=False)))], ids=lambda way: way.name
)
def test_otherwise_it_runs_first(device, way):
    report, _ = check(device, way, weights_call(way.sizes, way.dtype))
    assert "run the prologue" in str(report)


def test_types_count_bits():
    int4 = DType("int4", 4, "int")
    assert (int4.bytes_of(128), float16.bytes_of(128)) == (64, 256)
    packed, as_bytes = Tile(64, 256, int4), Tile(64, 128, uint8)
    assert (packed.bytes, packed.swizzle, packed.offset(9, 70)) == (as_bytes.bytes, 128, as_bytes.offset(9, 35))
    with pytest.raises(TypeError, match="no address"):
        Layout.contiguous((8, 8), int4)
