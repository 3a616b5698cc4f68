"""Real sizes, graphs, and each framework's arrays."""

import numpy as np
import pytest
from support.checking import bfloat16
from support.frameworks import FOREIGN, framework
from support.quantize import E4M3, E5M2, INT8, LARGEST, assert_quantized, check, spread_values

import nbkern

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
BLOCKS = pytest.mark.parametrize("block", [(1, 128), (128, 128), (128, 1), (1, None), (None, 1), None], ids=str)


@BLOCKS
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_many_blocks_of_threads(device, block, layout):
    check(device, spread_values((1032, 1288), bfloat16), E4M3, block, layout)


@pytest.mark.parametrize("block", [(1, 128), (128, 128), None], ids=str)
def test_more_elements_than_32_bits_count(block):
    torch = pytest.importorskip("torch")
    rows = spread_values((128, 4096), np.float16)
    x = torch.from_numpy(rows).cuda().repeat(2**12 + 1, 1)
    values, scales = nbkern.quantize(x, torch.int8, block=block)
    last_scales = scales if block is None else scales[-128 // block[0] :]
    assert_quantized(values[-128:].cpu().numpy(), last_scales.cpu().numpy(), rows, INT8, block)
    assert bool((values.view(torch.int64).view(2**12 + 1, -1) == values[-128:].view(torch.int64).view(-1)).all())


@pytest.mark.parametrize("block", [(1, 128), None], ids=str)
def test_a_graph_reads_new_values_at_each_replay(block):
    torch = pytest.importorskip("torch")
    x = torch.zeros(300, 256, dtype=torch.float16, device="cuda")
    nbkern.quantize(x, torch.float8_e5m2, block=block)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = nbkern.quantize(x, torch.float8_e5m2, block=block)
    assert (results[0].dtype, results[0].is_cuda) == (torch.float8_e5m2, True)
    for seed in range(2):
        given = spread_values(x.shape, np.float16, seed) / 16**seed  # the last replay's magnitudes must be forgotten
        x.copy_(torch.from_numpy(given))
        graph.replay()
        assert_quantized(*map(nbkern.to_host, results), given, E5M2, block)


def test_the_values_are_those_of_pytorchs_division():
    torch = pytest.importorskip("torch")
    x = torch.randn(4096, 128, dtype=torch.bfloat16, device="cuda")
    values, scales = nbkern.quantize(x, torch.float8_e4m3fn, block=(1, None))
    assert torch.equal(scales, (x.double().abs().amax(1, keepdim=True) / LARGEST[E4M3]).float())
    assert torch.equal(values.view(torch.uint8), (x.float() / scales).to(values.dtype).view(torch.uint8))


@pytest.mark.parametrize("name", ["torch", "cupy", "numba", *FOREIGN])
@pytest.mark.parametrize("target", [E4M3, E5M2, INT8])
def test_results_are_the_frameworks_own(name, target):
    kind, x = framework(name), spread_values((70, 256), np.float16)
    results = nbkern.quantize(kind.put(x), target, block=(1, 128))
    assert all(isinstance(result, kind.result_type) for result in results)
    assert_quantized(*map(nbkern.to_host, results), x, target, (1, 128))
