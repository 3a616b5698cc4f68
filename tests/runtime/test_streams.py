"""Each test first warms its calls up, so that compiling does not outlast the work that keeps a stream busy."""

import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support.checking import assert_product
from support.frameworks import OnlyDLPack, OnlyInterface, framework
from support.products import random_matrices
from support.streams import is_busy, keep_busy, new_stream

import nbkern
from nbkern.runtime.driver import check

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]

ONES = np.ones((64, 64), np.float16)
ALL_64 = 64 * ONES


@pytest.fixture(params=["torch", "cupy"])
def side(request):
    """A framework, a non-blocking stream of its own, and a function that makes that stream current."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        stream = module.cuda.Stream()
        return framework("torch"), stream, lambda: module.cuda.stream(stream)
    stream = module.cuda.Stream(non_blocking=True)
    return framework("cupy"), stream, lambda: stream


def zeros_and_ones(kind):
    zeros, ones = kind.put(0 * ONES), kind.put(ONES)
    zeros[...] = zeros.copy() if kind.name == "cupy" else zeros.clone()  # loads the framework's copy kernel
    kind.get(nbkern.matmul(zeros, zeros))
    return zeros, ones


def fill_late(array, stream):
    """Queues a long wait on the stream, then a fill with ones."""
    keep_busy(stream)
    check(
        cu.cuMemsetD16Async(array.__cuda_array_interface__["data"][0], int(ONES.view(np.uint16)[0, 0]), 64 * 64, stream)
    )


@pytest.mark.parametrize("is_explicit", [False, True])
def test_the_call_follows_the_work_on_a_side_stream(side, is_explicit):
    kind, stream, current = side
    x, ones = zeros_and_ones(kind)
    with current():
        keep_busy(stream)
        x[...] = ones
        results = [] if is_explicit else [nbkern.matmul(x, x) for _ in range(2)]
    if is_explicit:
        results = [nbkern.matmul(x, x, stream=stream) for _ in range(2)]
    stream.synchronize()
    for result in results:
        np.testing.assert_array_equal(kind.get(result), ALL_64)


def test_the_host_does_not_wait(side):
    kind, stream, current = side
    a, b = map(kind.put, random_matrices(k=37))

    def returns_early():
        with current():
            nbkern.matmul(a, b)
            stream.synchronize()
            keep_busy(stream)
            nbkern.matmul(a, b)
            return is_busy(stream)

    assert any(returns_early() for _ in range(3))  # a loaded host may be late once
    stream.synchronize()


def test_memory_for_an_explicit_stream_is_not_shared_with_the_current_one(side):
    kind, stream, _ = side
    values = random_matrices(k=37)
    a, b = map(kind.put, values)
    sizes = nbkern.explain(nbkern.matmul, a, b).scratch
    kind.get(nbkern.matmul(a, b))
    keep_busy(stream)
    result = nbkern.matmul(a, b, stream=stream)
    nbkern.matmul(a, b, stream=stream)  # its result is dropped while the kernel has yet to run
    bystanders = [kind.put(np.full(size, 7, np.uint8)) for size in (*sizes, 24 * 16 * 2) for _ in range(4)]
    stream.synchronize()
    assert_product(kind.get(result), *values)
    assert all((kind.get(array) == 7).all() for array in bystanders)


def test_a_second_frameworks_current_stream_is_waited_for_and_waits_in_turn(side):
    kind, stream, current = side
    x, ones = zeros_and_ones(kind)
    first, zeros = nbkern.to_device(ONES), kind.put(0 * ONES)
    nbkern.to_host(nbkern.matmul(first, x))
    with current():
        keep_busy(stream)
        x[...] = ones
        np.testing.assert_array_equal(nbkern.to_host(nbkern.matmul(first, x)), ALL_64)
        keep_busy(0)
        result = nbkern.matmul(first, x)
        x[...] = zeros
    np.testing.assert_array_equal(nbkern.to_host(result), ALL_64)
    stream.synchronize()


def test_a_numba_arrays_own_stream_is_used():
    from numba import cuda

    with new_stream() as handle:
        stream = cuda.external_stream(handle)
        x = cuda.to_device(0 * ONES, stream=stream)
        nbkern.matmul(x, x)
        fill_late(x, handle)
        result = nbkern.matmul(x, x)
        assert result.stream is stream
        found = result.copy_to_host()
        stream.synchronize()
        np.testing.assert_array_equal(found, ALL_64)


def test_the_stream_in_a_cuda_array_interface_is_waited_for():
    x = nbkern.to_device(0 * ONES)
    nbkern.to_host(x @ x)
    with new_stream() as stream:
        fill_late(x, stream)
        foreign = OnlyInterface(x, stream=stream)
        np.testing.assert_array_equal(nbkern.to_host(nbkern.matmul(foreign, foreign)), ALL_64)


def test_device_arrays_order_themselves_across_streams_that_may_be_gone():
    ones, mean = nbkern.to_device(ONES), nbkern.to_device(ONES / 64)
    out = nbkern.to_device(0 * ONES)
    nbkern.to_host(nbkern.matmul(out, out, ones @ ones))
    with new_stream() as first, new_stream() as second:
        keep_busy(0)
        result = ones @ ones
        keep_busy(first)
        result = nbkern.matmul(result, mean, stream=first)  # the operand is freed with the kernel still to run
        nbkern.matmul(result, mean, out, stream=second)
        nbkern.matmul(mean, mean, result, stream=first)  # must wait for the read on the other stream
    np.testing.assert_array_equal(nbkern.to_host(out @ mean), ALL_64)
    np.testing.assert_array_equal(nbkern.to_host(result), ONES / 64)


def test_a_consumer_of_dlpack_waits_for_our_work(side):
    kind, stream, current = side
    ones, out = nbkern.to_device(ONES), nbkern.to_device(0 * ONES)
    nbkern.to_host(nbkern.matmul(ones, ones, ones @ ones))
    keep_busy(0)
    nbkern.matmul(ones, ones, out)
    with current():
        found = kind.get(pytest.importorskip(kind.name).from_dlpack(out))
    stream.synchronize()
    np.testing.assert_array_equal(found, ALL_64)


def test_a_foreign_array_is_held_until_the_kernel_has_run():
    ones = nbkern.to_device(ONES)
    nbkern.to_host(nbkern.matmul(OnlyDLPack(ones), ones))
    foreign = OnlyInterface(nbkern.to_device(ONES))
    alive = weakref.ref(foreign)
    keep_busy(0)
    result = nbkern.matmul(foreign, ones)
    del foreign
    assert alive()
    np.testing.assert_array_equal(nbkern.to_host(result), ALL_64)
    nbkern.to_host(result)
    assert not alive()


def test_a_pinned_host_operand_may_change_as_soon_as_the_call_returns():
    torch = pytest.importorskip("torch")
    pinned, ones = torch.from_numpy(ONES).pin_memory(), torch.from_numpy(ONES).cuda()
    nbkern.matmul(pinned, ones)
    keep_busy(0)
    result = nbkern.matmul(pinned, ones)
    pinned.zero_()
    np.testing.assert_array_equal(result.cpu().numpy(), ALL_64)
