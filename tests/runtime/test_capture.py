import contextvars
import gc
import threading
import weakref

import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import assert_product
from support.frameworks import FOREIGN, WITH_ALLOCATORS, everywhere, framework
from support.products import random_matrices
from support.streams import capture as stream_capture
from support.streams import keep_busy, new_stream

import nbkern
from nbkern import tile

pytestmark = pytest.mark.usefixtures("device")


@nbkern.kernel(tile.Block(warps=4))
def assign(target: tile.Output(tile.float16), source: tile.Input(tile.float16), gain: tile.float32):
    if tile.thread_index() < target.shape[1]:
        place = tile.block_index(), tile.thread_index()
        target[place] = gain * source[place]


def fill(target, values, gain=1.0):
    assign[len(target)](target, values, gain)


def placed(seed=0, k=40):
    return tuple(map(nbkern.to_device, random_matrices(seed, k=k)))


def chain(x, weight, layers):
    for _ in range(layers):
        x = nbkern.matmul(x, weight)
    return x


def shift(size=24):
    """A product with it rolls the columns, exactly."""
    return nbkern.to_device(np.roll(np.eye(size, dtype=np.float16), 1, axis=1))


@pytest.mark.parametrize("k", [37, 40], ids=["with scratch", "without"])
@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS))
def test_a_replay_reads_the_arrays_present_contents(name, k):
    kind = framework(name)
    a, b = map(kind.put, random_matrices(k=k))
    graph = nbkern.capture(lambda a, b: {"product": nbkern.matmul(a, b)}, a, b=b)
    first = graph()
    for seed in (1, 2):
        values = random_matrices(seed, k=k)
        fill(a, values[0])
        fill(b, values[1])
        nbkern.matmul(*placed(9, k))  # moves the packed arguments elsewhere
        assert graph() is first and isinstance(first["product"], kind.result_type)
        assert_product(kind.get(first["product"]), *values)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_arrays_give_device_arrays(name):
    values = random_matrices()
    graph = nbkern.capture(nbkern.matmul, *map(framework(name).put, values))
    gc.collect()
    assert_product(nbkern.to_host(graph()), *values)


def test_capturing_changes_nothing_and_each_replay_steps_once():
    values = random_matrices(k=24)[0]
    state, out, weight = nbkern.to_device(values), Guarded(values.shape, np.float16), shift()

    def step():
        nbkern.matmul(state, weight, out=state)
        fill(out.array, state, 2.0)

    graph = nbkern.capture(step)
    out.assert_untouched()
    assert (nbkern.to_host(state) == values).all()
    for steps in (1, 2, 3):
        assert graph() is None
        assert (out.read() == 2 * np.roll(values, steps, axis=1)).all()


def test_a_result_holds_zeros_until_the_first_replay():
    a, b = placed()
    seen = [nbkern.matmul(a, b)]
    seen.clear()  # its memory is the next to be lent
    nbkern.capture(lambda: seen.append(nbkern.matmul(a, b)))
    assert not nbkern.to_host(seen[0]).any()


def test_dropped_intermediates_share_memory_and_kept_ones_do_not(meter):
    values, weight = random_matrices(k=24)[0], shift()
    x, before = nbkern.to_device(values), meter.used + values.nbytes
    graph = nbkern.capture(lambda: (third := chain(x, weight, 3), chain(third[:], weight, 9)))
    assert meter.used - before <= 3 * values.nbytes
    for result, steps in zip(graph(), (3, 12), strict=True):
        assert (nbkern.to_host(result) == np.roll(values, steps, axis=1)).all()


def test_a_graph_keeps_its_arrays_and_frees_them_when_dropped(meter):
    gc.disable()
    try:
        graph = nbkern.capture(nbkern.matmul, *placed(k=37))
        others = [placed(seed, k=37) for seed in (1, 2)]
        result, alive = graph(), weakref.ref(graph)
        del graph, others
        assert alive() is None and meter.used == result.size * 2
        assert_product(nbkern.to_host(result), *random_matrices(k=37))
        del result
        assert meter.used == 0
    finally:
        gc.enable()


def test_lists_are_frozen_and_freed_with_the_graph(meter):
    values, weights = random_matrices(k=2)[0], [[1.0, 2.0], [3.0, 4.0]]
    graph = nbkern.capture(nbkern.matmul, nbkern.to_device(values), weights)
    expected, weights[0][0] = values @ np.array(weights), 9.0
    np.testing.assert_allclose(nbkern.to_host(graph()), expected, rtol=1e-12)
    del graph
    assert meter.used == 0


def test_a_graph_may_be_called_in_another_capture():
    values, weight = random_matrices(k=24)[0], shift()
    state = nbkern.to_device(values)
    inner = nbkern.capture(nbkern.matmul, state, weight, out=state)
    outer = nbkern.capture(lambda graph: chain([graph(), graph(), graph()].pop(), weight, 2), inner)
    del inner
    assert (nbkern.to_host(outer()) == np.roll(values, 5, axis=1)).all()
    assert (nbkern.to_host(state) == np.roll(values, 3, axis=1)).all()


def test_precompile_and_explain_replay_nothing():
    (a, b), out = placed(), Guarded((24, 16), np.float16)
    graph = nbkern.capture(nbkern.matmul, a, b, out.array)
    nbkern.precompile(graph, [()])
    with pytest.raises(TypeError, match="explain takes one operation"):
        nbkern.explain(graph)
    out.assert_untouched()


def test_a_graph_that_precompile_left_empty_is_refused():
    kept = []
    nbkern.precompile(lambda a, b: kept.append(nbkern.capture(nbkern.matmul, a, b)) or kept[0](), [placed()])
    for replay in (kept[0], lambda: nbkern.capture(kept[0])):
        with pytest.raises(ValueError, match="captured inside precompile"):
            replay()


def test_other_threads_are_not_recorded():
    (a, b), found = placed(), []
    thread = threading.Thread(target=lambda: found.append(nbkern.to_host(nbkern.matmul(a, b))))
    graph = nbkern.capture(lambda: (thread.start(), thread.join()))
    assert "0 launches" in repr(graph) and graph() == (None, None)
    assert_product(found[0], *random_matrices())


def in_debug(a, b):
    with nbkern.options(debug=True):
        nbkern.matmul(a, b)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, b: nbkern.to_host(a), "to_host cannot be captured"),
        (lambda a, b: nbkern.to_device(np.ones(3)), "to_device cannot be captured"),
        (lambda a, b: nbkern.matmul(a, np.ones(b.shape, b.dtype)), "b is on the host"),
        (lambda a, b: nbkern.matmul([[1.0]], [[1.0]]), "a is on the host"),
        (lambda a, b: nbkern.matmul(a, a), "shape"),
        (in_debug, "debug=True"),
    ],
)
def test_a_refusal_changes_nothing(meter, step, message):
    (a, b), out = placed(), Guarded((24, 16), np.float16)
    before = meter.used
    with pytest.raises(ValueError, match=message):
        nbkern.capture(lambda: (nbkern.matmul(a, b, out.array), nbkern.matmul(a, b), step(a, b)))
    gc.collect()
    out.assert_untouched()
    assert meter.used == before
    assert_product(nbkern.to_host(nbkern.matmul(a, b)), *random_matrices())


def test_misuse_is_named():
    a, b = placed()
    with pytest.raises(TypeError, match=r"write capture\(step, x\)"):
        nbkern.capture(nbkern.matmul(a, b))
    with pytest.raises(TypeError, match=r"made by nbkern\.capture"):
        nbkern.Graph()
    with pytest.raises(ValueError, match="a capture that has ended"):
        nbkern.capture(contextvars.copy_context)().run(nbkern.matmul, a, b)


@pytest.mark.gpu
def test_a_graph_runs_on_one_device():
    on_gpu = placed()
    with nbkern.options(device="emulator"):
        emulated = placed()
    with nbkern.options(device="auto"), pytest.raises(ValueError, match="a graph runs on one device"):
        nbkern.capture(lambda: (nbkern.matmul(*on_gpu), nbkern.matmul(*emulated)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
@pytest.mark.parametrize("own", [lambda x: x + 1, lambda x: x.__iadd__(1), lambda x: float(x[0, 0])])
def test_a_frameworks_own_operations_are_refused_and_its_views_are_not(name, own):
    kind, values = framework(name), random_matrices()
    a, b = map(kind.put, values)
    own(kind.put(values[0]))
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)captur"):
        nbkern.capture(lambda: (nbkern.matmul(a, b), own(a)))
    graph = nbkern.capture(lambda: nbkern.matmul(b.T, a[:8].T).T.reshape(8, 1, 16))
    assert_product(kind.get(graph())[:, 0], values[0][:8], values[1])


@pytest.mark.gpu
@pytest.mark.parametrize("own", [lambda x: x.T.reshape(-1), lambda x: x.float(), lambda x: x.tolist()])
def test_pytorchs_copies_are_refused_in_inference_mode_too(own):
    torch = pytest.importorskip("torch")
    with torch.inference_mode(), pytest.raises(ValueError, match="no replay would repeat"):
        nbkern.capture(own, framework("torch").put(random_matrices()[0]))


@pytest.mark.gpu
def test_a_replay_waits_for_work_on_other_streams_and_they_for_it():
    values, weight = random_matrices(k=24)[0], shift()
    source, state = nbkern.to_device(values), nbkern.to_device(np.zeros_like(values))
    graph = nbkern.capture(chain, state, weight, 2)
    with new_stream() as first, new_stream() as second:
        for steps, stream in ((3, None), (4, second)):
            keep_busy(first)
            source = nbkern.matmul(source, weight, out=state, stream=first)
            assert (nbkern.to_host(graph(stream=stream)) == np.roll(values, steps, axis=1)).all()


@pytest.mark.gpu
def test_a_replay_follows_pytorchs_current_stream():
    torch, kind, values = pytest.importorskip("torch"), framework("torch"), random_matrices()
    a, b = map(kind.put, values)
    late = torch.zeros_like(a)
    graph, side = nbkern.capture(nbkern.matmul, late, b), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        keep_busy(side)
        late.copy_(a)
        assert_product(kind.get(graph()), *values)


@pytest.mark.gpu
def test_a_replay_may_be_part_of_the_drivers_capture():
    graph = nbkern.capture(nbkern.matmul, *placed(k=37))
    with new_stream() as stream:
        with stream_capture(stream) as replay:
            result = graph(stream=stream)
        assert not nbkern.to_host(result).any()
        replay()
    assert_product(nbkern.to_host(result), *random_matrices(k=37))
