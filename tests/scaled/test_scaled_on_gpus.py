"""Scaled and grouped products at a model's sizes, with PyTorch's tensors, streams and graphs."""

import pytest
from support.scaled import FP8_SLACK

import nbkern

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
BLOCKS = {"block_a": (1, 128), "block_b": (128, 128)}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def quantized(torch, shape, dtype, block):
    """Values, scales, and the numbers that they mean."""
    values, scales = nbkern.quantize(torch.randn(shape, device="cuda"), dtype, block=block)
    spread = scales.double()
    for axis, size in zip((-2, -1), block or (), strict=False):
        spread = spread.repeat_interleave(size or shape[axis], axis).narrow(axis, 0, shape[axis])
    return values, scales, values.double() * spread


def assert_near(got, a, b, slack):
    assert ((got.double() - a @ b).abs() <= 2**-8 * (a @ b).abs() + slack * (a.abs() @ b.abs())).all()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8"])
@pytest.mark.parametrize("blocks", [(None, None), ((1, None), (None, 1)), ((1, 128), (128, 128))], ids=str)
@pytest.mark.parametrize(
    "sizes", [(2100, 4104, 16384), pytest.param((16, 7168, 2048), marks=pytest.mark.full)], ids=str
)
def test_a_long_product_is_right_and_repeats(torch, dtype, blocks, sizes):
    m, n, k = sizes
    (a, scale_a, wide_a), (b, scale_b, wide_b) = (
        quantized(torch, shape, dtype, block) for shape, block in zip(((m, k), (k, n)), blocks, strict=True)
    )
    arguments, keywords = (a, b, scale_a, scale_b), dict(zip(BLOCKS, blocks, strict=True))
    assert nbkern.explain(nbkern.scaled_matmul, *arguments, **keywords).path == "sm90"
    got = nbkern.scaled_matmul(*arguments, **keywords)
    assert got.dtype == torch.bfloat16
    assert_near(got, wide_a, wide_b, FP8_SLACK / 8)  # errors of both signs cancel
    assert all(torch.equal(got, nbkern.scaled_matmul(*arguments, **keywords)) for _ in range(20))


def uneven(torch, groups, rows):
    return torch.bincount((groups * torch.rand(rows, device="cuda") ** 3).long(), minlength=groups)


def assert_groups(got, a, b, sizes, slack):
    pairs = zip(got[: sum(sizes)].split(sizes), a[: sum(sizes)].split(sizes), b, strict=True)
    for result, rows, weights in pairs:
        assert_near(result, rows.double(), weights.double(), slack)
    assert not got[sum(sizes) :].any()


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_graph_reads_new_sizes_and_indices_at_each_replay(torch, is_fp8):
    rows, groups, n, k = 9000, 48, 1024, 1536
    if is_fp8:
        a, scale_a, wide_a = quantized(torch, (rows, k), "float8_e4m3fn", BLOCKS["block_a"])
        b, scale_b, wide_b = quantized(torch, (groups, k, n), "float8_e4m3fn", BLOCKS["block_b"])
        keywords = {"scale_a": scale_a, "scale_b": scale_b, **BLOCKS}
    else:
        a, b = wide_a, wide_b = [torch.randn(it, device="cuda").bfloat16() for it in ((rows, k), (groups, k, n))]
        keywords = {}
    sizes, gather, scatter = (torch.zeros(count, dtype=torch.long, device="cuda") for count in (groups, rows, rows))
    keywords |= {"gather": gather, "scatter": scatter}
    assert nbkern.explain(nbkern.grouped_matmul, a, b, sizes, **keywords).path == "sm90"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = nbkern.grouped_matmul(a, b, sizes, **keywords)
    for total in (rows, 5000, 0, 7, rows):
        sizes.copy_(uneven(torch, groups, total))
        gather.random_(rows)
        scatter.copy_(torch.randperm(rows))
        graph.replay()
        first = got.clone()
        assert_groups(first[scatter], wide_a[gather], wide_b, sizes.tolist(), FP8_SLACK if is_fp8 else 1e-5)
        for _ in range(40):
            got.fill_(torch.nan)
            graph.replay()
            assert torch.equal(got, first)


@pytest.mark.parametrize("arch", ["sm90", "sm80", "portable"])
def test_thousands_of_tiny_groups(torch, arch):
    a, b = (torch.randn(it, device="cuda").half() for it in ((5000, 64), (3000, 64, 72)))
    sizes = uneven(torch, 3000, 5000)
    with nbkern.options(arch=arch):
        got = nbkern.grouped_matmul(a, b, sizes)
    assert_near(got[:, None], a[:, None].double(), b.repeat_interleave(sizes, 0).double(), 1e-5)


@pytest.mark.full
def test_rows_beyond_element_2_to_the_31(torch):
    rows = 2**19 + 100
    a, b = (
        torch.ones(rows, 4096, dtype=torch.int8, device="cuda"),
        torch.ones(2, 4096, 4096, dtype=torch.int8, device="cuda"),
    )
    a[-1], b[1] = 3, 2
    reverse = torch.arange(rows - 1, -1, -1, device="cuda")
    got = nbkern.grouped_matmul(a, b, [5, rows - 5], gather=reverse, scatter=reverse, dtype="int16")
    assert (got[:-5] == 8192).all() and (got[-5:-1] == 4096).all() and (got[-1] == 3 * 4096).all()


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_side_stream_is_followed(torch, is_grouped):
    ones, zeros = (torch.full((64, 64), it, device="cuda").to(torch.float8_e4m3fn) for it in (1.0, 0.0))

    def square(x):
        if is_grouped:
            return nbkern.grouped_matmul(x, x[None], sizes, scale_a=1.0, scale_b=1.0)
        return nbkern.scaled_matmul(x, x, 1.0, 1.0)

    sizes = torch.tensor([64], device="cuda")
    square(ones)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert (square(zeros.copy_(ones)) == 64).all()
