"""A user's epilogue in each kernel and schedule, at edges and over batches."""

from dataclasses import replace

import numpy as np
import pytest
from support.cards import H100, assert_compiles_cleanly
from support.fusion import (
    AMPERE,
    COOPERATIVE,
    EACH_PATH,
    EVERY_WAY,
    HOPPER,
    NARROW,
    PORTABLE,
    SWAPPED,
    TF32,
    Draw,
    assert_same_bits,
    built_in,
    check,
    linear_call,
    ways,
)
from support.fusion_functions import relu_call, statistics_call
from support.kernels import computes_in_float64
from support.marks import full

import nbkern

both_kinds = pytest.mark.parametrize("make", [relu_call, statistics_call], ids=["plain", "reductions"])
both_kinds_if_full = pytest.mark.parametrize("make", [relu_call, full(statistics_call)], ids=["plain", "reductions"])


@ways(EVERY_WAY, always=(HOPPER, COOPERATIVE, PORTABLE))
def test_every_role_is_applied_in_the_products_one_launch(device, way):
    report, _ = check(device, way, relu_call(way.sizes, way.dtype))
    assert sum(launch.kernel not in ("repack", "cut_slices") for launch in report.launches) == 1
    assert computes_in_float64(report.ptx) == (way.dtype == np.float64)


@ways([way for way in EVERY_WAY if way not in (NARROW, TF32)], always=(HOPPER, AMPERE))
def test_a_second_result_and_every_reduction(device, way):
    check(device, way, statistics_call(way.sizes, way.dtype))


@both_kinds_if_full
@ways([*EACH_PATH, COOPERATIVE, SWAPPED])
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_with_shared_steps_it_runs_once_on_the_whole_sum(device, make, way, schedule):
    rows, columns = way.config.tile
    sizes = {SWAPPED: (9, 56, 900), COOPERATIVE: (250, 760, 500)}.get(way, (3 * rows - 2, 3 * columns - 8, 500))
    for call in (make(sizes, way.dtype), make((rows - 4, columns - 8, 1000), way.dtype))[: 1 + (way == HOPPER)]:
        report, _ = check(device, way.scheduled(schedule), call)
        assert report.config.schedule == schedule


@both_kinds
@ways([HOPPER, COOPERATIVE, AMPERE])
def test_the_same_bits_each_time(device, make, way):
    assert_same_bits(device, way, make(way.sizes, way.dtype))


@pytest.mark.full
def test_reductions_over_shared_steps_give_the_same_bits_each_time(device):
    assert_same_bits(device, HOPPER.scheduled("stream_k"), statistics_call((190, 184, 500)))


@both_kinds
@ways(EACH_PATH)
@pytest.mark.parametrize("sizes", [(2, 72, 8), (65, 8, 60), (63, 72, 68)], ids=str)
def test_ragged_edges(device, make, way, sizes):
    check(device, way, make(sizes, way.dtype))


@pytest.mark.full
@ways(EACH_PATH)
def test_odd_sizes(device, way):
    check(device, way, statistics_call((129, 67, 7), way.dtype))


@pytest.mark.full
@pytest.mark.parametrize("sizes", [(1, 200, 300), (200, 1, 300), (1, 1, 5000), (3, 5, 7)], ids=str)
def test_products_too_thin_for_a_tile(device, sizes):
    check(device, HOPPER.unconfigured, statistics_call(sizes))


@both_kinds
@pytest.mark.parametrize(
    ("way", "rows"), [(HOPPER, 40), full(AMPERE, 40), full(HOPPER, 1)], ids=["sm90", "sm80", "M=1"]
)
@pytest.mark.parametrize(
    "batches",
    [
        {},  # the matrices share b, and could be one tall matrix
        {"b": (2, 3)},
        {"b": (2, 1), "shift": (3,)},
        {"shift": (2, 3)},
        {"gain": (), "skip": ()},
        {"gain": (2, 1), "skip": (3,)},
        {"a": (), "b": (2, 3)},  # they could be one wide matrix
    ],
    ids=str,
)
def test_batch_axes_broadcast(device, make, way, rows, batches):
    call, draw = make((rows, 72, 24), batch=(2, 3)), Draw(np.float16, seed=1)
    own_axes = {"a": (rows, 24), "b": (24, 72), "shift": (72,), "gain": (rows,), "skip": (rows, 72)}
    changes = {name: draw(*batch, *own_axes[name], dtype=call.operands[name].dtype) for name, batch in batches.items()}
    check(device, way, call.but(**changes))


@pytest.mark.full
@both_kinds
def test_more_batch_axes_than_a_kernel_takes(device, make):
    call = make((9, 16, 8), batch=(2, 2, 2, 2, 2))
    check(device, HOPPER, call.but(b=Draw(np.float16)(2, 1, 2, 1, 2, 8, 16)))


@pytest.mark.full
@both_kinds
@pytest.mark.parametrize("sizes", [(70, 72, 0), (0, 72, 8), (70, 0, 8)], ids=str)
def test_empty_axes(device, make, sizes):
    check(device, HOPPER.unconfigured, make(sizes))


@both_kinds
@ways(EACH_PATH)
def test_random_shapes(device, make, way):
    rng = np.random.default_rng(0)
    for seed in range(8 if way == HOPPER else 3):
        sizes = int(rng.integers(2, 150)), 8 * int(rng.integers(1, 20)), 4 * int(rng.integers(1, 50))
        batch = tuple(rng.integers(1, 3, rng.integers(3)).tolist())
        with nbkern.options(seed=seed):
            check(device, way, make(sizes, way.dtype, batch, seed).but(floor=rng.normal()))


def without_residual(sizes, dtype, activation="gelu_tanh"):
    (m, n, k), draw = sizes, Draw(dtype, 0)
    return built_in("linear", x=draw(m, k), weight=draw.weights(n, k, terms=k), bias=draw(n), activation=activation)


def largest_tile(swap):
    config = nbkern.GemmConfig(tile=(128, 192), ping_pong=True, cluster=(2, 1), schedule="tiles", swap=swap)
    return replace(HOPPER, config=config, sizes=(520, 392, 136))


@pytest.mark.parametrize("swap", [False, full(True)])
def test_a_light_epilogue_fits_beside_the_most_sums(device, swap):
    way = largest_tile(swap)
    report, _ = check(device, way, without_residual(way.sizes, way.dtype))
    assert len(report.launches) == 1


@pytest.mark.full
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_each_activation_compiles_cleanly_there(activation):
    way = largest_tile(False)
    assert_compiles_cleanly(H100, lambda: without_residual(way.sizes, way.dtype, activation).run(config=way.config))


@pytest.mark.parametrize(
    ("tile", "ping_pong"), [full((192, 128), True), full((128, 160), True), full((128, 256), False), ((64, 64), True)]
)
@pytest.mark.parametrize("stored", [np.float16, full(np.float32)])
def test_a_residual_is_streamed_beside_any_sums(device, tile, ping_pong, stored):
    """Staged, it would not fit beside the first three."""
    config = nbkern.GemmConfig(tile=tile, ping_pong=ping_pong, cluster=(1, 1), schedule="tiles", swap=False)
    call = linear_call((tile[0] + 6, tile[1] + 8, 2056), batch=(2,))
    call = call.but(residual=call.operands["residual"].astype(stored))
    with nbkern.options(sms=2):
        report, _ = check(device, replace(HOPPER, config=config), call, dtype=stored)
    assert len(report.launches) == 1 and "st.shared.v4" in report.ptx


@pytest.mark.full
@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
@pytest.mark.parametrize("tile", [(128, 256), (256, 160), (128, 192), (192, 128), (128, 64)])
def test_a_streamed_residual_compiles_cleanly(tile, activation):
    """Beside 192 sums, the first piece's epilogue may spill a word."""
    call = linear_call((520, 392, 2056)).but(activation=activation)
    config = nbkern.GemmConfig(tile=tile, schedule="tiles", swap=False)
    assert_compiles_cleanly(H100, lambda: call.run(config=config), spare_bytes=8 * (192 in tile))
