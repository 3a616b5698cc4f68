"""The soak and the sanitizers cover what the catalog does."""

import importlib
import inspect
import pkgutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import catalog, replay
from support.processes import environment

import nbkern
from nbkern import ops
from nbkern.launch import entry
from nbkern.runtime.options import overriding

KERNELS = Path(nbkern.__file__).parent / "kernels"


@pytest.fixture(scope="module")
def rehearsed():
    """The operations and the kernels of all the catalog's calls. Nothing is compiled."""
    operations, builds, perform = set(), set(), entry.perform
    with pytest.MonkeyPatch.context() as patch, overriding(device="emulator", note_kernel=builds.add):
        patch.setattr(entry, "perform", lambda call: operations.add(call.operation) or perform(call))
        for name in catalog.KINDS:
            recipe = catalog.draw(name).recipe
            recipe.run(recipe.placed())
    return operations, builds


def test_it_reaches_every_kernel(rehearsed):
    files = (path.relative_to(KERNELS) for path in KERNELS.rglob("*.py") if "\ndef build(" in path.read_text())
    builders = {f"nbkern.kernels.{'.'.join(path.with_suffix('').parts)}:build" for path in files}
    assert {build.spec.builder for build in rehearsed[1]} == builders


def test_it_reaches_every_public_function_that_queues_work(rehearsed):
    public = {name: it for name in nbkern.__all__ if inspect.isfunction(it := getattr(nbkern, name))}
    queued = {name for name, it in public.items() if "stream" in inspect.signature(it).parameters}
    assert queued and not queued - {operation.name for operation in rehearsed[0]}


def test_it_reaches_every_operation_behind_a_method_or_the_pytorch_adapter(rehearsed):
    names = (it.name for it in pkgutil.walk_packages(ops.__path__, "nbkern.ops."))
    modules = [importlib.import_module(it) for it in names if ".lazy" not in it or find_spec("dask")]
    defined = {
        f"{module.__name__}.{name}": it
        for module in modules
        for name, it in vars(module).items()
        if isinstance(it, entry.Operation) and not (it.capture_refusal and it.name == "sample")  # a twin of another
    }
    del defined["nbkern.ops.attention._UNCHECKED_VARLEN"]  # likewise; it only uploads a host `out`
    assert defined and not [name for name, it in defined.items() if it not in rehearsed[0]]


@pytest.mark.full
def test_a_process_that_replays_it_needs_neither_pytest_nor_a_framework(tmp_path):
    recipes = [catalog.draw(name).recipe for name in catalog.KINDS]
    subprocess.run(replay.command_for(tmp_path, len, recipes), env=environment(), check=True, timeout=100)
