"""Epilogues that store several results. On Hopper those leave together, a piece at a time."""

from dataclasses import replace

import numpy as np
import pytest
from support.cards import H100, assert_compiles_cleanly
from support.fusion import EVERY_WAY, HOPPER, PING_PONG, SWAPPED, Draw, check, ways
from support.fusion_functions import epilogue_call, matrices, per_column
from support.fusion_reference import mapped, wide

import nbkern
from nbkern import PerColumn, PerElement

BY_COLUMNS = replace(SWAPPED, name="by columns", config=replace(SWAPPED.config, tile=(64, 96)), sizes=(200, 136, 72))
COOPERATIVE = replace(PING_PONG, name="both warpgroups", config=replace(PING_PONG.config, ping_pong=False))


@nbkern.epilogue
def three_ways(acc, shift: PerColumn, gain: PerElement, skip: PerElement):
    return acc + shift, acc * gain, acc - skip


def expected(acc, shift, gain, skip):
    formulas = lambda x: x + per_column(shift), lambda x: x * wide(gain), lambda x: x - wide(skip)
    return tuple(mapped(it, acc) for it in formulas)


def call_of(way):
    (m, n, _), draw = way.sizes, Draw(way.dtype, seed=1)
    operands = {"shift": draw(n), "gain": draw(m, n), "skip": draw(m, n)}
    return epilogue_call(three_ways, expected, *matrices(way.sizes, way.dtype), **operands)


@ways([*EVERY_WAY, BY_COLUMNS, COOPERATIVE])
def test_each_result_gets_its_own_values(device, way):
    check(device, way, call_of(way))


@pytest.mark.full
@pytest.mark.parametrize("layout", ["transposed", "ragged"])
def test_operands_that_tma_cannot_bring(device, layout):
    check(device, HOPPER, call_of(HOPPER), layouts={"gain": layout})


@pytest.mark.full
def test_float32_results_of_16_bit_operands(device):
    check(device, PING_PONG, call_of(PING_PONG), dtype=np.float32)


@pytest.mark.full
def test_three_results_fit_beside_a_large_tile():
    assert_compiles_cleanly(H100, lambda: call_of(PING_PONG).run(config=PING_PONG.config))
