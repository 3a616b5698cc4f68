"""What only hardware can show: a detector's sizes, the same bits each time, graphs, streams and huge arrays."""

import numpy as np
import pytest
from support.deformable import (
    BACKWARD,
    GATHER,
    MIXED,
    PIPELINES,
    Ragged,
    assert_results,
    check,
    each_kind,
    every_way,
    operands_of,
    random_problem,
    ways,
)
from support.deformable_reference import Problem
from support.frameworks import framework
from support.streams import keep_busy

pytestmark = pytest.mark.gpu

PYRAMID = ((50, 84), (25, 42), (13, 21), (7, 11))


@pytest.fixture
def torch(device):
    import torch

    yield torch
    torch.cuda.empty_cache()  # other workers share the card


def on_gpu(problem):
    return operands_of(problem, framework("torch").put)


def on_host(results):
    return [result.cpu().numpy() for result in results]


@every_way
@pytest.mark.parametrize("dtypes", [MIXED, np.float32], ids=["float16", "float32"])
def test_an_encoder(device, way, dtypes):
    check(device, way, random_problem(1, None, 2, levels=PYRAMID, points=2, dtypes=dtypes, local=0.9))


@ways(GATHER, *PIPELINES)
def test_the_same_bits_200_times(torch, way):
    operands = on_gpu(random_problem(2, None, 8, levels=PYRAMID, points=3, local=0.9))
    way.explain("gpu", *operands)
    (first,) = way.call(*operands)
    differences = sum(
        (way.call(*operands, out=torch.full_like(first, torch.nan))[0] != first).sum() for _ in range(200)
    )
    assert differences.item() == 0


def graph_of(torch, way, operands, **keywords):
    """Gives a function that poisons the results, replays the call and downloads them."""
    way.explain("gpu", *operands, **keywords)
    way.call(*operands, **keywords)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = way.call(*operands, **keywords)

    def replay():
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        return on_host(results)

    return replay


@each_kind
def test_a_graph_freezes_a_list(torch, way):
    problem = random_problem()
    operands = on_gpu(problem)
    operands[1] = list(problem.levels)
    replay = graph_of(torch, way, operands)
    operands[1].reverse()
    for _ in range(2):
        assert_results(replay(), problem)


@each_kind
def test_a_graph_of_an_encoder_with_points_per_level(torch, way):
    ragged = Ragged((3, 6, 0, 1), batch=1, queries=None, levels=PYRAMID, local=0.9)
    replay = graph_of(torch, way, on_gpu(ragged.problem), points_per_level=ragged.counts)
    for _ in range(2):
        ragged.assert_results(replay())


@each_kind
def test_a_graph_refuses_a_host_array(torch, way):
    value, levels, *others = on_gpu(random_problem())
    way.call(value, np.array(levels), *others)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        way.call(value, levels, *others)
        with pytest.raises(ValueError, match="spatial_shapes is on the host"):
            way.call(value, np.array(levels), *others)


@ways(GATHER, BACKWARD)
def test_a_graph_reads_device_shapes_at_each_replay(torch, way):
    problems = [random_problem(levels=it) for it in ([(6, 4), (3, 2)], [(2, 3), (4, 6)], [(0, 9), (5, 6)])]
    operands = on_gpu(problems[0])
    operands[1] = torch.tensor(problems[0].levels, device="cuda")
    replay = graph_of(torch, way, operands)
    for problem in problems:
        for there, here in zip(operands, operands_of(problem), strict=True):
            there.copy_(torch.tensor(here))
        assert_results(replay(), problem)


@each_kind
@pytest.mark.parametrize("name", ["torch", "cupy"])
@pytest.mark.parametrize("is_current", [True, False], ids=["current", "by keyword"])
def test_a_call_follows_the_work_on_a_side_stream(device, way, name, is_current):
    library, arrays = pytest.importorskip(name), framework(name)
    stream = library.cuda.Stream() if name == "torch" else library.cuda.Stream(non_blocking=True)

    def on_the_stream():
        return library.cuda.stream(stream) if name == "torch" else stream

    with on_the_stream():
        operands = operands_of(random_problem(), arrays.put)
    for seed in (1, 2):  # the long way, which may compile, and then the short one
        problem = random_problem(seed=seed)
        with on_the_stream():
            fresh = operands_of(problem, arrays.put)
            keep_busy(stream)
            for at in (0, 2, 3, 4):
                operands[at][...] = fresh[at]
            results = way.call(*operands) if is_current else None
        results = results or way.call(*operands, stream=stream)
        assert {type(result) for result in results} == {arrays.result_type}
        with on_the_stream():
            assert_results([arrays.get(result) for result in results], problem)


def after_nan(torch, array, axis, count):
    """A tensor with so many NaN before `array` along an axis."""
    tail, shape = torch.from_numpy(array).cuda(), list(array.shape)
    shape[axis] += count
    whole = tail.new_full(shape, torch.nan)
    whole.narrow(axis, count, array.shape[axis]).copy_(tail)
    return whole


@each_kind
@pytest.mark.parametrize(
    "padding",
    [
        dict.fromkeys(("value", "locations", "weights", "grad_out"), (0, 70_000)),
        dict.fromkeys(("locations", "weights", "grad_out"), (1, 2**25)),
        {"value": (1, 2**25), "locations": (3, 1), "weights": (3, 1)},
    ],
    ids=["batches", "queries", "pixels"],
)
def test_more_than_2_to_the_31_elements(torch, way, padding):
    """A small problem lies at the end of a long axis. The samples before it have NaN locations, and give zeros."""
    small = random_problem(1, levels=[(20, 25), (4, 5)], points=8)
    arrays = {name: x for name, x in vars(small).items() if name != "levels"}
    arrays = {name: after_nan(torch, x, *padding.get(name, (0, 0))) for name, x in arrays.items()}
    levels = ((2**12, 2**13),) * (arrays["weights"].shape[3] - 2) + small.levels
    assert max(array.numel() for array in arrays.values()) > 2**31
    operands = operands_of(Problem(levels=levels, **arrays))
    way.explain("gpu", *operands)
    tails, names = [], ["grad_out"] if way.algorithm else ["value", "locations", "weights"]
    for name, result in zip(names, way.call(*operands), strict=True):
        axis, count = padding.get(name, (0, 0))
        head, tail = result.split([count, result.shape[axis] - count], axis)
        assert not head.any(), name
        tails.append(tail)
    assert_results(on_host(tails), small)


@each_kind
def test_more_than_65535_batches(torch, way):
    problem, copies = random_problem(7, 2, 1, levels=[(2, 3)], points=1), 10_000
    operands = operands_of(problem, lambda x: torch.from_numpy(np.concatenate([x] * copies)).cuda())
    way.explain("gpu", *operands)
    results = [result.unflatten(0, (copies, 7)) for result in way.call(*operands)]
    assert all((result == result[-1]).all() for result in results)  # a sum of two terms has no order
    assert_results(on_host(result[-1] for result in results), problem)
