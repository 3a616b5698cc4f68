"""Products on workers in other processes."""

import os

import dask
import dask.graph_manipulation
import numpy as np
import pytest
from support import topk
from support.clusters import Peaks, cluster, generated, killing_once
from support.processes import run_script

import nbkern

pytestmark = pytest.mark.usefixtures("device")

# As in a notebook: the workers can import nothing of it, and its annotations name what the function does not.
SCRIPT = """
    from __future__ import annotations
    import ml_dtypes, numpy as np, dask.array as da, nbkern
    from nbkern import PerColumn
    from distributed import wait
    from support.arrays import place_of
    from support.clusters import cluster, generated

    GAINS = (2.0, 3.0)

    @nbkern.epilogue
    def shifted(acc, shift: PerColumn):
        return acc * GAINS[1] + shift

    with cluster(2, threads=2) as client, nbkern.options(device="{device}", sms=4):
        first, second = client.nthreads()
        for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
            values = np.arange(6).astype(dtype)
            there = client.scatter(nbkern.to_device(values), workers=[first])
            moved = client.submit(lambda x: (x[::-1], x.dtype), there, workers=[second]).result()
            assert (place_of(moved[0]), moved[1]) == ("{device}", dtype)
            assert (nbkern.to_host(moved[0]) == values[::-1]).all()
        assert client.submit(repr, shifted).result() == "<epilogue shifted>"

        a, b, shift = generated((6, 36), (3, 4)), generated((36, 10), (4, 5), 1), np.arange(10, dtype=np.float32)
        c = nbkern.matmul(a, b, epilogue=shifted(shift=nbkern.to_device(shift)))
        print((c.compute() == a.compute().astype(float) @ b.compute() * 3 + shift).all())
"""


def test_arrays_and_a_script_s_functions_travel_to_workers(device):
    assert run_script(SCRIPT.format(device=device)) == "True"


@pytest.mark.full
@pytest.mark.parametrize("workers", [2, 4])
def test_a_product_outlives_a_worker(workers, tmp_path):
    a, b, note = generated((9, 72), (3, 4)), generated((72, 10), (4, 5), 1), tmp_path / "killed"
    with cluster(workers) as client:
        before = client.run(os.getpid)
        # Dask must make this chunk after a block of the result, and other blocks' parts are by then on the way.
        some = nbkern.matmul(a[:3], b)
        fatal = a.map_blocks(killing_once, note, (2, 11), meta=a._meta)
        fatal = dask.graph_manipulation.bind(fatal, some, omit=a)
        c, (values, indices) = dask.compute(nbkern.matmul(fatal, b), nbkern.gemm_topk(fatal, b, 7))
        assert int(note.read_text()) in before.values()
    a, b = dask.compute(a, b, scheduler="sync")
    np.testing.assert_array_equal(c, expected := a.astype(np.float64) @ b)
    topk.assert_exact(values, indices, expected)


@pytest.mark.full
@pytest.mark.parametrize("workers", [2, 4])
def test_a_worker_s_memory_is_bounded_by_its_chunks_at_ten_times_the_size(workers):
    side = 16
    chunk = side * side * 4  # bytes of float32 sums
    with cluster(workers) as client:
        client.register_plugin(Peaks())
        for rows, terms, columns in ((3, 8, 1), (30, 8, 1), (3, 80, 1), (3, 8, 10)):
            a, b = generated((rows * side, terms * side), side), generated((terms * side, columns * side), side, 1)
            totals = nbkern.matmul(a, b, dtype=np.float32).map_blocks(np.sum, keepdims=True, chunks=(1, 1)).compute()
            held, on_device = np.max(list(client.run(Peaks.take).values()), 0) / chunk
            assert 1 <= held <= 32 and 1 <= on_device <= 32
            a, b = dask.compute(a, b, scheduler="sync")
            np.testing.assert_array_equal(totals, (a.astype(float) @ b).reshape(rows, side, columns, side).sum((1, 3)))


@pytest.mark.full
def test_workers_compile_in_threads_and_in_the_background(tmp_path, monkeypatch):
    def work(place):
        import multiprocessing
        import threading

        from nbkern.kernels.repack.plan import Repack
        from nbkern.launch import cache
        from nbkern.launch.cache import siblings
        from nbkern.ops.builder import spec_of
        from nbkern.plan import dtypes
        from nbkern.plan.strided import StridedAccess

        def family():
            for it in map(StridedAccess, (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64)):
                yield spec_of("repack.strided", Repack(it, it), family)

        assert threading.current_thread() is not threading.main_thread()
        cache.get_image([*family()][place], "sm_80", False, siblings.note_miss)
        for thread in siblings._at_work.values():
            thread.join()
        return multiprocessing.current_process().daemon

    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NBKERN_COMPILE_CORES", "4")
    with cluster(1, threads=2) as client:
        before = client.nthreads()
        assert all(client.gather(client.map(work, range(2))))
        assert (nbkern.launch.cache.count(), client.nthreads()) == (4, before)
