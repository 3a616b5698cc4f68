import importlib
import re
from pathlib import Path

from support.kernels import ptx_of

from nbkern import sources
from nbkern.compiler.binder import bind, routines_of


def test_every_routine_is_in_a_kernel_of_this_folder():
    modules = [importlib.import_module(f"routines.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")]
    ptx = "".join(ptx_of(kernel) for module in modules for kernel in getattr(module, "KERNELS", ()))
    files = [bind(path.stem) for path in sources.ptx_folder().glob("*.ptx")]
    shipped = {routine.title for file in files for routine in routines_of(file).values()}
    assert set(re.findall(r"// (\w+\.ptx: \w+)", ptx)) - {"access.ptx: load", "access.ptx: store"} == shipped
