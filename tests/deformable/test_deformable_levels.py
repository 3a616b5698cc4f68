"""`spatial_shapes` in each of its forms. Sizes are never compiled in, and bad ones on the device do no harm."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.deformable import (
    BACKWARD,
    GATHER,
    LEVELS,
    PORTABLE_BACKWARD,
    assert_results,
    check,
    each_kind,
    operands_of,
    random_problem,
    ways,
)
from support.marks import full

import nbkern
from nbkern.launch import cache

HOST_FORMS = {
    "lists": lambda levels: [list(level) for level in levels],
    "NumPy integers": lambda levels: [tuple(level) for level in np.array(levels)],
    "int32": np.int32,
    "int64, by columns": np.asfortranarray,
    "byte-swapped": lambda levels: np.array(levels, ">i4"),
    "tensor": lambda levels: pytest.importorskip("torch").tensor(levels),
}
SAME_LENGTH = [((6, 4), (3, 2)), ((4, 6), (2, 3)), ((1, 2), (4, 7)), ((0, 9), (5, 6))]


@each_kind
@pytest.mark.parametrize("form", [form if form == "int32" else full(form) for form in HOST_FORMS])
def test_on_the_host(device, way, form):
    check(device, way, random_problem(1, 5), levels=HOST_FORMS[form](LEVELS))


@ways(GATHER, if_full=[BACKWARD])
@pytest.mark.parametrize("dtype", ["uint8", "int16", ">i2", "uint64"])
def test_many_on_the_host_in_any_integer_type(device, way, dtype):
    problem = random_problem(1, 5, 1, levels=[(1 + at % 3, 1 + at % 2) for at in range(9)], points=1)
    check(device, way, problem, levels=np.array(problem.levels, dtype))


@ways(GATHER, BACKWARD, if_full=[PORTABLE_BACKWARD])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("layout", ["contiguous", *map(full, ("transposed", "reversed", "misaligned", "byte_swapped"))])
def test_on_the_device(device, way, dtype, layout):
    problem = random_problem(1, 5, levels=(*LEVELS, (0, 4), (3, 1)))
    levels = Guarded.holding(np.array(problem.levels, dtype), layout)
    check(device, way, problem, levels=levels.array)
    levels.assert_untouched()


@each_kind
@pytest.mark.parametrize("form", [list, full(np.array)], ids=["list", "array"])
def test_a_repeated_call_sees_that_they_have_changed(device, way, form):
    levels = form(SAME_LENGTH[0])
    for changed in SAME_LENGTH:
        levels[:], problem = changed, random_problem(1, 5, 1, levels=changed)
        value, _, *others = operands_of(problem, nbkern.to_device)
        for _ in range(2):
            assert_results([nbkern.to_host(result) for result in way.call(value, levels, *others)], problem)


@each_kind
def test_new_sizes_compile_nothing(device, way, monkeypatch):
    asked, get_image = [], cache.get_image
    monkeypatch.setattr(cache, "get_image", lambda spec, *rest: asked.append(spec) or get_image(spec, *rest))
    check(device, way, random_problem(1, levels=LEVELS[:1]))
    known, asked[:] = asked.copy(), []
    check(device, way, random_problem(1, None, 1, levels=[(7, 5), (4, 3)], points=4))
    check(device, way, random_problem(2, 2, 1, levels=[(41, 53), (1, 2), (3, 3), (8, 2), (2, 2)], points=3))
    assert asked and all(spec in known for spec in asked)


@ways(GATHER, BACKWARD, if_full=[PORTABLE_BACKWARD])
@pytest.mark.parametrize(
    ("dtype", "levels"),
    [
        (np.int32, [(9, 11), (5, 6), (2, 4)]),
        (np.int32, [(900, 1100), (5, 6), (2, 3)]),
        (np.int32, [(2, 2), (2, 2), (2, 2)]),
        (np.int32, [(-9, 11), (5, 6), (2, 3)]),
        (np.int32, [(-9, -11), (5, -6), (6, 11)]),
        (np.int32, [(2**16, 2**16), (9, 11), (6, 6)]),  # adds up, in 32 bits
        (np.int32, [(2**15, 2**16), (5, 6), (2**15, 2**16)]),
        (np.int32, [(2**31 - 1, 2**31 - 1), (-(2**31), 1), (1, 2**31 - 1)]),
        (np.int64, [(2**32 + 9, 11), (5, 2**32 + 6), (2, 3)]),
        (np.int64, [(2**32, 2**32), (9, 11), (6, 6)]),  # adds up, in 64 bits
        (np.int64, [(2**63 - 1, 2), (-(2**63), -1), (2**31, 1)]),
    ],
)
def test_bad_ones_on_the_device_stay_inside_the_operands(device, way, dtype, levels):
    """The emulator faults on any access outside an allocation, and these operands have no guard bands to absorb one."""
    problem = random_problem(1, 12, 1)
    problem.locations[:, :4] = np.reshape([(0, 0), (0, 1), (1, 0), (1, 1)], (4, 1, 1, 1, 2))
    value, _, *others = operands_of(problem, nbkern.to_device)
    out = Guarded(problem.grad_out.shape, np.float16)
    operands = value, nbkern.to_device(np.array(levels, dtype)), *others
    way.explain(device, *operands)
    way.call(*operands, **({"out": out.array} if way.algorithm else {}))
    out.read()
    originals = problem.value, problem.locations, problem.weights, problem.grad_out
    for there, original in zip((value, *others), originals, strict=True):
        np.testing.assert_array_equal(nbkern.to_host(there), original)


@ways(GATHER, BACKWARD)
@pytest.mark.parametrize("misfit", [(13, 1), (1, 2**40), (4, 4), (-3, -4)], ids=str)
def test_a_level_on_the_device_that_does_not_fit_is_empty(device, way, misfit):
    problem = random_problem(1, 5, 1, levels=[(0, 0), (3, 4)])
    check(device, way, problem, levels=nbkern.to_device(np.int64([misfit, (3, 4)])))
