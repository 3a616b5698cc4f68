"""The fused kernel. Calls with the same padded widths, activation and kinds of operands share one."""

import math

import numpy as np
import pytest
from support.arrays import LAYOUTS
from support.cards import assert_compiles_cleanly, compiled_for, unfilled
from support.checking import bfloat16, kernels_of
from support.fusion_reference import ACTIVATIONS
from support.marks import full
from support.mlp import FUSED, check, mlp_call

import nbkern
from nbkern.plan.card import H100

NARROW, WIDE = (40, 136, 56), (200, 200, 248)  # three warpgroups with two stages of x each, and two with one
PADDED = 64, 128, 192, 256
BARE = {"bias0": None, "bias1": None, "residual": None}


@pytest.fixture(autouse=True)
def one_sm(device):
    """So that even few rows are fused, and the block takes every tile."""
    with nbkern.options(sms=1):
        yield


@pytest.mark.parametrize("hidden", [8, full(64), 136, full(576), 584])
def test_hidden_widths(device, hidden):
    """Up to 576, the weights stay in shared memory."""
    report, _ = check(device, mlp_call((400,), (40, hidden, 56)))
    assert (kernels_of(report), report.path) == ([FUSED], "sm90")
    assert "hidden width of 576" in str(report)


@pytest.mark.parametrize("hidden", [full(128), 200], ids=["kept", "streamed"])
def test_the_widest_layers(device, hidden):
    report, _ = check(device, mlp_call((270,), (200, hidden, 248)))
    assert "hidden width of 128" in str(report)


@pytest.mark.parametrize("rows", [full(()), full((1,)), (65,), (3, 1, 50), full((1800,))], ids=str)
def test_leading_axes(device, rows):
    with nbkern.options(sms=2):
        check(device, mlp_call(rows, NARROW))


@pytest.mark.full
@pytest.mark.parametrize(("inputs", "outputs"), [(i, o) for i in PADDED for o in PADDED])
def test_every_tile_with_kept_and_streamed_weights(device, inputs, outputs):
    with nbkern.options(sms=2):
        for hidden in (104, 616):
            check(device, mlp_call((760,), (inputs - 8, hidden, outputs - 16)))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_random_widths_of_any_parity(device, seed):
    rng = np.random.default_rng(seed)
    rows, *widths = (round(math.exp(rng.uniform(0, math.log(most)))) for most in (900, 256, 700, 256))
    check(device, mlp_call((rows,), widths, (np.float16, bfloat16)[seed % 2], "sigmoid", seed))


@pytest.mark.full
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    check(device, mlp_call((200,), NARROW, np.float16, activation))


@pytest.mark.full
@pytest.mark.parametrize("left_out", [["bias0"], ["bias1", "residual"], list(BARE)], ids="+".join)
def test_operands_that_are_left_out(device, left_out):
    check(device, mlp_call((200,), NARROW).but(**dict.fromkeys(left_out)))


@pytest.mark.full
def test_float32_biases_residual_and_result(device):
    call = mlp_call((200,), WIDE)
    check(device, call.but(**{name: call.operands[name].astype(np.float32) for name in BARE}), dtype=np.float32)


@pytest.mark.full
def test_integers_beside_float16_are_converted(device):
    call = mlp_call((200,), NARROW, np.float16)
    check(device, call.but(x=(4 * call.operands["x"]).astype(np.int8)))


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    call = mlp_call((70,), NARROW)
    check(device, call, layouts=dict.fromkeys([*call.arrays, "out"], layout))


@pytest.mark.full
@pytest.mark.parametrize("shape", [(1, 56), (70, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("layout", ["padded", "stepped"])
def test_a_residual_broadcasts(device, shape, layout):
    call = mlp_call((70,), NARROW)
    check(device, call.but(residual=call.operands["residual"][: shape[0], : shape[1]]), layouts={"residual": layout})


def test_the_result_can_replace_x_which_is_the_residual_too(device):
    call = mlp_call((250,), (56, 136, 56))
    call = call.but(residual=call.operands["x"])
    x = nbkern.to_device(call.operands["x"])
    in_place = call.moved(nbkern.to_device).but(x=x, residual=x, out=x)
    assert kernels_of(in_place.explain()) == [FUSED]
    call.assert_gives(nbkern.to_host(in_place.run()))


@pytest.mark.full
@pytest.mark.parametrize("overlapped", ["x", "residual", "weight0"])
def test_any_other_overlap_goes_through_scratch(device, overlapped):
    """The first two lie some rows before the result, so it would reach rows that a later tile reads."""
    call = mlp_call((600,), (56, 600, 56))
    shift = 0 if overlapped == "weight0" else 300
    both = nbkern.to_device(np.pad(call.operands[overlapped], ((0, shift), (0, 0))))
    placed = call.moved(nbkern.to_device).but(**{overlapped: both[:600]}, out=both[shift:])
    assert kernels_of(placed.explain()) == [FUSED, "repack"]
    call.assert_gives(nbkern.to_host(placed.run()))


@pytest.mark.parametrize(
    ("activation", "hidden"), [("relu", 8), full("relu", 70), *(full("sigmoid", it) for it in (1, 7, 65, 127))]
)
def test_nothing_beyond_the_hidden_width_reaches_the_result(device, activation, hidden):
    """There, an infinite input meets weights that were never loaded. Within it, the activation gives 0."""
    call = mlp_call((70,), (40, hidden, 56), activation=activation)
    huge, weight0 = call.operands["x"].copy(), call.operands["weight0"].copy()
    huge[::3, 5], weight0[:, 5] = -1e30, 1
    infinite = np.where(huge < -1e29, bfloat16(-np.inf), huge)
    _, got = check(device, call.but(x=huge, weight0=weight0))
    np.testing.assert_array_equal(call.run(x=infinite, weight0=weight0), got)
    assert FUSED in kernels_of(call.explain())


def test_a_nan_stays_in_its_row(device):
    call = mlp_call((200,), NARROW)
    x = call.operands["x"].copy()
    x[77, 39] = np.nan
    _, got = check(device, call.but(x=x))
    assert np.flatnonzero(np.isnan(got).any(1)).tolist() == [77]


@pytest.mark.full
@pytest.mark.parametrize("widths", [NARROW, (40, 640, 56), WIDE], ids=str)
def test_any_order_of_events_gives_the_same_bits(device, widths):
    results = set()
    for seed in range(3):
        with nbkern.options(seed=seed):
            results.add(check(device, mlp_call((400,), widths))[1].tobytes())
    assert len(results) == 1


@pytest.mark.full
@pytest.mark.parametrize("widths", [NARROW, WIDE], ids=str)
def test_a_debugging_build(device, widths):
    with nbkern.options(debug=True):
        check(device, mlp_call((400,), widths))


@pytest.mark.full
def test_a_captured_step_replays_on_new_values(device):
    first, second = (mlp_call((200,), NARROW, seed=seed) for seed in (1, 2))
    placed = first.moved(nbkern.to_device)
    graph = nbkern.capture(placed.run)
    for name, values in second.arrays.items():
        placed.operands[name][...] = values
    second.assert_gives(nbkern.to_host(graph()))


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(64, 256, 64), (128, 200, 120), (256, 256, 256), (72, 1000, 200)], ids=str)
def test_many_waves_on_a_whole_card(device, widths):
    if nbkern.explain(nbkern.matmul, *[np.ones((256, 256), bfloat16)] * 2).path != "sm90":
        pytest.skip("the fused kernel needs Hopper")
    with nbkern.options(sms=None):
        check(device, mlp_call((80_001,), widths))


def large_call(widths, dtype="bfloat16", added=None, **keywords):
    """`added` is the type of the biases and the residual, if there are any."""
    (inputs, hidden, outputs), rows = widths, 500_000
    matrices = (unfilled(shape, dtype) for shape in ((rows, inputs), (hidden, inputs), (outputs, hidden)))
    shapes = {"bias0": (hidden,), "bias1": (outputs,), "residual": (rows, outputs)} if added else {}
    return nbkern.mlp(*matrices, **{name: unfilled(shape, added) for name, shape in shapes.items()}, **keywords)


@pytest.mark.parametrize(
    ("widths", "keywords"),
    [
        (WIDE, {"added": "bfloat16"}),
        *(full((i, 256, o), {"added": "bfloat16"}) for i in PADDED for o in PADDED),
        *(full((n, 256, n), {"activation": it}) for n in (128, 256) for it in ("relu", "gelu")),
        *(full((n, 256, n), {"added": "float32", "activation": "silu"}) for n in (128, 256)),
        *(full((n, 255, n - 1), {"dtype": "float16", "added": "float16", "activation": "gelu"}) for n in (128, 256)),
    ],
    ids=str,
)
def test_ptxas_finds_nothing_to_slow_it(widths, keywords):
    with nbkern.options(sms=None):
        assert_compiles_cleanly(H100, lambda: large_call(widths, **keywords))
        assert FUSED in kernels_of(compiled_for(H100, lambda: large_call(widths, **keywords))[0])
