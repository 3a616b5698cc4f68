"""The cache under real kernels, each call in a process of its own."""

import shutil

from nbkern import sources

CALL = """
    import hashlib, sys
    import numpy as np
    import nbkern

    a = np.ones((128, 128), np.float16)
    with nbkern.options(device="emulator"):
        ptx = nbkern.explain(nbkern.matmul, a, a).ptx
    assert "wgmma" in ptx
    compiling = {"numba", "llvmlite", "nbkern.compiler", "nbkern.tile", "nbkern.kernels.gemm.sm90"} & set(sys.modules)
    print(nbkern.__file__, "compiled" if compiling else "hit", hashlib.sha256(ptx.encode()).hexdigest(), sep="\\n")
"""


def test_a_hit_imports_no_compiler_even_in_another_copy_of_the_package(python, output_of, tmp_path):
    copy = shutil.copytree(sources.PACKAGE, tmp_path / "site" / "nbkern")
    shutil.copytree(sources.ptx_folder(), copy / "ptx", dirs_exist_ok=True)

    _, outcome, ptx = output_of(python(CALL)).splitlines()
    assert outcome == "compiled"
    in_copy = {"PYTHONPATH": str(copy.parent)}
    assert output_of(python(CALL, **in_copy)).splitlines() == [str(copy / "__init__.py"), "hit", ptx]

    with next((copy / "ptx").glob("*.ptx")).open("a") as routines:
        routines.write("// an edit\n")
    assert output_of(python(CALL, **in_copy)).splitlines()[1] == "compiled"
