import re
import tempfile
from types import SimpleNamespace

import pytest
from cuda import pathfinder

from nbkern import toolchain
from nbkern.errors import CompileError, ToolchainError


def module(body, version="8.0", limits="", tail=""):
    return (
        f".version {version}\n.target sm_90a\n.address_size 64\n"
        f".visible .entry k(.param .u64 p) {limits}\n{{\n.reg .b64 a;\n.reg .b32 r<64>;\nld.param.u64 a, [p];\n"
        f"{body}\nret;\n}}\n{tail}"
    )


def refusal(call, *arguments):
    with pytest.raises(ToolchainError) as caught:
        call(*arguments)
    message = str(caught.value)
    assert re.fullmatch(r"[^\n]+\.", message) and ". " not in message, "not one sentence"
    return message


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes stand-in tools, and hides the real ones. NVVM is 13.2 unless a test says otherwise."""

    def add_ptxas(folder, release):
        path = tmp_path / folder / "ptxas"
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        path.chmod(0o755)
        return path

    def set_nvvm(path="cuda/nvvm/lib64", release="13.2"):
        loaded = SimpleNamespace(abs_path=str(tmp_path / path / "libnvvm.so.4"))
        monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda _: loaded)
        monkeypatch.setattr(toolchain, "_empty_ptx", lambda: f"// release {release}, V{release}.7")

    for name in ("nvvm", "ptxas", "identity"):
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second")
    monkeypatch.setattr(toolchain, "_SYSTEM_BIN", str(tmp_path / "system"))
    monkeypatch.setattr(pathfinder, "find_nvidia_binary_utility", lambda _: None)
    set_nvvm()
    return SimpleNamespace(add_ptxas=add_ptxas, set_nvvm=set_nvvm)


@pytest.mark.parametrize(
    ("library", "binaries"),
    [
        ("nvidia/cu13/lib", "nvidia/cu13/bin"),
        ("nvidia/cuda_nvcc/nvvm/lib64", "nvidia/cuda_nvcc/bin"),
        ("cuda/nvvm/lib64", "cuda/bin"),
    ],
)
def test_nvvms_own_ptxas_comes_first_and_the_identity_holds_no_path(toolkit, library, binaries):
    toolkit.set_nvvm(library)
    toolkit.add_ptxas("first", "13.9")
    own = toolkit.add_ptxas(binaries, "13.2")
    assert toolchain.ptxas() == toolchain.Tool(own, (13, 2, 1))
    identity = dict(toolchain.identity())
    assert list(identity) == ["numba", "numba-cuda", "llvmlite", "NVVM", "ptxas"]
    assert (identity["NVVM"], identity["ptxas"]) == ("13.2.7", "13.2.1")


def test_an_old_or_broken_ptxas_is_passed_over(toolkit):
    toolkit.add_ptxas("cuda/bin", "13.2").write_bytes(b"\0")
    toolkit.add_ptxas("first", "13.1")
    newer = toolkit.add_ptxas("second", "13.10")
    assert toolchain.ptxas().path == newer


def test_only_an_old_ptxas(toolkit):
    old = toolkit.add_ptxas("first", "13.0")
    message = refusal(toolchain.ptxas)
    assert f"{old} (13.0.1) is older than NVVM (13.2.7)" in message
    assert "pip install 'nvidia-cuda-nvcc==13.2.*'" in message


@pytest.mark.parametrize(("release", "package"), [("13.2", "nvidia-cuda-nvcc"), ("12.9", "nvidia-cuda-nvcc-cu12")])
def test_no_ptxas(toolkit, release, package):
    toolkit.set_nvvm(release=release)
    assert f"not found: run `pip install '{package}=={release}.*'`" in refusal(toolchain.ptxas)


def test_no_nvvm(toolkit, monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    assert re.search("NVVM.*not found.*cu13.*CUDA_HOME", refusal(toolchain.identity))


def test_an_old_nvvm(toolkit):
    toolkit.set_nvvm(release="12.1")
    assert re.search(r"older than CUDA 12\.8.*cu13", refusal(toolchain.identity))


def test_an_unknown_target():
    toolchain.check("sm_90a")
    assert re.match("NVVM .* sm_990: get a newer CUDA", refusal(toolchain.check, "sm_990"))
    assert re.match("ptxas .* sm_990: get a newer CUDA", refusal(toolchain.assemble, module(""), "sm_990"))


def test_a_dropped_target(toolkit, monkeypatch):
    toolkit.add_ptxas("cuda/bin", "13.2")
    monkeypatch.setattr(toolchain, "_empty_ptx", lambda *options: "" if options else "release 13.2, V13.2.7")
    assert "cu12" in refusal(toolchain.check, "sm_70")


def test_ptx_that_is_too_new():
    assert "too old for PTX 19.9" in refusal(toolchain.assemble, module("", version="19.9"), "sm_90a")


def test_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert "TMPDIR" in refusal(toolchain.assemble, module(""), "sm_90a")


def test_a_clean_kernel_gives_the_same_cubin_each_time():
    ptx = module("st.global.u32 [a], 1;")
    built = toolchain.assemble(ptx, "sm_90a")
    assert built.cubin.startswith(b"\x7fELF")
    assert built.cubin == toolchain.assemble(ptx, "sm_90a").cubin
    assert built.registers > 0
    assert " 0 bytes spill stores" in built.log and "(C75" not in built.log


def test_spills_are_reported():
    loads = [f"ld.volatile.global.u32 r{i}, [a+{4 * i}];" for i in range(64)]
    stores = [f"st.volatile.global.u32 [a+{4 * i}], r{63 - i};" for i in range(64)]
    built = toolchain.assemble(module("\n".join(loads + stores), limits=".maxnreg 24"), "sm_90a")
    assert built.registers == 24
    assert "bytes spill stores" in built.log and " 0 bytes spill stores" not in built.log


def test_lost_performance_is_in_the_log():
    assert "(C75" in toolchain.assemble(module("setmaxnreg.inc.sync.aligned.u32 232;"), "sm_90a").log


def test_rejected_ptx_is_shown_with_its_python_lines(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("before()\nhelper()\n    mistake()\nafter()\n")
    body = [
        ".loc 1 1 1\nmov.b32 r0, 1;\n.loc 1 2 1",
        ".loc 1 3 5, function_name name, inlined_at 1 2 1\nfrobnicate.b32 r0, r1;",
        ".loc 1 4 1",
    ]
    tail = f'.file 1 "{source}"\n.section .debug_str\n{{\nname:\n.b8 104,0\n}}\n'
    with pytest.raises(CompileError) as caught:
        toolchain.assemble(module("\n".join(body), tail=tail), "sm_90a")
    assert str(caught.value).splitlines()[2:] == [
        "  PTX line 13: frobnicate.b32 r0, r1;",
        f"  from {source}:3: mistake()",
        f"  from {source}:2: helper()",
    ]
