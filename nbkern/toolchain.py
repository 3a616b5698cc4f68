"""NVIDIA's two compilers: NVVM, with which numba-cuda makes PTX, and ptxas, which makes a cubin of it."""

from __future__ import annotations

import functools
import linecache
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbkern.errors import CompileError, ToolchainError

OLDEST_CUDA = (12, 8)
INSTALL = "install nbkern with its cu13 extra, as in `pip install '.[cu13]'` (cu12 with a driver older than 580)"
_SYSTEM_BIN = "/usr/local/cuda/bin"
_PACKAGES = ("numba", "numba-cuda", "llvmlite")
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
_EMPTY_MODULE = b"""
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""


@dataclass(frozen=True)
class Tool:
    path: Path
    version: tuple[int, ...]  # of CUDA: major, minor, build

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    log: str  # with any spills, and the C75xx lines in which ptxas reports lost performance as mere `info`
    registers: int


@functools.cache
def nvvm() -> Tool:
    """The library that numba-cuda will use: it asks cuda.pathfinder too, which loads one per process."""
    from cuda import pathfinder

    try:
        path = Path(str(pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path))
    except (pathfinder.DynamicLibNotFoundError, OSError, RuntimeError) as error:
        raise ToolchainError(
            f"NVVM, NVIDIA's compiler library, was not found: {INSTALL}, or set CUDA_HOME to a CUDA toolkit."
        ) from error
    version = _version_in(_empty_ptx())
    if version < OLDEST_CUDA:
        oldest = ".".join(map(str, OLDEST_CUDA))
        raise ToolchainError(f"The NVVM at {path} is older than CUDA {oldest}: {INSTALL}.")
    return Tool(path, version)


@functools.cache
def ptxas() -> Tool:
    """The first ptxas that can read NVVM's PTX."""
    needed = nvvm()
    too_old = []
    for path in _ptxas_candidates(needed.path):
        try:
            banner = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
        except OSError:
            continue
        found = Tool(path, _version_in(banner))
        if found.version[:2] >= needed.version[:2]:
            return found
        if found.version:
            too_old.append(found)
    major, minor = needed.version[:2]
    remedy = f"run `pip install 'nvidia-cuda-nvcc{'-cu12' if major == 12 else ''}=={major}.{minor}.*'`"
    if too_old:
        newest = max(too_old, key=lambda tool: tool.version)
        raise ToolchainError(
            f"The ptxas at {newest.path} ({newest.release}) is older than NVVM ({needed.release}) "
            f"and cannot read its PTX: {remedy}."
        )
    raise ToolchainError(
        f"ptxas, NVIDIA's assembler, was not found: {remedy}, or put that of CUDA {major}.{minor} or later on PATH."
    )


@functools.cache
def identity() -> tuple[tuple[str, str], ...]:
    """The name and version of each tool that shapes a cubin. It says nothing of where or how they are installed."""
    from importlib import metadata

    try:
        packages = tuple((name, metadata.version(name)) for name in _PACKAGES)
    except metadata.PackageNotFoundError as error:
        raise ToolchainError(f"The package {error.name} is not installed: {INSTALL}.") from error
    return (*packages, ("NVVM", nvvm().release), ("ptxas", ptxas().release))


def check(target: str | None = None) -> None:
    """Refuses an incomplete toolchain, or a target that NVVM does not know, before Numba fails on either obscurely."""
    identity()
    if target is not None and not _empty_ptx("-arch=" + target.replace("sm_", "compute_")):
        raise _unknown_target("NVVM", nvvm(), target)


def assemble(ptx: str, target: str, options: Sequence[str] = ()) -> Assembled:
    """Whole-program ptxas, because the linker that Numba's own launch uses ignores register reallocation (C7504)."""
    tool = ptxas()
    try:
        with tempfile.TemporaryDirectory(prefix="nbkern-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            flags = ["-v", "-lineinfo", f"-arch={target}", *options]
            command = [str(tool.path), *flags, "kernel.ptx", "-o", "kernel.cubin"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            log = done.stdout + done.stderr
            if done.returncode:
                raise _failure(tool, ptx, target, log, done.returncode)
            cubin = Path(folder, "kernel.cubin").read_bytes()
            if not _is_whole(cubin):  # ptxas does not notice a failed write
                raise OSError("it wrote only a part of the kernel")
    except OSError as error:
        raise ToolchainError(
            f"ptxas could not run in a temporary folder ({error}): set TMPDIR to a writable folder with free space."
        ) from error
    return Assembled(cubin, log, registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=0))


def source_files(ptx: str) -> dict[int, str]:
    """The paths that the PTX's `.loc` lines refer to, by number."""
    return {int(number): unescaped(text) for number, text in re.findall(r'(?m)^[ \t]*\.file\s+(\d+)\s+"(.*)"', ptx)}


def unescaped(path: str) -> str:
    """PTX is ASCII, so NVVM writes a path's other bytes in octal."""
    return os.fsdecode(os.fsencode(path).decode("unicode_escape").encode("latin-1"))


def _is_whole(cubin: bytes) -> bool:
    """An ELF file ends with its tables of segments and sections, whose places and sizes are in its header."""
    if len(cubin) < _ELF_TABLES.size:
        return False
    segments_at, sections_at, segment_bytes, segments, section_bytes, sections = _ELF_TABLES.unpack_from(cubin)
    return len(cubin) >= max(segments_at + segment_bytes * segments, sections_at + section_bytes * sections)


def _version_in(banner: str) -> tuple[int, ...]:
    found = re.search(r"release [\d.]+, V(\d+)\.(\d+)\.(\d+)", banner)
    return tuple(map(int, found.groups())) if found else ()


def _empty_ptx(*options: str) -> str:
    """What NVVM makes of an empty module, or "" if it refuses. Only this header tells the library's release."""
    from cuda.bindings import nvvm as library

    program = library.create_program()
    try:
        library.add_module_to_program(program, _EMPTY_MODULE, len(_EMPTY_MODULE), "empty")
        library.compile_program(program, len(options), list(options))
        text = bytearray(library.get_compiled_result_size(program))
        library.get_compiled_result(program, text)
        return text.decode()
    except library.nvvmError:
        return ""
    finally:
        library.destroy_program(program)


def _ptxas_candidates(library: Path) -> Iterator[Path]:
    """NVVM's own first: it is at ROOT/lib in the cu13 wheels, and at ROOT/nvvm/lib64 in the cu12 one and a toolkit."""
    from cuda import pathfinder

    folder = library.resolve().parent.parent
    yield (folder.parent if folder.name == "nvvm" else folder) / "bin" / "ptxas"
    if found := pathfinder.find_nvidia_binary_utility("ptxas"):
        yield Path(found).absolute()
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if root := os.environ.get(variable):
            yield Path(root, "bin", "ptxas").absolute()
    for entry in (*os.get_exec_path(), _SYSTEM_BIN):
        if found := shutil.which("ptxas", path=entry):
            yield Path(found).absolute()


def _unknown_target(name: str, tool: Tool, target: str) -> ToolchainError:
    number = re.search(r"\d+", target)
    if number and int(number.group()) < 75 and tool.version >= (13,):
        remedy = "CUDA 13 dropped GPUs before Turing, so install nbkern with its cu12 extra in a fresh environment"
    else:
        remedy = "get a newer CUDA with `pip install --upgrade 'cuda-toolkit[nvcc,nvvm]'`"
    return ToolchainError(f"{name} {tool.release} does not know the target {target}: {remedy}.")


def _failure(tool: Tool, ptx: str, target: str, log: str, status: int) -> Exception:
    if "option 'gpu-name'" in log:
        return _unknown_target("ptxas", tool, target)
    if unread := re.search(r"Unsupported \.version ([\d.]+)", log):
        return ToolchainError(f"ptxas {tool.release} is too old for PTX {unread[1]}: {INSTALL}.")
    lines = ptx.split("\n")
    report = []
    for message in log.splitlines():
        if located := re.match(r"ptxas .*?, line (\d+); (?:error|fatal)\s*: (.*)", message):
            number = min(max(int(located[1]), 1), len(lines))
            report.append(
                f"{located[2]}\n  PTX line {number}: {lines[number - 1].strip()}{_python_line(lines, number)}"
            )
        elif (general := re.match(r"ptxas (?:error|fatal)\s*: (.*)", message)) and "aborted due to" not in message:
            report.append(general[1])
    if not report:
        report = [f"It ended with status {status}. {log}".strip()]
    shown = report[:5] + ([f"... and {len(report) - 5} more"] if len(report) > 5 else [])
    return CompileError(f"ptxas rejected the kernel for {target}:\n" + "\n".join(shown))


def _python_line(lines: list[str], number: int) -> str:
    """The source of a PTX line by the nearest `.loc` above it, then each call that it was inlined through."""
    files = source_files("\n".join(lines))
    pattern = r"^\s*\.loc\s+(\d+\s+\d+\s+\d+)(?:.*inlined_at\s+(\d+\s+\d+\s+\d+))?"
    places: list[str] = []
    caller = None
    for place, inlined_at in reversed(re.findall(pattern, "\n".join(lines[:number]), re.MULTILINE)):
        if caller is not None and place.split() != caller:
            continue
        file, line, _ = map(int, place.split())
        if file in files and line:
            places.append(f"\n  from {files[file]}:{line}: {linecache.getline(files[file], line).strip()}")
        if inlined_at:
            caller = inlined_at.split()
        elif places:
            break
    return "".join(place.rstrip(": ") for place in places)
