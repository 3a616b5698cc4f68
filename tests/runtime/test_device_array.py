import copy
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.frameworks import OnlyDLPack, OnlyInterface

import nbkern
from nbkern.plan.dtypes import BY_NAME
from nbkern.plan.layout import Layout
from nbkern.runtime import dlpack

VALUES = np.random.default_rng(0).standard_normal((3, 4, 6)).astype(np.float32)


def random_bits(shape, dtype):
    raw = np.random.default_rng(1).integers(0, 2 if dtype.kind == "bool" else 256, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype.numpy)[..., 0]


@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_every_bit_survives_the_trip_from_any_layout(device, dtype):
    values = random_bits((2, 3, 5), dtype)
    for layout in LAYOUTS:
        on_device = nbkern.to_device(Guarded.holding(values, layout, on_host=True).array)
        assert place_of(on_device) == device
        for array in (on_device, Guarded.holding(values, layout).array):
            back = nbkern.to_host(array)
            assert (back.dtype, back.shape, back.flags.c_contiguous) == (values.dtype, values.shape, True), layout
            assert back.tobytes() == values.tobytes(), layout


@pytest.mark.parametrize("values", [VALUES[:0], VALUES[0, 0, 0], [[1, 2]], 2.5, np.broadcast_to(VALUES[0], (2, 4, 6))])
def test_empty_scalar_listed_and_broadcast_values(device, values):
    array = nbkern.to_device(values)
    np.testing.assert_array_equal(nbkern.to_host(array), np.asarray(values), strict=True)
    assert not array.size or 0 not in array.strides


def test_to_device_copies_once_and_keeps_the_order_of_axes(device):
    values = VALUES.copy().T
    array = nbkern.to_device(values)
    values[...] = 0
    assert (array.shape, array.strides, array.dtype) == (values.shape, values.strides, values.dtype)
    assert (array.ndim, array.size, array.nbytes, len(array)) == (3, 72, 72 * array.dtype.itemsize, 6)
    assert nbkern.to_device(array) is array
    np.testing.assert_array_equal(nbkern.to_host(array), VALUES.T)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x.mT,
        lambda x: x.transpose(1, -1, 0).transpose(),
        lambda x: np.transpose(x, [2, 0, 1]),
        lambda x: x[1],
        lambda x: x[-1, np.int64(2), 3],
        lambda x: x[::-1, 1:, ::2].mT[None, ..., 1],
        lambda x: x[5:],
        lambda x: x.reshape(12, -1),
        lambda x: x[:, :, ::2].reshape((2, 6, 3)),
        lambda x: x[1, 1, 1:2].reshape(()),
        lambda x: list(x)[2],
    ],
)
def test_views_are_numpys(device, view):
    expected, found = np.asarray(view(VALUES)), view(nbkern.to_device(VALUES))
    assert found.strides == expected.strides
    np.testing.assert_array_equal(nbkern.to_host(found), expected, strict=True)


def test_drawn_indices_give_numpys_views(device):
    rng, array = random.Random(0), nbkern.to_device(VALUES)
    ends = [None, *range(-7, 8)]
    for _ in range(500):
        slices = [slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 2, -1, -3, 9])) for _ in range(4)]
        index = tuple(rng.choices([*slices, None, ..., rng.randint(-5, 4), np.int8(1)], k=rng.randint(0, 4)))
        try:
            expected = VALUES[index]
        except IndexError:
            with pytest.raises(IndexError):
                array[index]
        else:
            np.testing.assert_array_equal(nbkern.to_host(array[index]), expected, strict=True)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (np.asarray, TypeError, "nbkern.to_host"),
        (bool, ValueError, r"any\(\) or all\(\)"),
        (lambda x: float(x[0, 0]), TypeError, "0-d"),
        (lambda x: f"{x:.2f}", TypeError, "0-d"),
        (lambda x: range(x[0, 0, 0]), TypeError, "no index"),
        (lambda x: x[0, 0, 0] in {2}, TypeError, "unhashable"),
        (lambda x: x[:, [0, 1]], TypeError, "integers, slices"),
        (lambda x: x[..., 0, ...], IndexError, "single ellipsis"),
        (lambda x: x.transpose(0, 1, 1), ValueError, "repeated axis"),
        (lambda x: x[True], TypeError, "integers, slices"),
        (lambda x: x[3], IndexError, "out of bounds"),
        (lambda x: x[0, 0, 0, 0], IndexError, "too many indices"),
        (lambda x: x.reshape(5, 5), ValueError, "cannot reshape"),
        (lambda x: x.T.reshape(-1), ValueError, "never copies"),
        (lambda x: x[0, 0].mT, ValueError, "last two axes"),
        (lambda x: len(x[0, 0, 0]), TypeError, "no length"),
        (lambda x: nbkern.DeviceArray(VALUES), TypeError, "nbkern.to_device"),
    ],
)
def test_misuse_is_explained(device, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(nbkern.to_device(VALUES))


@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_every_bit_survives_a_pickle(device, dtype):
    values = random_bits((2, 3, 5), dtype)
    for index in (..., (1, slice(None, None, -2)), (0, 1, 2, ...), slice(0, 0)):
        buffers = []
        pickled = pickle.dumps(nbkern.to_device(values)[index], 5, buffer_callback=buffers.append)
        with nbkern.options(device="auto"):
            array = pickle.loads(pickled, buffers=buffers)
        assert (place_of(array), array.shape, array.dtype) == (device, values[index].shape, values.dtype)
        assert nbkern.to_host(array).tobytes() == values[index].tobytes() == b"".join(buffers)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_memory(device, duplicate):
    array = nbkern.to_device(VALUES)
    other = duplicate(array)
    array[...] = np.zeros_like(VALUES)
    np.testing.assert_array_equal(nbkern.to_host(other), VALUES, strict=True)


@pytest.mark.parametrize("question", [np.array_equal, np.array_equiv, np.allclose])
def test_a_question_that_numpy_would_answer_by_identity_is_refused(device, question):
    array = nbkern.to_device(np.array([2]))
    for other in (2, np.int64(2), np.array([2]), array[0]):
        for pair in ((array[0], other), (other, array[0]), (array, other)):
            with pytest.raises(TypeError, match=r"nbkern\.to_host"):
                question(*pair)


def test_truth_and_numbers_are_those_of_the_values(device):
    array = nbkern.to_device(np.array([2, 0]))
    assert array[0] == 2 and array[0] != 3 and not array[1] and array[:1]
    assert 2 in array and 1 not in array and array[0] in [1, 2]
    assert (int(array[0]), float(array[0]), complex(array[0]), "abc"[array[0]]) == (2, 2.0, 2 + 0j, "c")
    assert type(array[None, :1].item()) is int
    assert (f"{array[0]:.2f}", f"{array}") == ("2.00", repr(array))


@pytest.mark.parametrize("shape", [(), 5, (3, 0), [2, np.int64(3)]], ids=str)
def test_new_arrays(device, shape):
    nbkern.to_device(np.ones(6))  # freed at once, so that its memory is there to be used again
    np.testing.assert_array_equal(nbkern.to_host(nbkern.zeros(shape)), np.zeros(shape, np.float32), strict=True)
    array = nbkern.empty(shape, "bfloat16")
    assert (array.shape, array.dtype.name, place_of(array)) == (np.empty(shape).shape, "bfloat16", device)
    nbkern.synchronize()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((2.5,), TypeError), (((2, -1),), ValueError), ((2, "U3"), TypeError), (((2**40, 2**40),), ValueError)],
)
def test_a_bad_new_array_is_refused(device, arguments, error):
    with pytest.raises(error):
        nbkern.zeros(*arguments)


def test_numpy_may_ask_what_needs_no_values(device):
    array = nbkern.to_device(VALUES)
    assert (np.shape(array), np.ndim(a=array), np.size(array, 1)) == ((3, 4, 6), 3, 4)
    assert np.result_type(array, np.int64) == np.float64 and not np.iscomplexobj(array)


def test_a_view_keeps_the_memory_and_the_last_one_frees_it(device, monkeypatch):
    array = nbkern.to_device(VALUES)
    address, kind, freed = array._address, type(array._allocation.device), []
    free = kind.free
    monkeypatch.setattr(kind, "free_at_once", lambda *_: False)
    monkeypatch.setattr(kind, "free", lambda self, at, stream: (freed.append(at), free(self, at, stream)))
    view = array[1:].T
    del array
    assert address not in freed
    np.testing.assert_array_equal(nbkern.to_host(view), VALUES[1:].T)
    del view
    assert address in freed


def test_the_emulators_arrays_are_not_offered_to_gpu_frameworks():
    with nbkern.options(device="emulator"):
        array = nbkern.to_device(VALUES)
    assert not hasattr(array, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="to_host"):
        array.__dlpack__()


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize("name", ["float16", "bfloat16", "int64", "bool", "complex64"])
def test_a_capsule_describes_the_array_and_holds_its_owner(name, max_version):
    from cuda.core.utils import StridedMemoryView

    dtype = BY_NAME[name]
    owner = type("Owner", (), {})()
    alive = weakref.ref(owner)
    capsules = [
        dlpack.export(Layout((3, 2), (-dtype.itemsize, 8 * dtype.itemsize), dtype), 4096, 2, owner, max_version)
    ]
    producer = type(
        "Producer", (), {"__dlpack__": lambda *_, **__: capsules.pop(), "__dlpack_device__": lambda _: (2, 2)}
    )
    view = StridedMemoryView.from_dlpack(producer(), -1)
    assert (view.ptr, view.shape, view.strides, view.dtype) == (4096, (3, 2), (-1, 8), dtype.numpy)
    assert view.__dlpack_device__() == (dlpack.CUDA, 2)
    del owner
    assert alive()
    del view
    gc.collect()
    assert not alive()


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface])
def test_other_frameworks_share_the_memory(device, wrap):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    array = nbkern.to_device(VALUES)
    view = wrap(array[:, 1:].mT)
    tensor = torch.from_dlpack(view) if wrap is OnlyDLPack else torch.as_tensor(view, device="cuda")
    theirs = cupy.from_dlpack(view) if wrap is OnlyDLPack else cupy.asarray(view)
    tensor *= 2
    np.testing.assert_array_equal(nbkern.to_host(array)[:, 1:], 2 * VALUES[:, 1:])
    del array, view, tensor
    nbkern.to_device(np.zeros_like(VALUES))
    np.testing.assert_array_equal(theirs.get(), 2 * VALUES[:, 1:].mT)


@pytest.mark.gpu
def test_bfloat16_crosses_to_pytorch_and_back(device):
    torch = pytest.importorskip("torch")
    values = VALUES.astype(BY_NAME["bfloat16"].numpy)
    tensor = torch.from_dlpack(nbkern.to_device(values))
    assert tensor.dtype == torch.bfloat16
    np.testing.assert_array_equal(tensor.float().cpu().numpy(), values.astype(np.float32))
    copied = nbkern.to_device(tensor[1:, ::2].mT)
    tensor.zero_()
    assert nbkern.to_host(copied).tobytes() == values[1:, ::2].mT.tobytes()
