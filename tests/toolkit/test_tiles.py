"""Batches, majors, element types and fragments, beyond what the tutorials show."""

import numpy as np
import pytest
from support.arrays import Guarded, place_of
from support.checking import assert_product, random_array

import nbkern
from nbkern import tile

FULL = pytest.mark.full


def batched_product(dtype, by_tma, result):
    """Of arrays with two batch axes, with `b` column-major."""
    left, right = tile.Tile(64, 32, dtype), tile.Tile(32, 32, dtype, "column")
    mma = tile.WarpMma(64, 32, dtype, warps_down=2, warps_across=2)
    parts = {"writer": tile.Writer(mma, result)} if by_tma else {}
    block = tile.Block(
        warps=4, ring=(tile.TmaPipeline if by_tma else tile.CpAsyncPipeline)(1, a=left, b=right), **parts
    )
    Result = tile.OutputTiles(block.writer, ndim=4) if by_tma else tile.Output(result, ndim=4)

    @nbkern.kernel(block)
    def product(a: tile.InputTiles(left, 4), b: tile.InputTiles(right, 4), c: Result, tasks: tile.Schedule(64, 32, 4)):
        for task in tasks:
            sums = mma.zeros()
            for k in range(0, a.shape[-1], 32):
                if not by_tma or tile.thread_index() == 0:
                    empty = block.ring.acquire()
                    empty.a.load(a, task.batch, task.row, k)
                    empty.b.load(b, task.batch[0], task.batch[1], k, task.column)
                    empty.commit()
                stage = block.ring.wait()
                sums = mma.issue(stage.a, stage.b, sums, release=stage).wait()
            c.store(sums, task.batch, task.row, task.column)

    return product


@pytest.mark.parametrize(
    ("dtype", "by_tma", "result"),
    [
        (tile.bfloat16, True, tile.float32),
        (tile.float16, False, tile.float16),
        pytest.param(tile.tfloat32, True, tile.bfloat16, marks=FULL),
        pytest.param(tile.float64, False, tile.float64, marks=FULL),
    ],
    ids=str,
)
def test_batches_keep_their_order_and_may_be_broadcast(device, dtype, by_tma, result):
    rng, stored = np.random.default_rng(0), np.float32 if dtype == tile.tfloat32 else dtype.numpy
    a, b = random_array(rng, (2, 3, 70, 40), stored), random_array(rng, (2, 1, 36, 40), stored).mT
    kernel = batched_product(dtype, by_tma, result)
    for layout, launch in (("padded", kernel), ("transposed", kernel[30])):
        out = Guarded((2, 3, 70, 36), result, layout)
        launch(a, np.broadcast_to(b, (2, 3, 40, 36)), out.array, (2, 3, 70, 36))
        assert place_of(out.array) == device
        assert_product(out.read(), a, b, tf32=dtype == tile.tfloat32)
    kernel(a, b, out.array, (2, 0, 70, 36))
    assert_product(out.read(), a, b, tf32=dtype == tile.tfloat32)


def test_tfloat32_rounds_to_the_nearest_and_overflows_as_any_narrower_float(device):
    largest, half_way = (np.float32((2 - 2.0**-bits) * 2.0**127) for bits in (10, 11))
    given = [1 + 2.0**-12, 1 + 3 * 2.0**-12, largest, np.nextafter(half_way, np.float32(0)), half_way, -np.inf]
    a, b, out = (np.zeros((1, 1, *shape), np.float32) for shape in ((6, 4), (4, 4), (6, 4)))
    a[..., 0], b[..., 0, :] = given, 1
    batched_product(tile.tfloat32, False, tile.float32)(a, b, out, out.shape)
    assert out[0, 0, :, 0].tolist() == [1, 1 + 2.0**-10, largest, largest, np.inf, -np.inf]


def test_each_element_type_passes_through_shared_memory(device):
    dtypes = tile.int8, tile.bfloat16, tile.uint16, tile.float64
    tiles = [tile.Tile(32, 32, dtype, major) for dtype, major in zip(dtypes, ("row", "column") * 2, strict=True)]
    block = tile.Block(warps=1, ring=tile.TmaPipeline(1, **dict(zip("abcd", tiles, strict=True))))
    A, B, C, D = map(tile.InputTiles, tiles)

    @nbkern.kernel(block)
    def gather(a: A, b: B, c: C, d: D, out: tile.Output(tile.float64, ndim=3)):
        lane = tile.lane_index()
        if lane == 0:
            empty = block.ring.acquire()
            empty.a.load(a, 0, 0)
            empty.b.load(b, 0, 0)
            empty.c.load(c, 0, 0)
            empty.d.load(d, 0, 0)
            empty.commit()
        stage = block.ring.wait()
        for i in range(32):
            out[0, i, lane], out[1, i, lane] = stage.a[i, lane], stage.b[i, lane]
            out[2, i, lane], out[3, i, lane] = stage.c.T[lane, i], stage.d[i, lane]

    arrays = [random_array(np.random.default_rng(0), (29, 30), dtype.numpy) for dtype in dtypes]
    out = Guarded((4, 32, 32), "float64")
    gather[1](*arrays, out.array)
    np.testing.assert_array_equal(out.read(), [np.pad(it.astype(np.float64), ((0, 3), (0, 2))) for it in arrays])


def test_fragments_compute_as_arrays_do(device):
    mma = tile.WarpMma(64, 16, tile.float16, warps_down=2, warps_across=1)

    def element(_, i, j, x):
        return x[i, j]

    def blend(value, other, top, weight):
        return other if value == top else value * weight

    @nbkern.kernel(tile.Block(warps=2))
    def compute(
        x: tile.Input(tile.float32), out: tile.Output(tile.float32, 3), rows: tile.Output(tile.float32), w: tile.float32
    ):
        a = mma.zeros().map_indexed(element, 1, 2, x)
        low, top = a.row_min(), a.row_max()
        out.store((1 - a) * a / 4 + -a, 0, 0, 0)
        out.store(top * (a - low) / (w + top - low), 1, 0, 0)
        out.store(a.map(blend, a + a, top, w), 2, 0, 0)
        out.store(a.to(tile.bfloat16), 3, -1, 1)  # from an odd column, and over two edges
        rows.store(a.row_sum(), 0, 0)
        rows.store(top.map(lambda it: abs(it)), 1, 0)
        rows.store(mma.per_row(w) - low, 2, 0)

    x = np.random.default_rng(0).standard_normal((65, 18), np.float32)
    x[9, 7] = np.nan
    out, rows = Guarded.holding(np.zeros((4, 64, 16), np.float32)), Guarded((3, 60), "float32")
    compute[1](x, out.array, rows.array, 0.5)
    a = x[1:, 2:].astype(np.float64)
    low, top = a.min(1, keepdims=True), a.max(1, keepdims=True)
    rounded = np.pad(x[2:, 2:-1].astype(tile.bfloat16.numpy).astype(np.float64), ((0, 1), (1, 0)))
    expected = [(1 - a) * a / 4 - a, top * (a - low) / (0.5 + top - low), np.where(a == top, 2 * a, a / 2), rounded]
    np.testing.assert_allclose(out.read(), expected, atol=1e-5)
    np.testing.assert_allclose(rows.read(), np.array([a.sum(1), abs(top[:, 0]), 0.5 - low[:, 0]])[:, :60], atol=1e-5)


@pytest.mark.parametrize("card", ["A100", pytest.param("RTX 4090", marks=FULL)])
def test_a_kernel_with_no_hopper_instruction_runs_on_earlier_cards(card):
    a, b = (random_array(np.random.default_rng(0), (1, 1, *shape), np.float16) for shape in ((20, 40), (40, 24)))
    c = np.full((1, 1, 20, 24), np.nan, np.float16)
    with nbkern.options(device="emulator", card=card):
        batched_product(tile.float16, False, tile.float16)(a, b, c, c.shape)
    assert_product(c, a, b)


@pytest.mark.parametrize(
    ("dtype", "sums"), [(tile.int8, tile.int32), pytest.param(tile.float8_e4m3fn, tile.float32, marks=FULL)], ids=str
)
def test_eight_bit_products_can_be_scaled(device, dtype, sums):
    operand, mma = tile.Tile(64, 32, dtype), tile.Wgmma(64, 64, 1, sums)
    block = tile.Block(warps=4, ring=tile.TmaPipeline(1, a=operand))

    @nbkern.kernel(block)
    def gram(a: tile.InputTiles(operand), out: tile.Output(tile.float32)):
        if tile.thread_index() == 0:
            empty = block.ring.acquire()
            empty.a.load(a, 0, 0)
            empty.commit()
        stage = block.ring.wait()
        out.store(mma.issue(stage.a, stage.a.T).wait() * 0.25, 0, 0)

    a, out = np.random.default_rng(0).integers(-4, 5, (50, 30)), Guarded((50, 50), "float32")
    gram[1](a.astype(np.float32).astype(dtype.numpy), out.array)
    np.testing.assert_array_equal(out.read(), a @ a.T / 4)


@pytest.mark.parametrize("major", ["row", pytest.param("column", marks=FULL)])
def test_scratch_feeds_the_tensor_cores_once_it_is_fenced(device, major):
    square, mma = tile.Tile(64, 64, tile.float16, major), tile.Wgmma(64, 64, 1)
    block = tile.Block(consumer=tile.Role(4), idle=tile.Role(1), widened=square, squared=square)

    @nbkern.kernel(block)
    def cube(x: tile.Input(tile.int8), out: tile.Output(tile.float32), fences: tile.bool_ = True):
        if block.consumer.is_mine:
            for i in range(tile.thread_index(), 64 * 64, 128):
                block.widened[i // 64, i % 64] = x[i // 64, i % 64] / 2
            block.widened.fence()
            block.consumer.sync()
            block.squared.fill(mma.issue(block.widened, block.widened).wait())
            if fences:
                block.squared.fence()
            block.consumer.sync()
            out.store(mma.issue(block.widened.T, block.squared).wait() + block.squared[3, 5], 0, 0)

    x, out = np.random.default_rng(0).integers(-4, 5, (64, 64), np.int8), Guarded((64, 64), "float32")
    cube[1](x, out.array)
    squared = (x / 2) @ (x / 2)  # exact in float16
    np.testing.assert_array_equal(out.read(), x.T / 2 @ squared + squared[3, 5])
    with nbkern.options(device="emulator"), pytest.raises(nbkern.Error, match=r'(?s)fence.*"squared"'):
        cube[1](x, np.zeros((64, 64), np.float32), False)
