"""`linear_backward`, whose weight gradient's kernel also adds up the bias's."""

from dataclasses import replace

import numpy as np
import pytest
from support.arrays import Guarded, place_of
from support.cards import CARDS, assert_compiles_cleanly, unfilled
from support.checking import assert_linear_gradients, bfloat16, kernels_of, random_array
from support.fusion import AMPERE, COOPERATIVE, DOUBLE, HOPPER, NARROW, PING_PONG, PORTABLE, SLICED, SWAPPED, ways
from support.marks import full

import nbkern
from nbkern.launch.packing import flatten
from nbkern.ops.layers import gradients
from nbkern.plan import dtypes
from nbkern.plan.card import H100
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer, Request


def drawn(leading, outputs, inputs, dtype=np.float16):
    rng = np.random.default_rng(0)
    return [random_array(rng, it, dtype) for it in ((*leading, outputs), (*leading, inputs), (outputs, inputs))]


def check(device, arrays, layouts=("padded",) * 3, **keywords):
    held = [Guarded.holding(array, layout) for array, layout in zip(arrays, layouts, strict=True)]
    out = Guarded(arrays[1].shape, keywords.get("dtype", arrays[1].dtype))
    given = [it.array for it in held]
    report = nbkern.explain(nbkern.linear_backward, *given, out=out.array, **keywords)
    grad_x, *others = nbkern.linear_backward(*given, out=out.array, **keywords)
    assert grad_x is out.array and {report.device, *map(place_of, others)} == {device}
    results = out.read(), *map(nbkern.to_host, others)
    assert_linear_gradients(*results, arrays=arrays)
    for it in held:
        it.assert_untouched()
    return report, results


def is_fused(report):
    return any("also adds up grad_out" in reason for reason in report.reasons)


@ways([HOPPER, AMPERE, PORTABLE, COOPERATIVE, PING_PONG, NARROW, SWAPPED, DOUBLE, SLICED], always=(HOPPER, AMPERE))
def test_each_kernel(device, way):
    with nbkern.options(arch=way.path):
        report, _ = check(device, drawn((3, 110), 141, 264, way.dtype), config=way.config)
    assert report.path == way.path
    assert is_fused(report) == (np.dtype(way.dtype).itemsize == 2 and way is not SWAPPED)


@pytest.mark.parametrize("schedule", ["split_k", full("stream_k"), full("cluster_split_k")])
def test_the_bias_has_the_same_bits_however_the_steps_are_shared(device, schedule):
    arrays = drawn((700,), 56, 72)
    shared = replace(HOPPER.config, schedule=schedule, ping_pong=schedule != "cluster_split_k")
    (_, whole), (report, parts) = (check(device, arrays, config=it) for it in (HOPPER.config, shared))
    assert is_fused(report) and report.config.schedule == schedule
    np.testing.assert_array_equal(whole[2], parts[2])


@pytest.mark.full
@pytest.mark.parametrize(("steps", "last"), [(300, "add_totals"), (2561, "reduce")])
def test_the_totals_of_many_steps(device, steps, last):
    config = replace(HOPPER.config, tile=(64, 64, 32))
    report, _ = check(device, drawn((32 * steps - 5,), 37, 40), config=config)
    assert is_fused(report) and last in kernels_of(report)[-1]


@pytest.mark.parametrize("layout", ["reversed", full("transposed"), full("ragged")])
def test_leading_axes_with_any_strides(device, layout):
    report, _ = check(device, drawn((2, 40), 72, 64), (layout,) * 3, config=HOPPER.config)
    assert is_fused(report)


@pytest.mark.parametrize("sizes", [((), 5, 3), ((0,), 5, 3), ((2, 0), 5, 3), ((4,), 0, 3), ((4,), 5, 0)], ids=str)
def test_a_vector_and_empty_axes(device, sizes):
    report, _ = check(device, drawn(*sizes, np.float32))
    assert not is_fused(report)


@pytest.mark.full
@pytest.mark.parametrize("sizes", [((70,), 100, 1), ((1,), 100, 70), ((70,), 1, 100)], ids=str)
def test_axes_of_one(device, sizes):
    check(device, drawn(*sizes))


@pytest.mark.full
def test_a_tile_too_shallow_to_add_up_rows_leaves_that_to_a_pass(device):
    report, _ = check(device, drawn((70,), 72, 64), config=replace(HOPPER.config, tile=(64, 64, 16)))
    assert not is_fused(report)


@pytest.mark.full
def test_the_sums_are_float32_and_each_gradient_has_its_operand_s_type(device):
    grad, x, weight = np.ones((4096, 40), bfloat16), np.ones((4096, 24), bfloat16), np.ones((40, 24), np.float32)
    results = nbkern.linear_backward(grad, x, weight)
    assert [(it.dtype, set(it.ravel())) for it in results] == [(bfloat16, {40}), *[(np.float32, {4096})] * 2]
    _, results = check(device, drawn((70,), 40, 24), dtype=np.float32)
    assert {it.dtype for it in results} == {np.dtype(np.float32)}


def scratch_of(launch, inputs_and_results):
    pointers = (getattr(value, "pointer", value) for _, value in flatten(launch.arguments))
    return {it.buffer for it in pointers if isinstance(it, Pointer) and it.buffer >= inputs_and_results}


@pytest.mark.parametrize(
    ("inputs", "weight_dtype", "wants_x", "is_early"),
    [
        (1024, dtypes.bfloat16, True, True),
        (1024, dtypes.float32, True, True),  # the slices' scratch is free again, but still being read
        (1024, dtypes.bfloat16, False, False),  # the previous kernel is another call's
        (1023, dtypes.bfloat16, True, False),  # the previous kernel repacks x
    ],
    ids=str,
)
def test_the_weight_s_product_starts_early_only_beside_that_of_x(inputs, weight_dtype, wants_x, is_early):
    """The emulator runs one launch after another, so only the plan can show this."""
    grad, x = (Layout.contiguous((8192, it), dtypes.bfloat16) for it in (1024, inputs))
    layouts = grad, x, Layout.contiguous((1024, inputs), weight_dtype)
    keywords = gradients._Keywords(wants_x, True, True, False)
    launches = gradients._plan(
        Request(layouts, None, False, H100, "auto", keywords, ("grad_out", "x", "weight"))
    ).launches
    early = [at for at, it in enumerate(launches) if dict(flatten(it.arguments)).get("prologue.starts_early")]
    assert len(early) == is_early
    for at in early:
        assert not scratch_of(launches[at - 1], 6) & scratch_of(launches[at], 6)


def test_grad_x_may_take_the_place_of_x(device):
    arrays = drawn((70,), 72, 64)
    grad, x, weight = map(nbkern.to_device, arrays)
    results = nbkern.linear_backward(grad, x, weight, out=x, config=HOPPER.config)
    assert_linear_gradients(*map(nbkern.to_host, results), arrays=arrays)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"grad_out has shape \(3, 5\).*\(4, 5\)", {"grad_out": np.ones((3, 5))}),
        (ValueError, r"x has shape \(4, 3\).*\(\.\.\., 2\)", {"weight": np.ones((5, 2))}),
        (ValueError, r"weight has shape \(3,\)", {"weight": np.ones(3)}),
        (TypeError, "x is int64", {"x": np.ones((4, 3), np.int64)}),
        (TypeError, "dtype is float16 but out is float32", {"dtype": np.float16}),
    ],
    ids=["grad_out", "x", "weight", "integers", "two types"],
)
def test_bad_input_is_refused_and_out_is_untouched(device, error, message, changes):
    out = Guarded((4, 3), np.float32)
    given = dict(zip(("grad_out", "x", "weight"), drawn((4,), 5, 3, np.float32), strict=True))
    with pytest.raises(error, match=message):
        nbkern.linear_backward(**given | changes, out=out.array)
    out.assert_untouched()


@pytest.mark.full
@pytest.mark.parametrize("sizes", [(8192, 3072, 768), (8192, 4096, 4096)], ids=str)
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.target)
def test_it_compiles_cleanly_for_each_card(card, sizes):
    rows, outputs, inputs = sizes
    shapes = (rows, outputs), (rows, inputs), (outputs, inputs)
    assert_compiles_cleanly(card, lambda: nbkern.linear_backward(*(unfilled(it, "bfloat16") for it in shapes)))
