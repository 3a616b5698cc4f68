"""What only hardware can show: a model's sizes, the same bits each time, graphs, streams and huge arrays."""

import numpy as np
import pytest
from support.frameworks import framework
from support.fusion import HOPPER, check, parts
from support.fusion_functions import OPERATIONS, relu_call, statistics_call
from support.streams import keep_busy

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
each_operation = pytest.mark.parametrize("make", OPERATIONS.values(), ids=OPERATIONS)

SIZES = 2100, 2568, 264  # every block takes a few tiles
SMALL = 141, 136, 200


@pytest.fixture
def torch():
    import torch

    yield torch
    torch.cuda.empty_cache()  # other workers share the card


def on_host(results):
    return tuple(result.cpu().numpy() for result in parts(results))


def config_for(make):
    """That of the tests on the emulator, so that few more kernels are compiled."""
    return None if make in (OPERATIONS["gated_linear"], OPERATIONS["gemm_softmax"]) else HOPPER.config


@each_operation
def test_the_whole_card_gives_the_same_bits_50_times(device, torch, make):
    call = make(SIZES)
    assert check(device, HOPPER.unconfigured, call)[0].path == "sm90"
    there = call.moved(framework("torch").put)
    first = parts(there.run())
    call.assert_gives(on_host(first))
    for _ in range(50):
        again = parts(there.run(out=torch.full_like(first[0], torch.nan)))
        assert all(map(torch.equal, again, first))


@each_operation
def test_a_graph_reads_new_values_at_each_replay(torch, make):
    put = framework("torch").put
    there = make(SMALL).moved(put).but(config=config_for(make))
    there.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = parts(there.run())
    for seed in (1, 2):
        call = make(SMALL, seed=seed)
        for name, values in call.arrays.items():
            there.operands[name].copy_(put(values))
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        call.assert_gives(on_host(results))


def test_a_graph_freezes_a_number_reads_a_device_scalar_and_refuses_a_host_array(torch):
    call, floor = relu_call(SMALL), torch.zeros((), device="cuda")
    there = call.moved(framework("torch").put).but(config=HOPPER.config)
    there.run(floor=0.25), there.run(floor=floor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        frozen, live = there.run(floor=0.25), there.run(floor=floor)
        with pytest.raises(ValueError, match="shift is on the host"):
            there.run(shift=call.operands["shift"])
    there.run(floor=-1.0)
    floor.fill_(0.75)
    graph.replay()
    call.but(floor=0.25).assert_gives(on_host(frozen))
    call.but(floor=0.75).assert_gives(on_host(live))


@each_operation
@pytest.mark.parametrize("name", ["torch", "cupy"])
@pytest.mark.parametrize("is_current", [True, False], ids=["current", "by keyword"])
def test_a_call_follows_the_work_on_a_side_stream(make, name, is_current):
    library, arrays = pytest.importorskip(name), framework(name)
    stream = library.cuda.Stream() if name == "torch" else library.cuda.Stream(non_blocking=True)
    current = (lambda: library.cuda.stream(stream)) if name == "torch" else (lambda: stream)
    with current():
        there = make(SMALL).moved(arrays.put).but(config=config_for(make))
    for seed in (1, 2):  # the long way, which may compile, and then the short one
        call = make(SMALL, seed=seed)
        with current():
            fresh = call.moved(arrays.put)
            keep_busy(stream)
            for operand in call.arrays:
                there.operands[operand][...] = fresh.operands[operand]
            results = there.run() if is_current else None
        results = parts(results if is_current else there.run(stream=stream))
        with current():
            call.assert_gives(tuple(map(arrays.get, results)))


def test_a_per_element_operand_and_a_result_of_more_than_2_to_the_31_elements(torch):
    """Only the last rows have a gain, or anything to add."""
    call = relu_call((72, 4096, 16))
    there, rows = call.moved(framework("torch").put).operands, 2**19
    for name in ("a", "gain", "skip"):
        tail, there[name] = there[name], there[name].new_zeros(rows + 72, *there[name].shape[1:])
        there[name][rows:] = tail
    got = call.run(**there, config=HOPPER.config)
    assert not got[:rows].any()
    call.assert_gives(on_host(got[rows:]))


def test_more_than_65535_matrices(device):
    call = statistics_call((3, 8, 8), batch=(66000,))
    check(device, HOPPER, call.but(b=np.random.default_rng(1).standard_normal((66000, 8, 8)).astype(np.float16)))
