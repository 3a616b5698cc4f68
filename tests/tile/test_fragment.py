import math
from dataclasses import replace

import numpy as np
from support import direct
from support.arrays import Guarded
from support.kernels import Array, computes_in_float64, ptx_of, spec_of

from nbkern.compiler import Kernel
from nbkern.plan.block import BlockPlan, RolePlan
from nbkern.plan.dtypes import float32
from nbkern.tile.fragment import Fragment, FragmentLayout

LAYOUT, SHAPE = FragmentLayout(strips=2, warp_columns=16, band_warps=2, bands=2, bands_across=2), (128, 32)


def activation(x):
    gelu = 0.5 * x * (1 + math.erf(x / math.sqrt(2)))
    return max(gelu, 0) + math.tanh(x) ** 2 if x > -1 else x * 0.01


def sign(x):
    return 1.0 if x > 0 else -0.1


def indices(fragment):
    row, column = fragment.origin()
    return [(row + down) * SHAPE[1] + column + across + i for (down, across), _ in fragment.vectors() for i in (0, 1)]


def read(array):
    empty = Fragment.undefined(LAYOUT, float32)
    return replace(empty, registers=tuple(array[index] for index in indices(empty)))


def write(array, fragment):
    for index, value in zip(indices(fragment), fragment.registers, strict=True):
        array.put(index, value)


def mapped(source, target, signs):
    write(target, read(source).map(activation))
    write(signs, read(source).map(sign))


def test_map_reaches_every_element_and_stays_in_float32(device):
    kernel = Kernel(
        mapped, BlockPlan((RolePlan("worker", 8),)), dict.fromkeys(("source", "target", "signs"), Array(float32))
    )
    x, out = np.random.default_rng(0).standard_normal(SHAPE, np.float32) * 2, Guarded(SHAPE, "float32")
    arrays = {"source": Guarded.holding(x), "target": out, "signs": Guarded(SHAPE, "float32")}
    direct.launch(spec_of(kernel), 1, **{name: {"pointer": guarded.array} for name, guarded in arrays.items()})
    np.testing.assert_array_equal(arrays["signs"].read(), np.where(x > 0, 1, -0.1).astype(np.float32))
    np.testing.assert_allclose(out.read(), np.vectorize(activation)(x.astype(np.float64)), rtol=2e-6, atol=1e-7)
    assert not computes_in_float64(ptx_of(kernel))
