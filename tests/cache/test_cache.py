"""The cache alone: the compiler is replaced by one that counts its calls."""

import errno
import os
import shutil
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nbkern import sources, toolchain
from nbkern.errors import CompileError
from nbkern.launch import cache
from nbkern.plan.image import KernelImage, KernelSpec, ParameterSlot
from nbkern.plan.names import BarrierName, MbarrierName, Names, RegionName, RoleName

SPEC = KernelSpec("nbkern.kernels.some:builder", (1,))
NAMES = Names(
    (RoleName("producer", 0, 128),),
    (RegionName("a", 0, 64, "ring", 0), RegionName("scratch", 64, 16)),
    (MbarrierName(80, "ring", 0, "full"),),
    (BarrierName(1, "writer"),),
)
GAIN = 1


def reads_a_global():
    return GAIN


def reads_the_environment():
    return os.environ.get("GAIN")


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The images made so far. Each is unlike any other, so a hit cannot be mistaken for a second compile."""
    images = []

    def compile_(spec, target, debug):
        time.sleep(0.01)  # lets other threads in
        slots = (ParameterSlot("a.b", "pointer", 8),)
        cubin = b"\0" + os.urandom(4000)
        images.append(KernelImage("k", target, "// é\0\n", cubin, "log", 40, 384, 2, 96, True, slots, 16, NAMES))
        return images[-1]

    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_compile", compile_)
    monkeypatch.setattr(cache, "_memory", OrderedDict())
    monkeypatch.setattr(cache, "_warned", False)
    monkeypatch.setattr(sources, "digest", lambda: cache._SOURCES)
    return images


def from_disk(spec=SPEC):
    cache._memory.clear()
    return cache.get_image(spec, "sm_90a")


def entries():
    return sorted(path for path in cache.folder().rglob("*") if path.is_file())


def test_an_image_comes_back_whole_from_memory_and_from_disk(compiled):
    first = cache.get_image(SPEC, "sm_90a")
    assert cache.get_image(SPEC, "sm_90a") is first
    again = from_disk()
    assert again is not first
    assert again == first
    assert compiled == [first]


def test_each_part_of_the_key_counts(compiled, monkeypatch):
    changes = [
        lambda: cache.get_image(SPEC, "sm_80"),
        lambda: cache.get_image(SPEC, "sm_90a", debug=True),
        lambda: cache.get_image(KernelSpec("nbkern.kernels.some:other", (1,)), "sm_90a"),
        lambda: cache.get_image(KernelSpec(SPEC.builder, (True,)), "sm_90a"),
        lambda: cache.get_image(KernelSpec(SPEC.builder, (1.0,)), "sm_90a"),
        lambda: monkeypatch.setattr(cache, "_SOURCES", "edited"),
        lambda: monkeypatch.setattr(toolchain, "identity", lambda: (("ptxas", "99.0.0"),)),
        lambda: monkeypatch.setenv("NUMBA_OPT", "0"),
    ]
    cache.get_image(SPEC, "sm_90a")
    for count, change in enumerate(changes, start=2):
        change()
        cache.get_image(SPEC, "sm_90a")
        assert len(compiled) == count


def test_a_users_global_counts_even_within_one_process(compiled, monkeypatch):
    spec = KernelSpec(reads_a_global)
    first = cache.get_image(spec, "sm_90a")
    assert from_disk(spec) == first
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert cache.get_image(spec, "sm_90a") != first


def test_a_plan_that_holds_a_users_function_is_keyed_by_what_that_reads_now(compiled, monkeypatch):
    spec = KernelSpec(SPEC.builder, (reads_a_global,))
    cache.get_image(spec, "sm_90a")
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 2)
        of_two = cache.get_image(spec, "sm_80")
    assert cache.get_image(spec, "sm_80") != of_two
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert cache.get_image(spec, "sm_80") is of_two


def test_a_kernel_is_not_kept_if_a_value_changes_while_it_compiles(compiled, monkeypatch):
    spec, compile_kernel = KernelSpec(reads_a_global), cache._compile
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_compile", lambda *args: patch.setitem(globals(), "GAIN", 2) or compile_kernel(*args))
        mixed = cache.get_image(spec, "sm_90a")
    assert entries() == []
    assert cache.get_image(spec, "sm_90a") != mixed


def test_a_users_builder_named_by_text_counts_by_its_code(compiled, monkeypatch, tmp_path):
    (tmp_path / "named_builder.py").write_text("GAIN = 1\ndef build(): return GAIN\n")
    monkeypatch.syspath_prepend(tmp_path)
    spec = KernelSpec("named_builder:build")
    first = cache.get_image(spec, "sm_90a")
    monkeypatch.setattr("named_builder.GAIN", 2)
    assert cache.get_image(spec, "sm_90a") != first


def test_a_kernel_with_no_fingerprint_is_never_kept(compiled):
    spec = KernelSpec(reads_the_environment)
    assert cache.get_image(spec, "sm_90a") != cache.get_image(spec, "sm_90a")
    assert entries() == []


def test_nothing_is_stored_once_the_sources_have_been_edited(compiled, monkeypatch):
    monkeypatch.setattr(sources, "digest", lambda: "edited")
    assert cache.get_image(SPEC, "sm_90a") is compiled[0]
    assert entries() == []


def test_a_failed_compile_leaves_the_cache_usable(compiled, monkeypatch):
    def fail(*_):
        raise CompileError("a mistake")

    with monkeypatch.context() as patch, pytest.raises(CompileError):
        patch.setattr(cache, "_compile", fail)
        cache.get_image(SPEC, "sm_90a")
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(cache.get_image, SPEC, "sm_90a").result(timeout=60) is compiled[0]


DAMAGE = {
    "emptied": lambda entry: b"",
    "cut short": lambda entry: entry[:-1],
    "one bit": lambda entry: entry[:500] + bytes([entry[500] ^ 1]) + entry[501:],
    "zeroed": lambda entry: bytes(len(entry)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_replaced(compiled, damage):
    from_disk()
    (path,) = entries()
    path.write_bytes(damage(path.read_bytes()))
    assert from_disk() == from_disk() == compiled[1]
    assert len(compiled) == 2


def test_an_entry_under_another_name_is_not_believed(compiled):
    other = KernelSpec(SPEC.builder, (2,))
    from_disk(), from_disk(other)
    shutil.copy(*entries())
    assert from_disk() != from_disk(other)
    assert len(compiled) == 3


def test_memory_and_disk_are_bounded(compiled, monkeypatch):
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", 3)
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", 20_000)
    favourite = cache.get_image(SPEC, "sm_90a")
    for number in range(2, 12):
        cache.get_image(KernelSpec(SPEC.builder, (number,)), "sm_90a")
        assert cache.get_image(SPEC, "sm_90a") is favourite
    assert len(cache._memory) == 3
    assert 0 < sum(path.stat().st_size for path in entries()) <= 20_000


def test_racing_threads_compile_once(compiled):
    start = threading.Barrier(8)

    def get(_):
        start.wait()
        return cache.get_image(SPEC, "sm_90a")

    with ThreadPoolExecutor(8) as pool:
        assert all(image is compiled[0] for image in pool.map(get, range(8)))
    assert len(compiled) == 1


@pytest.mark.parametrize("fault", ["full disk", "no folder"])
def test_a_cache_that_cannot_be_written_warns_once_and_goes_on_in_memory(compiled, monkeypatch, tmp_path, fault):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "full disk":
        monkeypatch.setattr(os, "fsync", no_space)
    else:
        (tmp_path / "file").touch()
        monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="set NBKERN_CACHE_DIR") as caught:
        images = [cache.get_image(SPEC, target) for target in ("sm_90a", "sm_80", "sm_90a")]
    assert len(caught) == 1
    assert images == [*compiled, compiled[0]]
    assert entries() == []


def test_a_filled_cache_hits_after_it_is_moved_and_made_read_only(compiled, monkeypatch, tmp_path):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    first = from_disk()
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(cache.folder().rename(tmp_path / "moved")))
    with monkeypatch.context() as patch:
        for write in ("mkdir", "utime", "replace", "unlink"):  # permission bits would not stop root
            patch.setattr(os, write, read_only)
        assert from_disk() == first
        with pytest.warns(RuntimeWarning, match="Read-only file system"):
            assert cache.get_image(SPEC, "sm_80") is compiled[1]


def test_clear_removes_the_kernels_and_nothing_else(compiled):
    assert cache.clear() == 0
    assert not cache.folder().exists()
    cache.get_image(SPEC, "sm_90a")
    (cache.folder() / "notes.txt").touch()
    assert cache.clear() == 1
    assert entries() == [cache.folder() / "notes.txt"]
    assert cache.get_image(SPEC, "sm_90a") is compiled[1]


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [
        ("/chosen", "/xdg", "/chosen"),
        ("~/chosen", "", "/home/user/chosen"),
        ("", "/xdg", "/xdg/nbkern"),
        ("", "relative", "/home/user/.cache/nbkern"),
        ("", "", "/home/user/.cache/nbkern"),
    ],
)
def test_the_folder(monkeypatch, chosen, xdg, expected):
    for name, value in {"NBKERN_CACHE_DIR": chosen, "XDG_CACHE_HOME": xdg, "HOME": "/home/user"}.items():
        monkeypatch.setenv(name, value)
    assert cache.folder() == Path(expected)


def test_processes_that_write_read_and_evict_at_once_get_the_right_images(python, output_of, tmp_path):
    script = """
        import glob, os, random, time
        from nbkern.launch import cache
        from nbkern.plan.image import KernelImage, KernelSpec
        from nbkern.plan.names import Names

        def image(number):
            cubin = random.Random(number).randbytes(20_000)
            return KernelImage("k", "sm_90a", "", cubin, "", 1, 1, 1, 0, False, (), 0, Names())

        misses = []
        cache._compile = lambda spec, *_: misses.append(spec) or image(*spec.settings)
        cache.sources.digest = lambda: cache._SOURCES
        cache.MAX_IN_MEMORY, cache.MAX_DISK_BYTES = 0, 110_000
        open(f"ready-{os.getpid()}", "w").close()
        while len(glob.glob("ready-*")) < 3:
            time.sleep(0.01)
        for _ in range(200):
            number = random.randrange(8)
            assert cache.get_image(KernelSpec("nbkern.kernels.some:builder", (number,)), "sm_90a") == image(number)
        print(len(misses))
    """
    racers = [python(script, PYTHONWARNINGS="error::RuntimeWarning") for _ in range(3)]
    assert 8 < sum(int(output_of(racer)) for racer in racers) < 600
