import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu
from support.checking import assert_product
from support.frameworks import WITH_ALLOCATORS, everywhere, framework
from support.processes import run_script
from support.products import random_matrices

import nbkern
from nbkern.runtime.driver import check

THREADS = 4


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function).result()


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("name", everywhere("torch", "cupy", "nbkern"))
def test_threads_that_share_a_plan_keep_their_own_arrays(device, name, eager_switching):
    kind, start = framework(name), threading.Barrier(THREADS)
    problems = [random_matrices(seed) for seed in range(THREADS)]
    operands = [tuple(map(kind.put, values)) for values in problems]

    def work(a, b):
        start.wait()
        return [nbkern.matmul(a, b) for _ in range(300 if device == "gpu" else 2)]

    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, work, *arrays) for arrays in operands]
    for job, values in zip(jobs, problems, strict=True):
        for result in job.result():
            assert_product(kind.get(result), *values)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*WITH_ALLOCATORS, "numpy"])
def test_a_thread_with_no_context_is_left_with_none(device, name):
    values = random_matrices(k=37)
    a, b = values if name == "numpy" else map(framework(name).put, values)

    def work():
        return [nbkern.matmul(a, b) for _ in range(2)], int(check(cu.cuCtxGetCurrent()))

    results, context = in_new_thread(work)
    assert context == 0
    for result in results:
        assert_product(nbkern.to_host(result), *values)


@pytest.mark.gpu
def test_another_context_stays_current(device):
    values = random_matrices()
    a, b = map(nbkern.to_device, values)

    def work():
        own = check(cu.cuCtxCreate(*([None] if cu.CUDA_VERSION >= 13000 else []), 0, check(cu.cuDeviceGet(0))))
        try:
            results = [nbkern.to_host(a @ b) for _ in range(2)]
            assert int(check(cu.cuCtxGetCurrent())) == int(own)
            return results
        finally:
            check(cu.cuCtxDestroy(own))

    for result in in_new_thread(work):
        assert_product(result, *values)


def test_after_a_fork_the_gpu_is_refused_and_the_emulator_works(device):
    script = """
        import os, nbkern
        from support.checking import assert_product
        from support.products import random_matrices
        values = random_matrices()
        a, b = map(nbkern.to_device, values)
        a @ b
        if not os.fork():
            for operands in (a, b), values:
                try:
                    assert_product(nbkern.to_host(nbkern.matmul(*operands)), *values)
                    print("right", flush=True)
                except nbkern.Error as error:
                    print(error, flush=True)
            del a, b, operands
            os._exit(0)
        os.wait()
        assert_product(nbkern.to_host(a @ b), *values)
    """
    lines = run_script(script, NBKERN_DEVICE=device).splitlines()
    assert len(lines) == 2
    assert all(("'spawn'" if device == "gpu" else "right") in line for line in lines)
