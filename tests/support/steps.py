"""Steps of several calls. Those of array arithmetic read the same with NumPy and with nbkern as their `library`."""

import numpy as np

import nbkern
from nbkern.plan.dtypes import float32
from support.checking import bfloat16


@nbkern.epilogue
def _doubled(total):
    return 2 * total


def on_device(step, x, y, stream=None):
    """Host arrays become DeviceArrays, whose methods are what is tested."""
    return step(*map(nbkern.to_device, (x, y)), library=nbkern)


def operators(x, y, library):
    return np.where(x > y, x * y, 2 - x), np.concatenate([x, y[:3]]), x.T.astype(np.int16), x.max(0)


def assignments(x, y, library):
    made = x.copy()
    zeros, empty = (make(x.shape, np.float32) for make in (library.zeros, library.empty))
    made += y
    empty[...] = 3
    empty[1::2] = y[0]
    return made, zeros, empty


def totals(x, y, library):
    """What follows a product whose sum Dask's tasks have made in parts."""
    if library is np:
        return 2 * (x + y), -np.sort(-(x + y))[:, :3]
    from nbkern.ops.lazy.totals import Sides, Wanted, add_up, best_of, through_epilogue

    total, sides = add_up([x.copy(), y.copy()]), Sides(rows=True, columns=True)
    return through_epilogue(total, sides, _doubled, float32), best_of(total, sides, Wanted(3, True, False))[0]


def replayed(x, y, library):
    """Two replays, the second of which goes on from the first."""
    state = x.copy()

    def step():
        state[...] += y
        return (state * y).sum(1)

    with nbkern.options(debug=False):
        replay = step if library is np else nbkern.capture(step)
    replay()
    return replay(), state


def appended_to_zeros(k, v, shape, **keywords):
    pools = tuple(nbkern.zeros(shape, bfloat16) for _ in "kv")
    nbkern.append_kv(*pools, k, v, **keywords)
    return pools


def turned_into_zeros(q, k, cos, sin, stream=None):
    caches = [nbkern.zeros(k.shape) for _ in "kv"]
    return nbkern.rope_and_append(*caches, q, k, k, cos, sin, len(k), layout="bshd", stream=stream), caches[0]
