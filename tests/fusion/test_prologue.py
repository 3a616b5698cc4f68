"""A user's prologue in each kernel and schedule."""

from dataclasses import replace

import numpy as np
import pytest
from support.cards import compiled_for, unfilled
from support.checking import bfloat16
from support.fusion import (
    AMPERE,
    EACH_PATH,
    EVERY_WAY,
    HOPPER,
    SWAPPED,
    Call,
    Draw,
    assert_same_bits,
    check,
    ways,
)
from support.fusion_functions import expected_scaled_relu, per_column, prologue_call, relu_call, scaled_relu
from support.fusion_reference import assert_within, product_after
from support.kernels import computes_in_float64
from support.marks import full

import nbkern
from nbkern.plan.card import H100

SWAPPED_AMPERE = replace(SWAPPED, name="swapped sm80", path="sm80")


@nbkern.prologue
def amplified(x, gain: nbkern.PerColumn):
    return x * gain


@ways([*EVERY_WAY, SWAPPED_AMPERE], always=(HOPPER, AMPERE, SWAPPED, SWAPPED_AMPERE))
def test_every_role_is_applied_and_in_16_bits_by_the_products_one_launch(device, way):
    report, _ = check(device, way, prologue_call(way.sizes, way.dtype))
    assert len(report.launches) == 1 or np.dtype(way.dtype).itemsize > 2
    assert computes_in_float64(report.ptx) == (way.dtype == np.float64)


@ways(EACH_PATH, always=(HOPPER, AMPERE))
@pytest.mark.parametrize("sizes", [(2, 72, 8), (65, 8, 72), (63, 72, 136), full((70, 67, 65))], ids=str)
def test_padding_stays_zero(device, way, sizes):
    check(device, way, prologue_call(sizes, way.dtype))


@ways([HOPPER, AMPERE, SWAPPED])
def test_its_result_is_rounded_to_the_operands_type(device, way):
    call, signs = prologue_call((62, 72, 64)), np.resize(np.float16([1, -1]), 64)
    values = {"a": 1, "b": signs[:, None], "mean": 0, "gain": 1, "noise": signs * 2**-13}
    for name, value in values.items():
        call.operands[name][...] = value
    _, (got,) = check(device, way, call.but(pull=0.0))
    assert not got.any()  # unrounded, the noise would add up to 2**-7


@ways([SWAPPED, SWAPPED_AMPERE])
@pytest.mark.parametrize("sizes", [(1, 72, 8), (16, 330, 131), (40, 72, 264)], ids=str)
def test_few_rows_are_rewritten_in_shared_memory(device, way, sizes):
    report, _ = check(device, way, prologue_call(sizes))
    assert "run the prologue" not in str(report)


@pytest.mark.full
@pytest.mark.parametrize(
    ("way", "fields"),
    [
        *((way, {"tile": (64, 32)}) for way in (SWAPPED, SWAPPED_AMPERE)),
        *((way, {"tile": (128, 32), "stages": 1}) for way in (SWAPPED, SWAPPED_AMPERE)),
        *((way, {"schedule": "stream_k"}) for way in (SWAPPED, SWAPPED_AMPERE)),
        (SWAPPED, {"cluster": (2, 1)}),
    ],
    ids=lambda it: getattr(it, "name", str(it)),
)
def test_few_rows_in_other_kernels(device, way, fields):
    way = replace(way, config=replace(way.config, **fields))
    report, _ = check(device, way, prologue_call((13, 136, 520), bfloat16, batch=(3,)))
    assert "run the prologue" not in str(report)
    assert report.config.schedule == way.config.schedule


@ways([SWAPPED, SWAPPED_AMPERE], always=())
def test_few_rows_take_one_launch_unasked(device, way):
    def linear(a, b, gain, **keywords):
        return nbkern.matmul(a, b, prologue=amplified(gain=gain), **keywords)

    def expected(a, b, gain, tf32):
        return product_after(lambda x: x * per_column(gain), a, b, tf32)

    draw = Draw(np.float16)
    call = Call(linear, expected, {"a": draw(3, 200), "b": draw.weights(200, 256, terms=200), "gain": draw(200)})
    report, _ = check(device, way.unconfigured, call)
    assert len(report.launches) == 1 and report.config.swap


@pytest.mark.full
@pytest.mark.parametrize(("sizes", "runs_first"), [((640, 8192, 8192), True), ((8192, 256, 4096), False)], ids=str)
def test_it_runs_first_where_many_tiles_across_would_each_repeat_it(sizes, runs_first):
    def call():
        (m, n, k), dtype = sizes, "bfloat16"
        nbkern.matmul(unfilled((m, k), dtype), unfilled((k, n), dtype), prologue=amplified(gain=unfilled((k,), dtype)))

    assert ("run the prologue" in str(compiled_for(H100, call)[0])) == runs_first


@pytest.mark.full
@pytest.mark.parametrize(
    ("rows", "fields"),
    [(21, {"tile": (64, 64)}), (21, {"ping_pong": True}), (70, {})],
    ids=["wide", "ping-pong", "many"],
)
def test_what_a_swapped_kernel_cannot_hold_runs_first(device, rows, fields):
    way = replace(SWAPPED, config=replace(SWAPPED.config, **fields))
    report, _ = check(device, way, prologue_call((rows, 72, 72)))
    assert "run the prologue" in str(report)


@ways(EACH_PATH)
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_with_shared_steps_each_part_reads_its_own_operands(device, way, schedule):
    report, _ = check(device, way.scheduled(schedule), prologue_call((190, 184, 504), way.dtype))
    assert report.config.schedule == schedule


@ways([HOPPER, AMPERE, SWAPPED])
@pytest.mark.parametrize("batches", [{}, {"b": (2, 3)}, {"gain": (2, 1)}, {"mean": (), "noise": (3,)}], ids=str)
def test_batch_axes_broadcast(device, way, batches):
    call, draw = prologue_call((40, 72, 24), batch=(2, 3)), Draw(np.float16, seed=1)
    own_axes = {"b": (24, 72), "gain": (24,), "mean": (40,), "noise": (40, 24)}
    changes = {name: draw(*batch, *own_axes[name], dtype=call.operands[name].dtype) for name, batch in batches.items()}
    check(device, way, call.but(**changes))


@pytest.mark.full
@ways([HOPPER, AMPERE])
def test_other_layouts(device, way):
    check(device, way, prologue_call((72, 72, 72)), layouts={"a": "transposed", "noise": "reversed"})


@pytest.mark.full
@ways([SWAPPED, SWAPPED_AMPERE])
@pytest.mark.parametrize(
    "layouts", [{"a": "transposed"}, {"b": "transposed", "noise": "transposed", "gain": "reversed"}], ids=str
)
def test_few_rows_in_other_layouts(device, way, layouts):
    check(device, way, prologue_call((24, 72, 72)), layouts=layouts)


@pytest.mark.full
@pytest.mark.parametrize("sizes", [(1, 200, 304), (5, 400, 304), (70, 72, 0)], ids=str)
def test_thin_and_empty_products(device, sizes):
    check(device, HOPPER.unconfigured, prologue_call(sizes))


def test_the_same_bits_each_time(device):
    assert_same_bits(device, HOPPER, prologue_call(HOPPER.sizes))


@pytest.mark.full
@ways([HOPPER, AMPERE, SWAPPED, SWAPPED_AMPERE])
def test_beside_an_epilogue_with_an_operand_of_the_same_name(device, way):
    call, after = prologue_call(way.sizes), relu_call(way.sizes, seed=1).operands
    operands = {name: after[name] for name in ("shift", "gain", "skip", "floor")}
    with nbkern.options(arch=way.path):
        got = call.run(epilogue=scaled_relu(**operands), config=way.config)
    assert_within(got, expected_scaled_relu(call.expected()[0][0], **operands))
