"""`precompile` finds a program's kernels without running any, and compiles them in workers."""

import numpy as np
import pytest
from support.arrays import place_of
from support.workers import assert_die_with

import nbkern
from nbkern import tile
from nbkern.launch import cache

# As in a notebook: no file, no guard, and a closure that cannot be pickled.
PROGRAM = """
    import os, numpy as np, nbkern
    from nbkern import tile
    from nbkern.launch import cache

    def scaling(gain, dtype):
        @nbkern.kernel(tile.Block(warps=1))
        def scale(x: tile.Input(dtype, ndim=1), y: tile.Output(dtype, ndim=1)):
            y[tile.thread_index()] = gain * x[tile.thread_index()]
        return scale

    kernels = {"float32": scaling(2, tile.float32), "int32": scaling(3, tile.int32)}

    def step(x):
        kernels[x.dtype.name][1](x, y := np.ones_like(x))
        return y

    sets = [(np.arange(4, dtype=name),) for name in kernels]
"""


@pytest.mark.parametrize("folder", ["cache", pytest.param("/proc/unwritable", marks=pytest.mark.full)])
def test_workers_compile_all_that_the_calls_then_need(device, python, output_of, folder):
    script = f"""{PROGRAM}
    parent, compile = os.getpid(), cache._compile
    cache._compile = lambda *build: compile(*build) if os.getpid() != parent else print("compiled in the parent")
    nbkern.precompile(step, iter(sets))
    print(*(step(*it).tolist() for it in sets))
    """
    printed = output_of(python(script, NBKERN_DEVICE=device, NBKERN_CACHE_DIR=folder))
    assert printed == "[0.0, 2.0, 4.0, 6.0] [0, 3, 6, 9]"


@pytest.mark.full
def test_workers_die_with_their_parent(python):
    script = f"""{PROGRAM}
    import time
    cache._compile = lambda *build: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(100))
    nbkern.precompile(step, sets)
    """
    with python(script, NBKERN_DEVICE="emulator") as process:
        assert_die_with(process, [process.stdout.readline() for _ in range(2)])


@pytest.mark.full
def test_a_daemonic_process_has_workers_too(python, output_of):
    script = f"""{PROGRAM}
    import multiprocessing

    def work():
        parent, compile = os.getpid(), cache._compile
        cache._compile = lambda *build: compile(*build) if os.getpid() != parent else print("compiled in the parent")
        nbkern.precompile(step, sets)
        print(cache.count(), multiprocessing.current_process().daemon)

    (process := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    process.join()
    """
    assert output_of(python(script, NBKERN_DEVICE="emulator")) == "2 True"


@pytest.mark.full
def test_ranks_that_want_the_same_kernels_compile_them_once(python, output_of):
    script = f"""{PROGRAM}
    from nbkern.launch.cache import workers
    import time
    compile, side_by_side = cache._compile, workers.compile_side_by_side
    cache._compile = lambda *build: (os.write(1, b"compiled "), compile(*build))[1]

    def together(builds):
        open(f"rank{{os.getpid()}}", "w").close()
        while sum(name.startswith("rank") for name in os.listdir()) < 2:
            time.sleep(0.01)
        return side_by_side(builds)

    workers.compile_side_by_side = together
    nbkern.precompile(step, sets)
    """
    ranks = [python(script, NBKERN_DEVICE="emulator") for _ in range(2)]
    assert sorted(map(output_of, ranks)) == ["", "compiled compiled"]


@pytest.mark.parametrize("place", [np.array, nbkern.to_device])
def test_nothing_is_launched_and_results_flow_on_as_zeros(device, monkeypatch, place):
    x = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    a, out, seen = place(x), place(np.full((4, 4), 7, np.float32)), []

    def chain(a):
        seen.append(nbkern.matmul(a, a))
        return nbkern.matmul(seen[-1], a, out)

    nbkern.precompile(chain, [(a,), [a]])
    assert len(seen) == 2 and not any(nbkern.to_host(it).any() for it in seen) and type(seen[0]) is type(a)
    assert (nbkern.to_host(out) == 7).all()
    monkeypatch.setattr(cache, "_compile", lambda *_: pytest.fail("a kernel was left to compile"))
    np.testing.assert_allclose(nbkern.to_host(chain(a)), x.astype(float) @ x @ x, rtol=1e-4, atol=1e-5)
    nbkern.precompile(chain, [(a,)])  # now that the calls would be repeats
    assert not nbkern.to_host(seen[-1]).any()
    assert place is np.array or place_of(seen[-1]) == device


@pytest.mark.full
def test_a_product_in_panels_has_its_further_kernels_compiled(device, monkeypatch, tmp_path):
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path))
    cache.clear()
    a = np.ones((16, 4096), np.float16)
    with nbkern.options(memory_limit=100_000):
        nbkern.precompile(nbkern.matmul, [(a, a.T)])
        monkeypatch.setattr(cache, "_compile", lambda *_: pytest.fail("a kernel was left to compile"))
        assert nbkern.explain(nbkern.matmul, a, a.T).panels.count > 1
        assert (nbkern.matmul(a, a.T) == 4096).all()


@pytest.mark.full
def test_a_mistake_in_a_kernel_is_told_at_its_line(device):
    def mistaken(warps):
        @nbkern.kernel(tile.Block(warps=warps))
        def kernel(y: tile.Output(tile.float32, ndim=1)):
            y[0] = y.upper()

        return kernel

    with pytest.raises(nbkern.Error, match=r"in kernel: y\[0\] = y.upper"):
        nbkern.precompile(lambda kernel: kernel[1](np.ones(1, np.float32)), [(mistaken(1),), (mistaken(2),)])


def test_bad_arguments_are_refused(device):
    a = np.ones((2, 4, 4), np.float32)
    with pytest.raises(TypeError, match="function is a ndarray"):
        nbkern.precompile(a, [(a, a)])
    with pytest.raises(TypeError, match="argument_sets holds a ndarray; it must hold a tuple"):
        nbkern.precompile(nbkern.matmul, (a, a))
    with pytest.raises(ValueError, match=r"\(2, 4, 4\)"):
        nbkern.precompile(nbkern.matmul, [(a, a[:, :3])])
