"""Imports run one way, and heavy packages are imported only by those that need them."""

import ast
import functools
import importlib.util
import re
import subprocess
import sys

import pytest
from support.processes import run_script

import nbkern
from nbkern import sources, tile
from nbkern.tile import experimental

SHARED = {"errors", "fast", "plan", "sources", "toolchain"}
MAY_IMPORT = {
    **{name: set() for name in SHARED},
    "compiler": set(),
    "tile": {"compiler"},
    "kernels": {"tile"},
    "emulator": set(),
    "runtime": {"emulator"},
    "launch": {"runtime", "emulator"},
    "ops": {"launch", "runtime"},
    "__init__": {"ops", "launch", "runtime"},
    "experimental": {"ops", "launch"},
    "cli": {"__init__", "launch", "runtime"},
    "__main__": {"cli"},
    "pictures": {"__init__", "emulator", "tile"},
    "torch": {"__init__", "ops", "runtime"},
}
# Made inside a function: on a cache miss, and for a DeviceArray's operators.
LATE_IMPORTS = {("nbkern.launch.cache.__init__", "compiler"), ("nbkern.runtime.arithmetic", "ops")}
FRAMEWORKS = {"torch", "cupy", "jax"}
HEAVY = {*FRAMEWORKS, "numba", "numba_cuda", "llvmlite", "ml_dtypes", "cuda", "tqdm", "matplotlib"}
MODULES = {
    ".".join(path.relative_to(sources.PACKAGE.parent).with_suffix("").parts): path
    for path in sorted(sources.PACKAGE.rglob("*.py"))
}


@functools.cache
def import_statements(module):
    nodes = ast.walk(ast.parse(MODULES[module].read_text()))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def imports(module):
    for node in import_statements(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def layer(name):
    if is_kernels_plan(name):
        return "plan"
    part = [*name.split("."), ""][1]
    return part if part in MAY_IMPORT else "__init__"


def is_kernels_plan(name):
    """A kernel's own half on the host, which whoever writes a kernel writes too. It is part of the layer `plan`."""
    return bool(re.match(r"nbkern\.(kernels(\.\w+)+?\.(\w+_)?plan|plan\.(fusion|packing))\b", name))


def own_imports():
    return [(module, name) for module in MODULES for name in imports(module) if name.split(".")[0] == "nbkern"]


def test_every_part_has_a_place_in_the_order():
    assert {module.split(".")[1] for module in MODULES} == set(MAY_IMPORT)


def test_imports_run_one_way():
    assert not [
        (module, name)
        for module, name in own_imports()
        if layer(name) not in {layer(module), *SHARED, *MAY_IMPORT[layer(module)]}
        and (module, layer(name)) not in LATE_IMPORTS
    ]


def test_what_the_digest_leaves_out_cannot_reach_a_kernel():
    assert not [
        (module, name)
        for module, name in own_imports()
        if layer(module) not in {"__init__", *sources.HOST_ONLY} and layer(name) in {"__init__", *sources.HOST_ONLY}
    ]


def test_the_built_in_kernels_import_only_what_users_can():
    exported = {f"{module.__name__}.{name}" for module in (tile, experimental) for name in module.__all__}
    exported |= {"nbkern.fast", "nbkern.tile"}
    used = {name for module, name in own_imports() if layer(module) == "kernels" and layer(name) != "kernels"}
    assert not {name for name in used - exported if not is_kernels_plan(name)}
    assert not set(tile.__all__) & set(experimental.__all__)


def test_kernel_families_do_not_import_each_other():
    families = {path.name for path in (sources.PACKAGE / "kernels").iterdir() if path.is_dir()}
    pairs = [pair for pair in own_imports() if pair[1].startswith("nbkern.kernels.") and layer(pair[0]) == "kernels"]
    assert not [(module, name) for module, name in pairs if name.split(".")[2] in families - {module.split(".")[2]}]


@pytest.mark.parametrize(
    ("prefix", "layers"),
    [
        ("llvmlite", {"compiler", "emulator"}),
        ("numba.cuda.extending", {"compiler"}),
        ("numba.cuda.core", {"compiler"}),
    ],
)
def test_only_the_compiler_extends_numba(prefix, layers):
    assert {layer(module) for module in MODULES for name in imports(module) if name.startswith(prefix)} <= layers


def test_importing_the_package_imports_nothing_heavy():
    script = "import sys; before = set(sys.modules); import nbkern; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=sources.PACKAGE.parent, text=True).split()
    assert "nbkern.ops.gemm" in loaded and "nbkern.ops.attention" not in loaded
    assert not {name.split(".")[0] for name in loaded} & HEAVY
    modules = [name for name in loaded if name in MODULES]  # a family's package is empty, and holds its plans
    assert not {layer(name) for name in modules} & {"compiler", "tile", "kernels"}


def test_threads_import_one_family_at_a_time():
    script = """
        import importlib, threading, time, nbkern
        from concurrent.futures import ThreadPoolExecutor

        alone, import_module = threading.RLock(), importlib.import_module

        def slowly(name):
            assert alone.acquire(blocking=False)
            time.sleep(0.01)
            module = import_module(name)
            alone.release()
            return module

        importlib.import_module = slowly
        print(len([*ThreadPoolExecutor(8).map(lambda name: getattr(nbkern, name), nbkern._FAMILIES)]))
    """
    assert int(run_script(script)) == len(nbkern._FAMILIES)


def test_every_export_is_there_from_the_start():
    script = """
        import nbkern
        assert {*nbkern.__all__} <= {*dir(nbkern)} and not hasattr(nbkern, "attend")
        from nbkern import *
        print(*(globals()[name].__name__ for name in nbkern._FAMILIES))
    """
    assert run_script(script).split() == list(nbkern._FAMILIES)
