"""A compile gives the same text in every process, and leaves NumPy and Numba as it found them."""

import re

from support.processes import run_script

SCRIPT = """
    import numpy as np
    from numba import cuda, types
    from numba.cuda import dispatcher
    from nbkern.compiler import compile_kernel
    from nbkern.kernels.repack import strided as repack
    from nbkern.kernels.gemm import portable
    from nbkern.plan.dtypes import float32
    from nbkern.kernels.gemm.plan import Load
    from nbkern.kernels.gemm.plan.portable import PortableGemm
    from nbkern.kernels.repack.plan import Repack
    from nbkern.plan.schedule import Tiling
    from nbkern.plan.strided import StridedAccess

    def plain(x, i):
        return x * 0.5, i + 1

    names, current_device = set(vars(np)), dispatcher.get_current_device
    if {after_others}:
        compile_kernel(repack.build(Repack(StridedAccess(float32), StridedAccess(float32), False)), "sm_80")
        _, result = cuda.compile_ptx(plain, (types.float32, types.int32), device=True, abi="numba", cc=(8, 0))
        assert tuple(result) == (types.float64, types.int64), result
    plan = PortableGemm(Load(float32, "row"), Load(float32, "row"), float32, Tiling(64, 64, 8), 2, False)
    print(compile_kernel(portable.build(plan), "sm_90a").ptx)
    assert dispatcher.get_current_device is current_device
    assert ("row_stack" in vars(np)) == ("row_stack" in names)
"""


def test_ptx_depends_on_neither_the_process_nor_the_machine():
    first = run_script(SCRIPT.format(after_others=False), PYTHONHASHSEED="1")
    assert first == run_script(SCRIPT.format(after_others=True), PYTHONHASHSEED="2")
    files = re.findall(r'\.file\s+\d+ "(.*?)"', first)
    assert "nbkern/kernels/gemm/portable.py" in files
    assert not [file for file in files if file.startswith("/")]
