"""After two misses among the kernels of one call's sizes, the others are compiled in the background."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from support.workers import assert_die_with

import nbkern
from nbkern.launch import cache
from nbkern.launch.cache import siblings, workers
from nbkern.launch.memo import Memo
from nbkern.ops.builder import ProgramBuilder
from nbkern.runtime import cores

PROGRAM = """
    import os, signal, threading, time
    from nbkern.kernels.repack.plan import Repack
    from nbkern.launch import cache
    from nbkern.launch.cache import siblings
    from nbkern.ops.builder import spec_of
    from nbkern.plan import dtypes
    from nbkern.plan.strided import StridedAccess

    os.nice = int  # or other tests' processes would starve the workers
    plans = [Repack(it, it) for it in map(StridedAccess, (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64))]
    family = lambda: (spec_of("repack.strided", plan, family) for plan in plans)
    parent, compile, specs = os.getpid(), cache._compile, list(family())

    def need(place):
        return cache.get_image(specs[place], "sm_80", False, siblings.note_miss)

    def in_workers(action):
        cache._compile = lambda *build: (os.getpid() == parent or action(), compile(*build))[1]

    def finish():
        for thread in siblings._at_work.values():
            thread.join()
"""


def test_a_second_miss_fills_the_cache_with_the_same_kernels(python, output_of):
    script = f"""{PROGRAM}
    print("unflushed")
    need(0), need(0), finish()
    print(cache.count())
    need(1), finish()
    print(cache.count(), *sorted(set(os.listdir(cache.folder())) - {{"entries", "tmp"}}))
    cache._compile = None
    print(need(3).cubin == compile(specs[3], "sm_80", False).cubin)
    """
    printed = output_of(python(script, NBKERN_COMPILE_CORES="4", PYTHONWARNINGS="error:This process"))
    assert printed.splitlines() == ["unflushed", "1", "4 nbkern-workers.lock", "True"]


@pytest.mark.full
def test_stuck_workers_hold_up_no_call_keep_no_pipe_open_and_die_with_their_parent(python):
    script = f"""{PROGRAM}
    os.mkdir("ids"), signal.alarm(60)
    in_workers(lambda: (open(f"ids/{{os.getpid()}}", "w"), time.sleep(100)))
    reading, writing = os.pipe()
    need(0), need(1)
    while len(os.listdir("ids")) < 2:
        time.sleep(0.01)
    need(2)
    os.close(writing)
    assert os.read(reading, 1) == b""
    print(*os.listdir("ids"), flush=True)
    time.sleep(100)
    """
    with python(script, NBKERN_COMPILE_CORES="4") as process:
        ids = process.stdout.readline().split()
        assert len(ids) >= 2
        assert_die_with(process, ids)


@pytest.mark.full
@pytest.mark.parametrize("trouble", ["os._exit(1)", "1 / 0"])
def test_what_fails_in_the_background_is_left_to_the_call(python, output_of, trouble):
    script = f"""{PROGRAM}
    in_workers(lambda: {trouble})
    thread = threading.Thread(target=lambda: (need(0), need(1), finish()))
    thread.start(), thread.join()
    print(cache.count(), need(2).name == need(0).name)
    """
    assert output_of(python(script, NBKERN_COMPILE_CORES="4")) == "2 True"


@pytest.mark.full
def test_ctrl_c_and_the_programs_handlers_stay_with_the_parent(python, output_of):
    script = f"""{PROGRAM}
    os.setsid()
    signal.signal(signal.SIGUSR1, lambda *_: os.mkdir(f"handled by {{os.getpid()}}"))
    in_workers(lambda: time.sleep(1))
    need(0), need(1)
    try:
        os.killpg(0, signal.SIGUSR1), os.killpg(0, signal.SIGINT), time.sleep(10)
    except KeyboardInterrupt:
        finish()
        print(cache.count(), sum(name.startswith("handled") for name in os.listdir()))
    """
    assert output_of(python(script, NBKERN_COMPILE_CORES="4")) == "4 1"


class Stopped(Exception):
    pass


def weights(*shape):
    return np.empty(shape, np.float16)  # never touched


@pytest.fixture
def background(monkeypatch, tmp_path):
    """A cold cache, in which a call stops at the compiler. Gives what is sent to the background."""

    def stop(*_):
        raise Stopped

    def start(builds, count):
        started.append((builds, count))
        return SimpleNamespace(is_alive=lambda: True)

    started = []
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", type(cache._memory)())
    monkeypatch.setattr(cache, "_compile", stop)
    monkeypatch.setattr(siblings, "_missed", Memo(8))
    monkeypatch.setattr(siblings, "_at_work", {})
    monkeypatch.setattr(workers, "compile_in_background", start)
    with nbkern.options(device="emulator"):
        yield started


def miss(function, *arguments, **keywords):
    with pytest.raises(Stopped):
        nbkern.explain(function, *arguments, **keywords)


@pytest.mark.parametrize(("count", "expected"), [(3, []), (16, [15])])
def test_only_a_second_miss_of_one_family_with_cores_to_spare_starts_workers(background, monkeypatch, count, expected):
    monkeypatch.setenv(cores.VARIABLE, str(count))
    w = weights(1024, 256)
    miss(nbkern.linear, weights(3, 256), w)
    miss(nbkern.linear, weights(3, 256), w, activation="relu")
    miss(nbkern.matmul, weights(300, 1024), w)
    assert not background
    for rows in (700, 90):
        miss(nbkern.linear, weights(rows, 256), w)
        assert [count for _, count in background] == expected
    assert gc.isenabled()


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_siblings_of_one_product_are_all_that_a_models_layers_need(monkeypatch, has_bias):
    def note(*arguments):
        specs.extend(launch.kernel for launch in finish(*arguments).launches)
        raise Stopped

    specs, finish = [], ProgramBuilder.finish
    monkeypatch.setattr(ProgramBuilder, "finish", note)
    with nbkern.options(device="emulator"):
        for outputs, inputs in ((6144, 4096), (4096, 14336)):
            for rows in (1, 7, 317, 445, 890, *(int(1.3**power) for power in range(11, 33))):
                bias = weights(outputs) if has_bias else None
                miss(nbkern.linear, weights(rows, inputs), weights(outputs, inputs), bias)
    (family,) = {frozenset(spec.siblings()) for spec in specs if spec.siblings}
    assert len(set(specs)) > 10 and set(specs) <= family


@pytest.mark.parametrize(("dim", "kernels"), [(64, 7), (128, 7), (256, 5)])
def test_a_prompt_and_a_decoding_step_send_attentions_other_kernels_ahead(background, monkeypatch, dim, kernels):
    monkeypatch.setenv(cores.VARIABLE, "4")
    asked, get_image = [], cache.get_image
    monkeypatch.setattr(cache, "get_image", lambda spec, *rest: asked.append(spec) or get_image(spec, *rest))
    for queries, keys in ((2048, 2048), (1, 9000), (1, 9), (384, 384), (600, 30_000), (3072, 3072)):
        miss(nbkern.attention, weights(16, queries, dim), *[weights(4, keys, dim)] * 2)
    ((builds, _),) = background
    family = {asked[1], *(build.spec for build in builds)}
    assert len(family) == kernels and len(set(asked)) >= 3 and set(asked) <= family


GIB = 2**30


@pytest.mark.parametrize(
    ("files", "expected", "in_background"),
    [
        ({}, 16, 16),
        ({"job/step/cpu.max": "max 100000", "job/cpu.max": "450000 100000"}, 4, 4),
        ({"cpu.max": "50000 100000"}, 1, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "600000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 6, 6),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 16, 16),
        ({"memory.max": "max", "job/memory.max": 4 * GIB, "job/memory.stat": f"anon {GIB}\nfile {3 * GIB}"}, 10, 6),
        ({"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.stat": f"rss 0\ntotal_rss {GIB}"}, 6, 3),
        ({"meminfo": f"MemFree: 1 kB\nMemAvailable: {GIB // 1024} kB"}, 3, 1),
    ],
)
def test_quotas_and_memory_limit_the_cores(monkeypatch, tmp_path, files, expected, in_background):
    usual = {
        "meminfo": f"MemAvailable: {GIB} kB",
        "self/statm": f"0 {GIB // cores.mmap.PAGESIZE} 0",
        "self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n0::/job/step",
    }
    for name, text in (usual | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.delenv(cores.VARIABLE)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(16))
    for root in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(cores, root, tmp_path)
    assert (cores.cores_for_compiling(), cores.cores_for_compiling(outlives_call=True)) == (expected, in_background)


@pytest.mark.parametrize("value", ["0", "-1", "all"])
def test_a_bad_count_of_cores_is_refused(monkeypatch, value):
    monkeypatch.setenv(cores.VARIABLE, value)
    with pytest.raises(ValueError, match=f"NBKERN_COMPILE_CORES is '{value}'; it must be an integer"):
        cores.cores_for_compiling()
