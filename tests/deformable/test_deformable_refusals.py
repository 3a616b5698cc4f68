"""Bad calls get an error that names the argument, and change nothing. Where "tma" is refused, "auto" gathers."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import bfloat16
from support.deformable import assert_results, each_kind, operands_of, random_problem, unread_operands
from support.marks import full

import nbkern

SAMPLES = (2, 5, 3, 2, 4)
GOOD = {
    "value": np.zeros((2, 26, 3, 8), np.float16),
    "spatial_shapes": [(4, 5), (2, 3)],
    "sampling_locations": np.zeros((*SAMPLES, 2), np.float32),
    "attention_weights": np.zeros(SAMPLES, np.float16),
}
RESULT = (2, 5, 24)


def as_types(*dtypes):
    names = ("value", "sampling_locations", "attention_weights")
    return {name: GOOD[name].astype(dtype) for name, dtype in zip(names, dtypes, strict=True)}


def with_shape(name, *shape):
    return {name: np.zeros(shape, GOOD[name].dtype)}


def in_one_row(points_per_level):
    locations, weights = with_shape("sampling_locations", 2, 5, 3, 8, 2), with_shape("attention_weights", 2, 5, 3, 8)
    return locations | weights | {"points_per_level": points_per_level}


BAD_OPERANDS = [
    (in_one_row(None), ValueError, "sampling_locations has shape .*no points_per_level"),
    ({"points_per_level": [4, 4]}, ValueError, r"points_per_level \[4, 4\], it must be \(2, queries, 3, 8, 2\)"),
    (in_one_row([3, 4]), ValueError, r"points_per_level \[3, 4\], it must be \(2, queries, 3, 7, 2\)"),
    (in_one_row([3, 5]) | with_shape("attention_weights", *SAMPLES), ValueError, "attention_weights has shape"),
    *((in_one_row(it), ValueError, "spatial_shapes.*points_per_level") for it in ([8], [3, 4, 1], [0, 1] * 8)),
    *((in_one_row(it), TypeError, "points_per_level is") for it in ([3.0, 5.0], np.float32([3, 5]), [[3], [5]], "35")),
    *((in_one_row(it), ValueError, "points_per_level is") for it in ([9, -1], [2**32 + 3, 5], [2**70, 8 - 2**70])),
    *((in_one_row(it), ValueError, "points_per_level has shape") for it in (4, np.int32([[3, 5]]))),
    (as_types(np.int32, np.float32, np.float32), TypeError, "value has dtype int32"),
    (as_types(np.complex64, np.float32, np.float32), TypeError, "value has dtype complex64"),
    (as_types(np.float16, np.float64, np.float16), TypeError, "sampling_locations has dtype float64.*float32"),
    (as_types(np.float16, bfloat16, np.float16), TypeError, "sampling_locations has dtype bfloat16"),
    (as_types(np.float16, np.int32, np.float16), TypeError, "sampling_locations has dtype int32"),
    (as_types(np.float16, np.float32, np.float64), TypeError, "attention_weights has dtype float64"),
    (as_types(np.float32, np.float32, np.float16), TypeError, "attention_weights has dtype float16"),
    (as_types(np.float64, np.float32, np.float64), TypeError, "sampling_locations has dtype float32"),
    ({"value": None}, TypeError, "value is a NoneType"),
    (with_shape("value", 2, 26, 24), ValueError, r"value has shape \(2, 26, 24\)"),
    (with_shape("value", 3, 26, 3, 8), ValueError, "sampling_locations"),
    (with_shape("value", 2, 26, 1, 24), ValueError, "sampling_locations"),
    (with_shape("value", 2, 27, 3, 8), ValueError, "spatial_shapes.*26.*27"),
    (with_shape("sampling_locations", *SAMPLES), ValueError, "sampling_locations has shape"),
    (with_shape("sampling_locations", *SAMPLES, 3), ValueError, "sampling_locations has shape"),
    (with_shape("attention_weights", 2, 5, 3, 8), ValueError, "attention_weights has shape"),
    (with_shape("attention_weights", 2, 5, 3, 4, 2), ValueError, "attention_weights has shape"),
    (with_shape("attention_weights", 2, 6, 3, 2, 4), ValueError, "attention_weights has shape"),
    ({"spatial_shapes": None}, TypeError, "spatial_shapes"),
    ({"spatial_shapes": [(4.0, 5.0), (2.0, 3.0)]}, TypeError, "spatial_shapes"),
    ({"spatial_shapes": np.float32([(4, 5), (2, 3)])}, TypeError, "spatial_shapes"),
    *(
        ({"spatial_shapes": levels}, ValueError, "spatial_shapes")
        for levels in (
            [(2, 13)],  # adds up, but the samples have two levels
            [4, 5, 2, 3],
            [(4, 5, 1), (2, 3, 1)],
            [(4, 5), (6,)],
            [(4, 5), (2, 4)],
            [(4, 5), (2, 2)],
            [(-4, -5), (2, 3)],
            [(4, 8), (-2, 3)],
            [(2, 13), (0, -1)],
            np.int32([(2**16, 2**16), (2, 13)]),  # adds up, in 32 bits
            np.int64([(2**32, 2**32), (2, 13)]),
        )
    ),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *BAD_OPERANDS,
        *(({"algorithm": it}, ValueError, "algorithm is .*'gather'") for it in ("TMA", None, ["tma"])),
        *(({"algorithm": "tma", "stages": it}, ValueError, "stages is") for it in (0, 5, -1, 2.0, True, "2")),
        ({"algorithm": "gather", "stages": 2}, ValueError, "stages"),
        ({"out": np.zeros(RESULT, np.float32)}, TypeError, "out has dtype float32"),
        ({"out": np.zeros((2, 5, 3, 8), np.float16)}, ValueError, r"out has shape .*\(2, 5, 24\)"),
    ],
)
def test_forward(nothing_is_loaded, changes, error, message):
    out = Guarded(RESULT, np.float16)
    with pytest.raises(error, match=message):
        nbkern.deformable_attention(**GOOD | {"out": out.array} | changes)
    out.assert_untouched()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *BAD_OPERANDS,
        ({"grad_out": np.zeros(RESULT, np.float32)}, TypeError, "grad_out has dtype float32"),
        ({"grad_out": np.zeros((2, 6, 24), np.float16)}, ValueError, r"grad_out has shape .*\(2, 5, 24\)"),
        ({"grad_out": np.zeros((2, 5, 3, 8), np.float16)}, ValueError, "grad_out has shape"),
    ],
)
def test_backward(nothing_is_loaded, changes, error, message):
    with pytest.raises(error, match=message):
        nbkern.deformable_attention_backward(**GOOD | {"grad_out": np.zeros(RESULT, np.float16)} | changes)


@pytest.mark.parametrize(
    ("levels", "error"), [(np.float32([(4, 5), (2, 3)]), TypeError), (np.int32([4, 5, 2, 3]), ValueError)]
)
def test_the_form_of_device_shapes_is_checked(nothing_is_loaded, levels, error):
    with pytest.raises(error, match="spatial_shapes"):
        nbkern.deformable_attention(**GOOD | {"spatial_shapes": nbkern.to_device(levels)})


def test_counts_of_points_on_the_device(nothing_is_loaded):
    with pytest.raises(TypeError, match="points_per_level is on the device"):
        nbkern.deformable_attention(**GOOD | in_one_row(nbkern.to_device(np.int32([3, 5]))))


@each_kind
def test_more_tiles_than_32_bits_can_count(nothing_is_loaded, way):
    with pytest.raises(ValueError, match="split the call"):
        way.call(*unread_operands(2**28, 1, 9, 32))


def test_a_tensor_that_requires_gradients(nothing_is_loaded):
    value = pytest.importorskip("torch").from_numpy(GOOD["value"]).requires_grad_()
    with pytest.raises(ValueError, match=r"value.*grad.*nbkern\.torch"):
        nbkern.deformable_attention(**GOOD | {"value": value})


def test_host_shapes_are_checked_on_every_call(device):
    value, levels, locations, weights, _ = operands_of(random_problem(), nbkern.to_device)
    levels = np.array(levels)
    for _ in range(2):
        nbkern.deformable_attention(value, levels, locations, weights)
    levels[0, 0] += 1
    with pytest.raises(ValueError, match="spatial_shapes"):
        nbkern.deformable_attention(value, levels, locations, weights)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"dtypes": np.float64, "channels": 3}, {}, "float64"),
        full({"dtypes": np.float64}, {}, "float64"),
        full({"channels": 12}, {}, "16"),
        ({"levels": [(2, 3)] * 9}, {}, "levels"),
        ({}, {}, "spatial_shapes"),
        ({}, {"arch": "sm80"}, "arch"),
        ({}, {"arch": "portable"}, "arch"),
        full({}, {"device": "emulator", "card": "A100"}, "A100|Hopper"),
    ],
    ids=str,
)
def test_where_tma_cannot_serve(device, sizes, options, reason):
    problem = random_problem(1, 5, 1, **sizes)
    *operands, _ = operands_of(problem)
    if reason == "spatial_shapes":
        operands[1] = nbkern.to_device(np.int32(problem.levels))
    with nbkern.options(**options):
        with pytest.raises(ValueError, match=f"tma.*({reason})"):
            nbkern.deformable_attention(*operands, algorithm="tma")
        for stages in (None, 3):
            report = nbkern.explain(nbkern.deformable_attention, *operands, stages=stages)
            assert (report.path, report.config.algorithm, report.config.stages) == ("portable", "gather", None)
        assert_results([nbkern.to_host(nbkern.deformable_attention(*operands))], problem)
