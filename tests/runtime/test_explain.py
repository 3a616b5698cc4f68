import numpy as np
import pytest
from cuda.bindings import driver as cu
from support.arrays import Guarded
from support.checking import assert_product
from support.products import random_matrices

import nbkern
from nbkern.launch import cache
from nbkern.runtime.devices import open_gpu
from nbkern.runtime.driver import check


def test_the_report_describes_the_call_and_nothing_runs(device, forbid_device_work):
    a, b = random_matrices(k=37)
    second, out = nbkern.to_device(b), Guarded((24, 16), "float32")
    forbid_device_work()
    report = nbkern.explain(nbkern.matmul, a, second, out=out.array)
    out.assert_untouched()
    assert (report.operation, report.device, report.path) == ("matmul", device, "sm90")
    assert report.uploads == {"a": a.nbytes}
    assert report.result.shape == (24, 16) and report.scratch and report.reasons and report.config
    assert len(report.launches) > 1 and "wgmma" in report.ptx
    for launch in report.launches:
        assert f".entry {launch.kernel}" in launch.ptx
        assert launch.blocks >= 1 and 0 < launch.registers <= 255 and 0 < launch.occupancy.fraction <= 1
        assert launch.purpose in str(report) and f"{launch.registers} registers" in str(report)
    assert len(str(report).splitlines()) < 30


def test_a_known_call_is_not_run_either_and_runs_again_after(device):
    values = random_matrices()
    (a, b), first, second = map(nbkern.to_device, values), Guarded((24, 16), "float16"), Guarded((24, 16), "float16")
    nbkern.matmul(a, b, first.array)
    nbkern.explain(nbkern.matmul, a, b, second.array)
    second.assert_untouched()
    nbkern.matmul(a, b, second.array)
    assert_product(second.read(), *values)


def test_work_beyond_the_emulator_can_be_explained():
    huge = np.broadcast_to(np.zeros((8192, 8192), np.float16), (1000, 8192, 8192))
    with nbkern.options(device="emulator", card="H100"):
        report = nbkern.explain(nbkern.matmul, huge, huge)
    assert report.uploads == {"a": 2**27, "b": 2**27}
    assert "H100 with 132 SMs" in report.device_name and report.result.shape == huge.shape


def test_mistakes_are_reported(device):
    a, b = random_matrices()
    with pytest.raises(ValueError, match="39"):
        nbkern.explain(nbkern.matmul, a, b[1:])
    with pytest.raises(TypeError, match="calls no operation"):
        nbkern.explain(np.matmul, a, b)
    with pytest.raises(TypeError, match="with no call"):
        nbkern.explain(a)


@pytest.mark.gpu
def test_registers_and_occupancy_are_the_drivers(device, monkeypatch):
    images, get_image, gpu = [], cache.get_image, open_gpu()
    monkeypatch.setattr(cache, "get_image", lambda *args: images.append(get_image(*args)) or images[-1])
    report = nbkern.explain(nbkern.matmul, *random_matrices(k=37))
    with gpu.current():
        for launch, image in zip(report.launches, images, strict=True):
            function = gpu.function(image)
            blocks = check(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, image.threads, image.shared_bytes))
            registers = check(cu.cuFuncGetAttribute(cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function))
            assert (launch.occupancy.blocks_per_sm, launch.registers) == (blocks, registers)
