import numpy as np
import pytest
from support.arrays import Guarded
from support.checking import assert_product
from support.frameworks import framework
from support.processes import run_script
from support.products import random_matrices
from support.streams import capture, new_stream

import nbkern

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
WITH_AND_WITHOUT_SCRATCH = pytest.mark.parametrize("k", [37, 40])


@WITH_AND_WITHOUT_SCRATCH
def test_a_pytorch_graph_keeps_each_calls_addresses_and_reads_new_values(k):
    torch, kind = pytest.importorskip("torch"), framework("torch")
    operands = [tuple(map(kind.put, random_matrices(seed, k=k))) for seed in range(2)]
    nbkern.matmul(*operands[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [nbkern.matmul(a, b) for a, b in operands]
    for seed in (10, 20):
        problems = [random_matrices(seed + at, k=k) for at in range(2)]
        for arrays, values in zip(operands, problems, strict=True):
            for array, value in zip(arrays, values, strict=True):
                array.copy_(kind.put(value))
        nbkern.matmul(*map(kind.put, random_matrices(k=k)))  # moves the packed arguments elsewhere
        graph.replay()
        for result, values in zip(results, problems, strict=True):
            assert_product(kind.get(result), *values)


def test_a_processs_first_call_may_be_captured():
    pytest.importorskip("torch")
    script = """
        import torch, nbkern
        from support.checking import assert_product
        from support.products import random_matrices
        values = random_matrices(k=37)
        a, b = (torch.from_numpy(x).cuda() for x in values)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = nbkern.matmul(a, b)
        result.fill_(torch.nan)
        graph.replay()
        assert_product(result.cpu().numpy(), *values)
        print("right")
    """
    assert run_script(script) == "right"


@WITH_AND_WITHOUT_SCRATCH
def test_a_cupy_graph_shares_no_scratch_with_later_arrays(k):
    cupy, values = pytest.importorskip("cupy"), random_matrices(k=k)
    a, b = map(cupy.asarray, values)
    sizes = nbkern.explain(nbkern.matmul, a, b).scratch
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        nbkern.matmul(a, b)
        stream.begin_capture()
        result = nbkern.matmul(a, b)
        graph = stream.end_capture()
        bystanders = [cupy.full(size, 7, np.uint8) for size in sizes for _ in range(4)]
        for _ in range(2):
            result.fill(np.nan)
            graph.launch(stream)
            assert_product(result.get(), *values)
        assert all((array.get() == 7).all() for array in bystanders)


@WITH_AND_WITHOUT_SCRATCH
@pytest.mark.parametrize("blocking", [False, True])
def test_device_arrays_are_captured_and_may_die_meanwhile(k, blocking):
    values, identity = random_matrices(k=k), np.eye(16, dtype=np.float16)
    a, b, same, doomed = map(nbkern.to_device, (*values, identity, identity))
    out = Guarded((24, 16), "float16")
    with new_stream(blocking) as stream:
        with capture(stream) as replay:
            nbkern.matmul(nbkern.matmul(a, b, stream=stream), same, out.array, stream=stream)
            del doomed
        out.assert_untouched()
        replay()
        replay()
    assert_product(out.read(), *values)


def test_a_list_is_frozen():
    a, b = random_matrices()
    first, listed, out = nbkern.to_device(a), [list(row) for row in b], Guarded((24, 16), "float16")
    with new_stream() as stream:
        with capture(stream) as replay:
            nbkern.matmul(first, listed, out.array, stream=stream)
        listed.clear()
        replay()
    assert_product(out.read(), a, b)


def test_what_a_graph_cannot_hold_is_refused_and_the_capture_survives():
    values = random_matrices()
    (a, b), out = map(nbkern.to_device, values), Guarded((24, 16), "float16")
    with new_stream() as stream:
        with capture(stream) as replay:
            with pytest.raises(ValueError, match="b is on the host"):
                nbkern.matmul(a, values[1], stream=stream)
            with pytest.raises(ValueError, match="out is on the host"):
                nbkern.matmul(a, b, np.empty((24, 16), np.float16), stream=stream)
            with nbkern.options(debug=True), pytest.raises(ValueError, match="debug=True"):
                nbkern.matmul(a, b, stream=stream)
            nbkern.matmul(a, b, out.array, stream=stream)
        replay()
    assert_product(out.read(), *values)
