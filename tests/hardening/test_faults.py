"""After each fault there is a clear error or the right result, and the next call works.

Forks after a GPU's first use are in tests/runtime/test_threads.py, Ctrl-C among panels in test_panels.py there, and
cache folders that cannot be written in tests/cache/test_cache.py.
"""

import contextlib
import dataclasses
import itertools
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu
from support import catalog
from support.checking import assert_product
from support.memory import bytes_in_use
from support.processes import run_script
from support.products import random_matrices

import nbkern
from nbkern import toolchain
from nbkern.launch import cache
from nbkern.plan.image import KernelSpec
from nbkern.runtime.devices import choose_device, open_gpu
from nbkern.runtime.driver import check
from nbkern.runtime.options import current_options

PRELUDE = """
import os, signal, sys, threading
import numpy as np
import nbkern
from support.checking import assert_product

def multiply():  # by the kernel that is quickest to compile
    a, b = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)
    assert_product(nbkern.matmul(a, b), a, b)
    print("right", flush=True)

class OnImportOfNumba:
    '''Acts once, when the compiler is half imported.'''
    def __init__(self, act):
        self.act = act
        sys.meta_path.insert(0, self)
    def find_spec(self, name, *_):
        if name == "numba.core.typing" and self.act:
            act, self.act = self.act, None
            act()
"""


@pytest.fixture
def run_cold(device, tmp_path):
    """Runs a script, and gives its lines. The scripts of a test share a cache, which starts empty."""

    def run(script, status=0):
        variables = {"NBKERN_DEVICE": device, "NBKERN_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
        return run_script(PRELUDE + textwrap.dedent(script), status, **variables).splitlines()

    return run


def test_ctrl_c_while_the_compiler_starts(run_cold):
    script = """
        OnImportOfNumba(lambda: signal.raise_signal(signal.SIGINT))
        try:
            multiply()
        except KeyboardInterrupt:
            print("interrupted")
        multiply()
    """
    assert run_cold(script) == ["interrupted", "right"]


@pytest.mark.parametrize(("presses", "finishes"), [(1, True), (2, False)])
def test_a_second_ctrl_c_does_not_wait_for_the_compiler(monkeypatch, presses, finishes):
    finished, handler = [], signal.getsignal(signal.SIGINT)

    def compile_slowly(*_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished.append(True)

    monkeypatch.setattr(cache, "_compile", compile_slowly)
    for keeper in ("_remember", "_save"):
        monkeypatch.setattr(cache, keeper, lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        cache.get_image(KernelSpec(print, ()), "sm_90a")
    assert bool(finished) == finishes
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_while_waiting_for_the_device(device):
    script = """
        import time
        from support.memory import bytes_in_use
        from support.products import random_matrices
        from support.streams import keep_busy
        device, (a, b) = os.environ["NBKERN_DEVICE"], random_matrices(m=256, k=512, n=256)
        nbkern.matmul(a, b)
        for _ in range(10 if device == "gpu" else 0):
            keep_busy(0)
        main = threading.get_ident()

        def is_waiting():
            frame = sys._current_frames()[main]
            return frame.f_code.co_name in ("_copy_and_wait", "synchronize") if device == "gpu" else (
                "/emulator/instructions/" in frame.f_code.co_filename)

        def press():
            while not is_waiting():
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        try:
            threading.Thread(target=press, daemon=True).start()
            for _ in range(20):
                nbkern.matmul(a, b)
        except KeyboardInterrupt:
            print("interrupted")
        print(bytes_in_use(device))
        assert_product(nbkern.matmul(a, b), a, b)
    """
    assert run_script(PRELUDE + textwrap.dedent(script), NBKERN_DEVICE=device).split() == ["interrupted", "0"]


@pytest.mark.full
@pytest.mark.parametrize("during", ["subprocess.run", "os.fsync"], ids=["assembling", "saving"])
def test_a_process_killed_while_compiling_leaves_the_cache_usable(run_cold, during):
    script = f"""
        import subprocess
        OnImportOfNumba(lambda: exec("{during} = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)", globals()))
        multiply()
    """
    assert run_cold(script, -signal.SIGKILL) == []
    assert run_cold("multiply()") == ["right"]
    assert run_cold("multiply(); print('numba' in sys.modules)") == ["right", "False"]


@pytest.mark.full
def test_eight_processes_on_one_cold_cache(run_cold):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_cold, ["multiply()"] * 8)) == [["right"]] * 8
    assert run_cold("multiply(); print('numba' in sys.modules, nbkern.launch.cache.count())") == ["right", "False 1"]


@pytest.mark.full
def test_a_fork_while_another_thread_compiles(run_cold):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
        os.environ["NBKERN_DEVICE"] = "emulator"  # a GPU is refused after a fork
        compiling = threading.Event()
        OnImportOfNumba(compiling.set)
        thread = threading.Thread(target=nbkern.explain, args=[multiply])
        thread.start()
        compiling.wait()
        if not os.fork():
            signal.alarm(100)
            nbkern.launch.cache._load = nbkern.launch.cache._recall = lambda key: None  # so that it compiles too
            multiply()
            os._exit(0)
        thread.join()
        print(os.wait()[1])
    """
    assert run_cold(script) == ["right", "0"]


def test_a_kernel_that_a_full_disk_cut_short_is_an_error(tmp_path, monkeypatch):
    """ptxas itself reports success."""
    ptx, real = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k() { ret; }\n", toolchain.ptxas()
    limited = tmp_path / "ptxas"
    limited.write_text(f"#!/bin/sh\ntrap '' XFSZ\nulimit -f 2\nexec '{real.path}' \"$@\"\n")
    limited.chmod(0o700)
    with monkeypatch.context() as patch, pytest.raises(nbkern.Error, match=r"only a part.*free space"):
        patch.setattr(toolchain, "ptxas", lambda: dataclasses.replace(real, path=limited))
        toolchain.assemble(ptx, "sm_90")
    assert len(toolchain.assemble(ptx, "sm_90").cubin) > 2048


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "on_host"),
    [(it, False) for it in catalog.KINDS]
    + [(it, True) for it in ("matmul, repacked", "gemm_softmax", "backward", "quantize, whole", "grouped")],
)
def test_memory_can_run_out_at_each_allocation(device, monkeypatch, name, on_host):
    case, kind = catalog.draw(name), type(choose_device(current_options(), {})[0])
    placed, allocate = case.recipe.placed(on_host), kind.allocate
    before, room = bytes_in_use(device), []

    def allocate_while_there_is_room(*arguments):
        if not room:
            raise MemoryError
        room.pop()
        return allocate(*arguments)

    monkeypatch.setattr(kind, "allocate", allocate_while_there_is_room)
    for allowed in itertools.count():
        room[:] = range(allowed)
        with contextlib.suppress(MemoryError):
            results = case.recipe.run(placed)
            break
        assert bytes_in_use(device) == before
    assert allowed >= 1
    case.check(*map(nbkern.to_host, results))


@pytest.mark.gpu
def test_a_gpu_that_fills_up(device, monkeypatch):
    """A small pool stands for the GPU, so the driver itself runs out, and other processes do not."""
    gpu, values, properties = open_gpu(), random_matrices(m=2048, k=64, n=2048), cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id, properties.maxSize = gpu.ordinal, 2**27
    with gpu.current():
        monkeypatch.setattr(gpu._memory, "handle", check(cu.cuMemPoolCreate(properties)))
    (a, b), kept = map(nbkern.to_device, values), []
    with pytest.raises(MemoryError, match="no room for"):
        for _ in range(256):
            kept.append(a @ b)
    with pytest.raises(MemoryError):
        nbkern.matmul(*values)
    assert_product(nbkern.to_host(kept[-1]), *values)
    kept.clear()
    assert_product(nbkern.matmul(*values), *values)
