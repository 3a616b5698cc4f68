import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest


@pytest.mark.full
def test_both_graphs_are_timed_and_checked_at_a_small_size(device, monkeypatch):
    distributed = pytest.importorskip("distributed")
    from benchmarks import dask as benchmark

    streams = SimpleNamespace(Stream=SimpleNamespace(ptds=contextlib.nullcontext()))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=np.array, asnumpy=np.array, cuda=streams))
    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        found, seconds = benchmark.measure(client, size=8, chunk=4, rounds=2)
        assert [len(seconds[case]) for case in found] == [2, 1]
        monkeypatch.setitem(benchmark.CONTENDERS, "CuPy", lambda a, b: benchmark.with_cupy(b, a))
        with pytest.raises(SystemExit, match="CuPy is WRONG"):
            benchmark.measure(client, size=8, chunk=4, rounds=1)
