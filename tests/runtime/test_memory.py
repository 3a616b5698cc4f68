import gc
import random
import tracemalloc

import numpy as np
import pytest
from support.checking import assert_product
from support.frameworks import WITH_ALLOCATORS, framework
from support.memory import bytes_in_use
from support.processes import run_script
from support.products import random_matrices

import nbkern


def growth_of_host_memory(call, count):
    """Over `count` calls, after as many have filled the bounded tables."""
    sizes = []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(count):
                call()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes[1] - sizes[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_ALLOCATORS)
def test_a_result_larger_than_the_gpu_is_a_memory_error_and_the_next_call_works(device, name):
    kind, side = framework(name), 2**20
    a, b = map(kind.put, (np.ones((side, 8), np.float16), np.ones((8, side), np.float16)))
    for _ in range(2):
        with pytest.raises(MemoryError):
            nbkern.matmul(a, b)
    values = random_matrices()
    assert_product(kind.get(nbkern.matmul(*map(kind.put, values))), *values)


def test_an_upload_larger_than_the_device_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="no room for"):
        nbkern.to_device(np.broadcast_to(np.float16(0), (2**25, 2**25)))
    np.testing.assert_array_equal(nbkern.to_host(nbkern.to_device([1, 2])), [1, 2])


def test_a_failed_allocation_leaves_out_untouched_and_frees_the_others(meter):
    (a, b), out = random_matrices(k=37), np.full((24, 16), 7, np.float16)
    meter.capacity = a.nbytes + b.nbytes + out.nbytes  # and none for repacking
    with pytest.raises(MemoryError):
        nbkern.matmul(a, b, out)
    assert meter.peak == meter.capacity and not meter.live and (out == 7).all()


def test_the_tables_of_plans_are_bounded(probe):
    lengths, line = iter(range(1, 10**6)), nbkern.to_device(np.zeros(4000, np.int8))

    def call():
        probe(line[: next(lengths)], line)
        probe.requests.clear()

    assert growth_of_host_memory(call, 1200) < 300_000  # without a bound, ten times that


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "nbkern"])
def test_gpu_memory_stays_flat_over_changing_shapes(device, name):
    kind, generator = framework(name), random.Random(0)
    a, b = map(kind.put, random_matrices(m=96, k=104, n=96))

    def call():
        m, k, n = (generator.randint(17, 96) for _ in range(3))
        nbkern.matmul(a[:m, m % 2 : m % 2 + k], b[:k, :n])

    def device_bytes():
        return pytest.importorskip("torch").cuda.memory_allocated() if name == "torch" else bytes_in_use(device)

    gc.collect()
    before = device_bytes()
    for _ in range(200):
        call()
    assert device_bytes() <= before


@pytest.mark.gpu
def test_a_gpu_with_no_memory_pools():
    script = """
        import numpy as np, nbkern
        from cuda.bindings import driver as cu
        from support.checking import assert_product
        from support.products import random_matrices
        from support.streams import capture, keep_busy, new_stream

        ask, pools = cu.cuDeviceGetAttribute, cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        cu.cuDeviceGetAttribute = lambda what, at: (cu.CUresult.CUDA_SUCCESS, 0) if what == pools else ask(what, at)
        for name in ("cuMemPoolCreate", "cuMemAllocAsync", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"):
            setattr(cu, name, lambda *_: (cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))

        values, others = random_matrices(k=37), random_matrices(1, k=37)  # they need scratch
        assert_product(nbkern.matmul(*values), *values)
        (a, b), (c, d) = map(nbkern.to_device, values), map(nbkern.to_device, others)
        out = c @ d
        with new_stream() as stream:
            keep_busy(stream)
            late = nbkern.matmul(a, b, stream=stream)
            assert_product(nbkern.to_host(c @ d), *others)
            assert_product(nbkern.to_host(late), *values)
            with capture(stream) as replay:
                nbkern.matmul(a, b, out, stream=stream)
            replay()
        assert_product(nbkern.to_host(out), *values)
        large = np.arange(2**23, dtype=np.int32)
        np.testing.assert_array_equal(nbkern.to_host(nbkern.to_device(large)), large)
        print("right")
    """
    assert run_script(script) == "right"
