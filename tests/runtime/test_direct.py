import numpy as np
import pytest
from numba import cuda
from support import direct
from support.arrays import Guarded, place_of
from support.checking import assert_product
from support.products import random_matrices

import nbkern
from nbkern.compiler import Kernel, Parameter, bind
from nbkern.errors import KernelFault
from nbkern.plan import dtypes, hang
from nbkern.plan.block import BlockPlan
from nbkern.plan.image import POINTER, KernelSpec
from nbkern.plan.program import Pointer, TensorMap
from nbkern.tile.block import PlannedBlock

THREADS = 32


def build_count():
    block, store = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=1)), bind("memory").store_global

    def count(target, first, length):
        block.enter()
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        store(target + 4 * index, first + index, index < length, type="b32")

    numbers = {"first": Parameter(dtypes.int32), "length": Parameter(dtypes.int32)}
    return Kernel(count, block.plan, {"target": Parameter(POINTER), **numbers})


COUNT = KernelSpec(build_count)


def test_a_kernel_gets_its_pointers_and_numbers(device):
    for first in (-5, 1000):
        out = Guarded((50,), "int32", "offset")
        direct.launch(COUNT, 2, target=out.array, first=first, length=50)
        assert place_of(out.array) == device
        np.testing.assert_array_equal(out.read(), np.arange(first, first + 50))


def test_bad_arguments_launch_nothing(device):
    out = Guarded((50,), "int32")
    with pytest.raises(ValueError, match="first has type int32"):
        direct.launch(COUNT, 2, target=out.array, first=2**31, length=50)
    with pytest.raises(TypeError, match="length was given no value"):
        direct.launch(COUNT, 2, target=out.array, first=0)
    with pytest.raises(TypeError, match="target takes an array"):
        direct.launch(COUNT, 2, target=np.zeros(50, np.int32), first=0, length=50)
    out.assert_untouched()


def test_a_tensor_map_follows_its_array(device, monkeypatch):
    launches = []
    monkeypatch.setattr(direct, "load", lambda given, *_: launches.extend(given) or [lambda *_: None])
    array = nbkern.to_device(np.zeros((3, 20, 72), np.float16))[:, :, 8:]
    direct.launch(COUNT, 1, target=array, tiles={"map": direct.TensorMapOf(array, (1, 8, 64), 128)})
    expected = TensorMap(Pointer(1), dtypes.float16, (64, 20, 3), (144, 2880), (64, 8, 1), 128)
    assert launches[0].arguments == {"target": Pointer(0), "tiles.map": expected}
    for view, box in ((array.mT, (1, 8, 8)), (array[..., 1:], (1, 8, 8)), (array[::-1], (1, 8, 8)), (array, (8, 8))):
        with pytest.raises(ValueError, match=r"^map has"):
            direct.launch(COUNT, 1, map=direct.TensorMapOf(view, box))


def test_debug_reads_a_report_after_every_call(device, monkeypatch):
    values = random_matrices()
    a, b = map(nbkern.to_device, values)
    with nbkern.options(debug=True):
        assert_product(nbkern.to_host(a @ b), *values)
        with monkeypatch.context() as patch:
            patch.setattr(hang, "describe", lambda report, image: f"{report.count(0)} zeros")
            with pytest.raises(KernelFault, match=f"^{hang.REPORT_BYTES} zeros"):
                a @ b
        assert_product(nbkern.to_host(a @ b), *values)
