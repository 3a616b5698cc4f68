"""The real runtime on a driver with several emulated cards, which faults on whatever crosses from one to another."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import catalog, soak
from support.checking import assert_product
from support.emulated_driver import EmulatedDriver
from support.marks import full
from support.packed import READERS, as_checkpoint, random_checkpoint
from support.products import random_matrices

import nbkern
from nbkern import to_host
from nbkern.plan.card import A100, H100, Gpcs
from nbkern.runtime import gpu_graph, quarantine, staging
from nbkern.runtime.devices import open_gpu

HOPPER = replace(H100, sms=8, l2_bytes=2**16, clusters=Gpcs((8,)))
CARDS = HOPPER, replace(HOPPER, clusters=Gpcs((4, 2, 2))), replace(A100, sms=4, l2_bytes=2**16)
X = np.arange(12, dtype=np.float32)


@pytest.fixture(autouse=True)
def driver(request, monkeypatch):
    if request.config.getoption("--gpu"):
        pytest.skip("its handles must never meet a real driver")
    monkeypatch.delenv("NBKERN_DEVICE", raising=False)
    monkeypatch.setattr(quarantine, "sys", SimpleNamespace(modules={}))
    yield (driver := EmulatedDriver(monkeypatch, CARDS))
    gc.collect()
    assert not driver.faults


def on(ordinal, *arrays):
    with nbkern.options(device=f"gpu:{ordinal}"):
        moved = [nbkern.to_device(it) for it in arrays]
    return moved if len(moved) > 1 else moved[0]


def card_of(array):
    return array.__dlpack_device__()[1]


def test_host_arrays_go_to_the_named_card_or_the_current_one_or_the_first(driver, monkeypatch):
    def places():
        before, made = [*driver.stack], (nbkern.to_device(X), nbkern.zeros(3), nbkern.empty(3))
        assert_product(nbkern.matmul(X, X), X, X)
        nbkern.synchronize()
        assert driver.stack == before
        return {*driver.busy(), *map(card_of, made)}

    with nbkern.options(device="gpu:1"):
        assert places() == {1}
    assert [it.is_retained for it in driver.contexts] == [False, True, False]
    assert places() == {0}
    driver.set_device(1)
    assert places() == {1}
    monkeypatch.setenv("NBKERN_DEVICE", "gpu:0")
    assert places() == {0}
    with nbkern.options(device="gpu"):
        assert places() == {1}


def test_a_card_that_is_not_there_is_refused():
    with nbkern.options(device="gpu:3"), pytest.raises(nbkern.Error, match="no GPU 3: this process sees 3"):
        nbkern.to_device(X)
    for name in ("gpu:", "gpu:-1", "cuda:0", "emulator:0", 1):
        with pytest.raises(ValueError, match="'gpu:1'"):
            nbkern.options(device=name)


def test_arrays_and_streams_of_different_cards_are_refused_by_name(driver):
    first, second, stream = on(0, X), on(1, X), driver.new_stream(1)
    graph = nbkern.capture(np.square, first)
    for _ in range(2):
        np.square(first), np.square(second)
    driver.busy()
    for message, call in {
        "a is on GPU 0 and b is on GPU 1": lambda: nbkern.matmul(first, second),
        "out is on GPU 1 and a is on GPU 0": lambda: nbkern.matmul(first, first, second[0]),
        "out is on GPU 0 and the value is on GPU 1": lambda: first.__setitem__(..., second),
        "a is on GPU 0 and stream is on GPU 1": lambda: nbkern.matmul(first, first, stream=stream),
        "graph is on GPU 0 and stream is on GPU 1": lambda: graph(stream=stream),
        "on GPU 1, and the capture's earlier ones are on GPU 0": lambda: nbkern.capture(lambda: (graph(), second**2)),
        "blocks is on GPU 0 and scales is on GPU 1": lambda: nbkern.PackedWeight.from_mxfp4(first, second),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with nbkern.options(device="gpu:1"), pytest.raises(ValueError, match=r"a is on GPU 0, but .*'gpu:1'"):
        nbkern.matmul(first, first)
    assert not driver.busy() and not driver.stack


def test_to_device_moves_an_array_only_to_a_named_card():
    second = on(1, X)
    assert nbkern.to_device(second) is second and on(1, second) is second
    first = on(0, second)
    assert card_of(first) == 0
    np.testing.assert_array_equal(to_host(first), X)
    with nbkern.options(device="gpu:2"):
        assert card_of(pickle.loads(pickle.dumps(first))) == 2


def test_host_arrays_follow_a_stream_or_another_operand(driver):
    assert_product(nbkern.matmul(X, X, stream=driver.new_stream(1)), X, X)
    assert_product(to_host(nbkern.matmul(X, on(1, X))), X, X)
    assert driver.busy() == [1] and not driver.contexts[0].is_retained


def test_an_empty_array_that_names_no_card_goes_with_any():
    second = on(1, X)
    whole, empty = (
        SimpleNamespace(__cuda_array_interface__=it.__cuda_array_interface__) for it in (second, second[:0])
    )
    joined = np.concatenate([second[:0], empty, whole])
    assert card_of(joined) == 1
    np.testing.assert_array_equal(to_host(joined), X)


@pytest.mark.parametrize("ordinals", [(0, 1), full((0, 2))], ids=["one architecture", "two"])
def test_repeated_calls_and_traces_keep_to_their_card(driver, ordinals):
    for rows in (24, 24, 32, 40, 48, 48, 56):
        values = random_matrices(m=rows)
        for ordinal, other in (ordinals, ordinals[::-1]):
            driver.set_device(other)
            product = nbkern.matmul(*on(ordinal, *values), config=nbkern.GemmConfig(tile=(64, 64), swap=False))
            assert_product(to_host(product), *values)
            assert (card_of(product), driver.busy(), driver.stack) == (ordinal, [ordinal], [driver.contexts[other]])
    assert [len(open_gpu(it)._functions) for it in ordinals] == [1, 1]


@pytest.mark.full
def test_each_card_is_planned_for_as_itself():
    reports = [nbkern.explain(nbkern.matmul, *on(it, *random_matrices())) for it in (1, 2)]
    assert [(it.device_name, it.path) for it in reports] == [("GPU 1 (H100)", "sm90"), ("GPU 2 (A100)", "sm80")]
    assert [open_gpu(it).card.resident_clusters(4, 1) for it in (0, 1)] == [2, 1]


@pytest.mark.parametrize("reader", ["mxfp4", *map(full, READERS[:-1])])
def test_a_weight_is_packed_where_some_of_its_arrays_are(driver, reader):
    codes = random_checkpoint(np.random.default_rng(0), reader, (8, 128))
    name, *_ = given = as_checkpoint(codes, reader)
    weight = getattr(nbkern.PackedWeight, f"from_{reader}")(**given | {name: on(1, given[name])})
    np.testing.assert_array_equal(to_host(weight.unpack()), codes.weights)
    with pytest.raises(ValueError, match="x is on GPU 0 and weight is on GPU 1"):
        nbkern.linear(on(0, np.ones(128, np.float16)), weight)
    assert driver.busy() == [1]


def test_a_graph_replays_and_is_freed_on_its_card(driver):
    graph = nbkern.capture(np.square, on(1, X))
    driver.set_device(0)
    for stream in (None, driver.new_stream(1)):
        np.testing.assert_array_equal(to_host(graph(stream=stream)), X**2)
    del graph
    assert driver.busy() == [1] and driver.stack == driver.contexts[:1]
    assert driver.contexts[1].used == open_gpu(1)._spares.bytes


def test_large_transfers_take_each_cards_own_streams(monkeypatch):
    monkeypatch.setattr(staging, "STAGED_BYTES", 512)
    values = np.arange(9000.0)
    for ordinal in (0, 1, 0):
        np.testing.assert_array_equal(to_host(on(ordinal, values)), values)


def test_threads_with_different_current_cards(driver):
    def work(ordinal):
        driver.set_device(ordinal)
        squares = [np.square(nbkern.to_device(X + it)) for it in range(8)]
        assert driver.stack == [driver.contexts[ordinal]]
        return squares

    with ThreadPoolExecutor(2) as pool:
        for ordinal, squares in enumerate(pool.map(work, (0, 1))):
            assert [(card_of(it), to_host(it)[0]) for it in squares] == [(ordinal, it**2) for it in range(8)]


def test_another_threads_capture_is_waited_for_and_never_spoilt(driver):
    on(0, X).__dlpack__()
    gpu, waiter = open_gpu(0), threading.Thread(target=nbkern.synchronize)
    with gpu.current(), gpu_graph.StreamCapture(driver.new_stream(0)):
        assert not gpu._quarantine.release(0)
        waiter.start()
        waiter.join(0.1)
        assert waiter.is_alive()
    waiter.join()
    assert gpu._quarantine.release(0)


def test_memory_that_is_kept_idle_makes_room_for_a_kernel(driver):
    x, context = on(1, X), driver.contexts[1]
    out = on(1, X)
    on(1, np.zeros(2**16)), on(1, np.zeros(2**16)).__dlpack__()
    context.capacity = context.used
    np.testing.assert_array_equal(to_host(np.square(x, out=out)), X**2)


@pytest.mark.full
def test_each_model_of_card_is_tuned_on_itself(driver, monkeypatch, tmp_path):
    monkeypatch.setattr("nbkern.launch.cache.winners._FOLDER", tmp_path)
    values, config = random_matrices(k=512), nbkern.GemmConfig(tile=(64, 64), swap=False)
    for ordinal in (1, 2):
        with nbkern.options(tune=True):
            assert_product(to_host(nbkern.matmul(*on(ordinal, *values), config=config)), *values)
        assert driver.busy() == [ordinal]
    assert [bool(it.timings) for it in driver.contexts] == [False, True, True]


@pytest.mark.full
@pytest.mark.parametrize("name", catalog.KINDS)
def test_every_operation_runs_where_its_arrays_are(driver, name):
    case = catalog.draw(name)
    with nbkern.options(device="gpu:1"):
        placed = case.recipe.placed()
    makes_arrays = name in ("append_kv", "rope_and_append", "assignments", "matmul, in panels")
    driver.set_device(int(makes_arrays))
    case.check(*map(to_host, case.recipe.run(placed)))
    assert driver.busy() == [1] and not driver.contexts[0].is_retained


@pytest.mark.full
def test_the_soak_runs_on_the_gpus_runtime():
    names = ["take", "unpack", "append_kv"]
    with nbkern.options(device="gpu"):
        faults = soak.soak("gpu", names, calls=200, shapes=2)
    assert not faults
