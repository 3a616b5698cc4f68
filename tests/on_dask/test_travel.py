"""DeviceArrays as chunks, and marked functions in pickles."""

import copy
import pickle

import cloudpickle
import dask.array as da
import numpy as np
import pytest
from dask.base import tokenize
from dask.sizeof import sizeof
from support import user_functions
from support.checking import bfloat16
from support.marks import full
from support.scaled import e4m3, e5m2

import nbkern

pytestmark = pytest.mark.usefixtures("device")


def test_a_token_tells_values_shape_and_type():
    bits = np.arange(8, dtype=np.uint8)
    arrays = bits, bits[::-1], bits.reshape(2, 4), bits.view(e4m3), bits.view(e5m2)
    first, second = ([tokenize(nbkern.to_device(it), ensure_deterministic=True) for it in arrays] for _ in range(2))
    assert first == second and len({*first, tokenize(bits)}) == len(arrays) + 1


def test_dask_counts_the_elements():
    assert 2**16 <= sizeof(nbkern.empty((128, 256), bfloat16)) < 2**16 + 256


@pytest.mark.parametrize("dtype", [np.float16, full(bfloat16), full(e4m3)])
def test_dask_cuts_and_joins_a_device_array_on_the_device(dtype):
    values = np.arange(60).reshape(6, 10).astype(dtype)
    array = da.from_array(nbkern.to_device(values), (3, 4)).rechunk((6, 5))
    whole = da.concatenate([array, array[:3]]).compute(scheduler="sync")
    assert type(whole) is type(array._meta) is nbkern.DeviceArray and array.dtype == dtype
    assert nbkern.to_host(whole).tobytes() == np.concatenate([values, values[:3]]).tobytes()


@pytest.mark.parametrize("name", ["scaled_relu", "perturbed", "sloped", "_blended"])
def test_a_function_that_can_be_imported_goes_by_name(name):
    function = getattr(user_functions, name)
    assert pickle.loads(pickle.dumps(function)) is copy.copy(function) is function


@pytest.mark.full
def test_any_other_goes_with_what_it_reads():
    table = np.float32([1, 10])

    @nbkern.elementwise
    def scaled(x, *, by=1):
        return x * table[by]

    pickled = cloudpickle.dumps(scaled)
    table[1] = 20
    assert (pickle.loads(pickled)(np.float32([2]), by=1), scaled(np.float32([2]), by=1)) == (20, 40)
