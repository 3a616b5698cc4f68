"""What a product's graph makes Dask hold."""

import collections
import gc

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from support.chunks import computed, cut
from support.clusters import generated

import nbkern
from nbkern.ops.lazy import workers

pytestmark = pytest.mark.usefixtures("device")


def most_held(array):
    counts = []
    with Callback(posttask=lambda key, result, graph, state, worker: counts.append(len(state["cache"]))):
        array.sum().compute(scheduler="sync")
    return max(counts)


@pytest.mark.parametrize("chunks", [(60, 16, 1), (2, 200, 1), (100, 4, 1), (1, 4, 100), (10, 10, 10)], ids=str)
def test_the_chunks_held_do_not_grow_with_the_size(chunks, monkeypatch):
    monkeypatch.setattr(workers, "_run", lambda *_, **__: np.zeros((2, 2)))  # only the order matters
    rows, terms, columns = (2 * it for it in chunks)
    assert most_held(nbkern.matmul(generated((rows, terms), 2), generated((terms, columns), 2, 1))) <= 32


class File:
    """As an HDF5 or Zarr array is to Dask."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.ndim = values, values.shape, values.dtype, values.ndim
        self.reads = collections.Counter()

    def __getitem__(self, index):
        self.reads[repr(index)] += self.values[index].size > 0
        return self.values[index]


def annotated(file):
    with dask.annotate(priority=1):
        return cut(file, (3, 4))


def delayed(function, pure=None):
    """Of 6 x 36, from a function of each chunk's index."""
    call = dask.delayed(function, pure=pure)
    rows = [[call(np.s_[i : i + 3, j : j + 4]) for j in range(0, 36, 4)] for i in (0, 3)]
    return da.block([[da.from_delayed(it, (3, 4), np.float16) for it in row] for row in rows])


@pytest.mark.parametrize(
    ("read", "times"),
    [
        (lambda file: cut(file, (3, 4)).T.T, 2),
        (lambda file: cut(file, (3, 12)), 1),
        (lambda file: cut(file, (3, 4)).persist(scheduler="sync").T.T, 1),
        (lambda file: cut(file, -1).map_blocks(np.copy).rechunk((3, 4)), 1),
        (annotated, 1),
        (lambda file: delayed(file.__getitem__, pure=True), 2),
        (lambda file: np.minimum(cut(file, (3, 4)).astype(np.float32) * 1, 99).astype(np.float16)[:, :], 2),
        (lambda file: cut(file, (3, 4)).map_blocks(nbkern.to_device, meta=np.zeros((0, 0), np.float16)), 2),
        (lambda file: cut(file, (3, 4)).map_blocks(lambda it: it, dtype=np.float16), 1),
    ],
    ids=[
        "many chunks",
        "few",
        "persisted",
        "shared work",
        "annotated",
        "pure calls",
        "arithmetic",
        "uploaded",
        "own code",
    ],
)
def test_only_a_large_source_is_read_again(read, times):
    a, b = dask.compute(generated((6, 36), -1), generated((36, 10), -1, 1), scheduler="sync")
    file = File(a)
    np.testing.assert_array_equal(nbkern.matmul(read(file), cut(b, (36, 5))).compute(scheduler="sync"), a @ b)
    assert max(file.reads.values()) == times


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: da.random.default_rng(0).choice(5, (6, 36), chunks=(3, 4)).astype(np.float16),
        lambda rng: delayed(lambda _: rng.integers(5, size=(3, 4)).astype(np.float16)),
        lambda rng: generated((6, 36), (3, 4)).map_blocks(lambda it: rng.permutation(it), dtype=np.float16),
        lambda rng: generated((6, 36), (3, 4)).map_blocks(np.random.permutation, dtype=np.float16),
        lambda rng: generated((6, 36), (3, 4)).map_blocks(lambda it, block_id: rng.permutation(it), dtype=np.float16),
    ],
    ids=["choice", "impure calls", "a user's function", "NumPy's global generator", "with block_id"],
)
def test_all_blocks_see_the_same_draw(draw):
    a, b = draw(np.random.default_rng(0)), generated((36, 10), -1, 1).compute(scheduler="sync")
    drawn, product = dask.compute(a, nbkern.matmul(a, cut(b, (36, 5))), scheduler="sync")
    np.testing.assert_array_equal(product, drawn @ b)


@pytest.mark.parametrize("wrapper", ["vectorize", "frompyfunc", "Dask's frompyfunc"])
def test_a_library_s_wrapper_does_not_hide_a_draw(wrapper):
    rng, source = np.random.default_rng(0), generated((6, 36), (3, 4))

    def draw(_):
        return rng.integers(5)

    if wrapper == "Dask's frompyfunc":
        a = da.frompyfunc(draw, 1, 1)(source)
    else:
        wrapped = np.vectorize(draw, [int]) if wrapper == "vectorize" else np.frompyfunc(draw, 1, 1)
        a = source.map_blocks(wrapped, dtype=object)
    a, b = a.astype(np.float16), generated((36, 10), -1, 1).compute(scheduler="sync")
    drawn, product = dask.compute(a, nbkern.matmul(a, cut(b, (36, 5))), scheduler="sync")
    np.testing.assert_array_equal(product, drawn @ b)


def test_a_product_is_not_made_again():
    first = nbkern.einsum("ij->ji", da.ones((36, 6), chunks=(4, 3), dtype=np.float16))
    graph = nbkern.matmul(first, da.ones((36, 10), chunks=5, dtype=np.float16)).dask
    assert {*dask.core.flatten(first.__dask_keys__())} <= set().union(*graph.get_all_dependencies().values())


def test_sums_that_find_no_place_on_the_device_wait_on_the_host(monkeypatch):
    a, b = dask.compute(generated((6, 36), -1), generated((36, 10), -1, 1), scheduler="sync")
    gc.collect()
    monkeypatch.setattr(workers, "MOST_PARKED", 1)
    kinds = set()
    with Callback(posttask=lambda key, result, *_: "part" in str(key) and kinds.add(type(result))):
        np.testing.assert_array_equal(computed(nbkern.matmul(cut(a, (3, 4)), cut(b, (4, 5)))), a @ b)
    assert kinds == {np.ndarray, nbkern.DeviceArray}
