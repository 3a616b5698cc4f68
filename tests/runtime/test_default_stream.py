"""The default stream is one for all threads, whatever a library's settings make of the handle 0."""

import pytest
from support.processes import run_script

pytestmark = pytest.mark.gpu

PRELUDE = """
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, nbkern
    from support.frameworks import framework
    from support.streams import keep_busy

    first, second = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    ONES, PER_THREAD = np.ones((64, 64), np.float16), 2
"""


@pytest.mark.parametrize(
    ("name", "library"),
    [("nbkern", "CUDA_PYTHON"), ("torch", "CUDA_PYTHON"), ("numba", "CUDA_PYTHON"), ("numba", "NUMBA")],
)
def test_one_thread_reads_what_another_has_queued(name, library):
    if name == "torch":
        pytest.importorskip(name)
    script = f"""
    kind = framework({name!r})
    ones, twos, out = (kind.put(n * ONES) for n in (1, 2, 0))

    def fill(x):
        keep_busy(PER_THREAD)
        nbkern.matmul(x, x, out)

    for x in (ones, twos, ones):
        first.submit(fill, x).result()
        print(second.submit(nbkern.to_host, out).result().mean(dtype=float))
    """
    found = run_script(PRELUDE + script, **{f"{library}_CUDA_PER_THREAD_DEFAULT_STREAM": "1"})
    assert found.split() == ["64.0", "256.0", "64.0"]


def test_cupys_own_stream_for_each_thread_is_followed():
    pytest.importorskip("cupy")
    script = """
    import cupy
    x, ones = cupy.asarray(0 * ONES), nbkern.to_device(ONES)

    def multiply(value):
        keep_busy(PER_THREAD)
        x.fill(value)
        return nbkern.matmul(x, x).get(), nbkern.matmul(ones, x)

    for value in (1, 2, 1):
        own, mixed = first.submit(multiply, value).result()
        print(own.mean(dtype=float), second.submit(nbkern.to_host, mixed).result().mean(dtype=float))
    """
    found = run_script(PRELUDE + script, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
    assert found.split() == ["64.0", "64.0", "256.0", "128.0", "64.0", "64.0"]
