import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from support.processes import run_script

import nbkern
from nbkern import cli, sources, toolchain
from nbkern.errors import DeviceError, ToolchainError
from nbkern.launch import cache
from nbkern.plan.card import H100
from nbkern.runtime import devices

SMALL = (np.ones((8, 8), np.float16),) * 2


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = cli.main(arguments)
        return status, *capsys.readouterr()

    return command


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def pretend_gpu(monkeypatch, card=H100, driver=(13, 0)):
    monkeypatch.setattr(devices, "list_gpus", lambda: devices.GpuList((devices.GpuInfo(0, card, 80 * 2**30),), driver))


def test_the_demo_is_right_and_says_where_it_ran():
    done = subprocess.run(
        [sys.executable, "-m", "nbkern", "demo"], cwd=sources.PACKAGE.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("right: error") == 34
    assert done.stdout.count(f"ran on {nbkern.explain(nbkern.matmul, *SMALL).device_name}") == 34
    assert all(line.startswith("warning: ") for line in done.stderr.splitlines())


@pytest.mark.parametrize("fault", [np.nan, 1.0])
def test_the_demo_fails_on_one_wrong_element(run, monkeypatch, fault):
    report, matmul = nbkern.explain(nbkern.matmul, *SMALL), nbkern.matmul

    def nearly_right(a, b, **fusion):
        if fusion:
            return matmul(a, b, **fusion)
        result = a.astype(np.float32) @ b.astype(np.float32)
        result[-1, -1] += fault
        return result.astype(a.dtype)

    monkeypatch.setattr(nbkern, "matmul", nearly_right)
    monkeypatch.setattr(nbkern, "explain", lambda *_, **__: report)
    status, output, _ = run("demo")
    assert (status, output.count("WRONG")) == (1, 2)


def test_an_error_is_one_line(run, monkeypatch):
    monkeypatch.setattr(nbkern, "matmul", raising(ToolchainError("Install ptxas.")))
    assert run("demo")[::2] == (1, "error: Install ptxas.\n")


def test_a_bad_variable_is_one_line(run, monkeypatch):
    monkeypatch.setenv("NBKERN_ARCH", "sm9")
    status, _, errors = run("demo")
    assert status == 1
    assert errors.startswith("error: NBKERN_ARCH is 'sm9'") and errors.count("\n") == 1


def test_info_with_no_gpu(run, monkeypatch):
    monkeypatch.setattr(devices, "list_gpus", lambda: devices.GpuList((), None, "no NVIDIA driver is installed"))
    status, output, _ = run("info")
    assert status == 0
    for fact in ("no NVIDIA driver", "emulator", toolchain.ptxas().path, toolchain.nvvm().release, cache.folder()):
        assert str(fact) in output


def test_info_with_a_gpu(run, monkeypatch):
    pretend_gpu(monkeypatch)
    status, output, _ = run("info")
    assert status == 0
    assert "0: H100, sm_90a, 132 SMs, 80 GiB" in output
    assert "sm90 path" in output


def test_info_with_a_gpu_that_the_toolchain_does_not_know(run, monkeypatch):
    pretend_gpu(monkeypatch, dataclasses.replace(H100, name="Tesla K80", capability=(3, 7)))
    status, output, _ = run("info")
    assert (status, output.count("Problem: ")) == (1, 1)


def test_info_with_a_driver_older_than_the_toolchain(run, monkeypatch):
    pretend_gpu(monkeypatch, driver=(12, 8))
    cuda_13 = toolchain.Tool(toolchain.ptxas().path, (13, 0, 88))
    toolchain.identity()  # it is cached, and must not see the stand-in
    monkeypatch.setattr(toolchain, "ptxas", lambda: cuda_13)
    status, output, _ = run("info")
    assert status == 1
    assert "cu12 extra" in output


def test_info_goes_on_after_each_problem(run, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(devices, "list_gpus", raising(DeviceError("Reboot.")))
    monkeypatch.setattr(toolchain, "ptxas", raising(ToolchainError("Install ptxas.")))
    status, output, _ = run("info")
    assert status == 1
    for advice in ("Problem: Reboot.", "Problem: Install ptxas.", "set NBKERN_CACHE_DIR"):
        assert advice in output


def test_info_runs_a_kernel_and_checks_it(run, monkeypatch):
    status, output, _ = run("info")
    assert status == 0
    assert f"ran on {nbkern.explain(nbkern.matmul, *SMALL).device_name}, and is right" in output
    matmul = nbkern.matmul
    monkeypatch.setattr(nbkern, "matmul", lambda a, b: matmul(a, b) + 1)
    status, output, _ = run("info")
    assert status == 1
    assert "gave a wrong result" in output


def info_without(module, then=""):
    """What `info` says of its trial, in a process that cannot import that module."""
    script = f"import sys, nbkern.cli; sys.modules[{module!r}] = None; assert nbkern.cli.main(['info']) == 1; {then}"
    return run_script(script).partition("\nTrial\n")[2]


def test_a_warm_cache_does_not_hide_a_broken_compiler_from_info():
    product = "import numpy, nbkern; nbkern.matmul(*numpy.ones((2, 4, 4), numpy.float32))"
    run_script(product)
    assert "Problem: ModuleNotFoundError: import of nbkern.compiler" in info_without("nbkern.compiler", then=product)


def test_info_says_what_to_do_about_a_package_that_cannot_be_imported():
    trial = info_without("cuda.core")
    assert "cuda.core" in trial and "cu13 extra" in trial


def test_cache_clear(run, monkeypatch, tmp_path):
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path))
    cache._store()[b"key"] = b"entry"
    assert run("cache", "clear") == (0, f"Kernels removed from {tmp_path}: 1\n", "")
    assert cache.count() == 0
