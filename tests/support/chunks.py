"""Dask arrays for tests. Import it only once Dask is known to be there."""

import itertools

import dask
import dask.array as da
import numpy as np

import nbkern


def cut(values, chunks, kind="host"):
    """`kind` is that of the chunks."""
    array = da.from_array(values, chunks)
    if kind == "cupy":
        import cupy

        return array.map_blocks(cupy.asarray, meta=cupy.asarray(array._meta))
    return array if kind == "host" else array.map_blocks(nbkern.to_device, meta=nbkern.to_device(array._meta))


def cut_at_random(rng, values, most=7):
    """Unevenly, with empty chunks among them."""

    def chunks(length):
        cuts = np.sort(rng.integers(0, length + 1, rng.integers(most))).tolist()
        return tuple(end - start for start, end in itertools.pairwise([0, *cuts, length]))

    return cut(values, tuple(map(chunks, values.shape)))


def _explode(chunk):
    raise AssertionError("a chunk was computed")


def never_computed(shape, dtype=np.float32, chunks=-1):
    return da.empty(shape, dtype=dtype, chunks=chunks).map_blocks(_explode, meta=np.zeros((0,) * len(shape), dtype))


def computed(*arrays):
    """As NumPy arrays. Each block must be what its array says of it."""
    blocks = dask.compute(*(it.to_delayed(optimize_graph=False).ravel().tolist() for it in arrays), scheduler="sync")
    results = []
    for array, own in zip(arrays, blocks, strict=True):
        results.append(np.empty(array.shape, array.dtype))
        for place, block in zip(da.core.slices_from_chunks(array.chunks), own, strict=True):
            assert isinstance(block, np.generic if type(array._meta) is np.ndarray and not place else type(array._meta))
            assert (block.shape, block.dtype) == (results[-1][place].shape, array.dtype)
            results[-1][place] = nbkern.to_host(block)
    return results[0] if len(results) == 1 else results
