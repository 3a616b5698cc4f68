"""The gradient of a grouped product's matrices, whose K is each group's rows."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.cards import A100, H100, T4, assert_compiles_cleanly, unfilled
from support.checking import PATHS, bfloat16, kernels_of, random_array
from support.marks import full
from support.scaled import assert_outer, draw_indices

import nbkern
from nbkern import GemmConfig
from nbkern.ops.gemm.grouped.terms import grouped_outer

SIZES = np.array([0, 1, 200, 0, 64, 65, 15, 0], np.int32)
ROWS = int(SIZES.sum()) + 11
SMALL = GemmConfig(tile=(64, 64))


def draw(widths=(72, 136), dtype=bfloat16, rows=(ROWS, ROWS)):
    rng = np.random.default_rng(0)
    return [random_array(rng, shape, dtype) for shape in zip(rows, widths, strict=True)]


def check(device, path, a, b, sizes=SIZES, layout="padded", tf32=False, config=SMALL, **indices):
    """All is on the device."""
    inputs, placed = (
        [Guarded.holding(it, layout) for it in (a, b)],
        {k: nbkern.to_device(v) for k, v in indices.items()},
    )
    out = Guarded((len(sizes), a.shape[1], b.shape[1]), a.dtype, layout)
    arrays = *(it.array for it in inputs), nbkern.to_device(sizes)
    with nbkern.options(arch=path):
        report = nbkern.explain(grouped_outer, *arrays, out=out.array, tf32=tf32, config=config, **placed)
        grouped_outer(*arrays, out=out.array, tf32=tf32, config=config, **placed)
    assert (report.device, place_of(out.array), report.path) == (device, device, path)
    assert_outer(got := out.read(), a, b, sizes, tf32=tf32, **indices)
    for it in inputs:
        it.assert_untouched()
    return report, got


@pytest.mark.parametrize("path", [it if it == "sm90" else full(it) for it in PATHS])
def test_each_group_sums_only_its_own_rows(device, path):
    a, b = draw()
    a[0, 3] = b[201, 5] = a[SIZES.sum() :] = b[SIZES.sum() :] = np.nan
    report, got = check(device, path, a, b)
    assert kernels_of(report) == ["pad_groups", "spread_rows", "spread_rows", f"gemm_{path}"]
    assert np.isnan(got).any((1, 2)).tolist() == [False, True, False, False, True, False, False, False]
    assert not got[SIZES == 0].any()


def test_bad_sizes_and_indices_add_nothing(device):
    a, b = draw(rows=(50, ROWS))
    indices = draw_indices(ROWS, 49)
    a[49] = b[indices["scatter"][:2]] = np.nan
    indices["gather"][:4], indices["scatter"][2:4] = (-1, 50, 49, 49), (ROWS, -7)
    check(device, "sm90", a, b, np.array([70, -5, 3, 2**31 - 1, 9], np.int32), **indices)


@pytest.mark.full
@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(tile=(128, 256), cluster=(2, 1)),
        GemmConfig(tile=(128, 128), cluster=(1, 2), ping_pong=True),
        GemmConfig(tile=(64, 16)),
        None,
    ],
    ids=str,
)
def test_hopper_variants(device, config):
    check(device, "sm90", *draw((264, 328)), config=config)


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "keywords"),
    [
        ("sm90", np.float16, {}),
        ("sm90", np.float32, {"tf32": True}),
        ("sm90", np.float32, {"config": GemmConfig(tile=(64, 64, 32), cluster=(1, 1), stages=3)}),
        ("sm80", np.float32, {"tf32": True}),
        ("sm80", np.float64, {}),
        ("portable", np.float64, {}),
    ],
    ids=str,
)
def test_other_types(device, path, dtype, keywords):
    a, b = draw((40, 70), dtype)
    a[7, 2] = np.inf  # which float32's tensor cores repair
    indices = {name: it.astype(np.int64) for name, it in draw_indices(ROWS, ROWS).items()}
    check(device, path, a, b, SIZES.astype(np.int64), **keywords, **indices)


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(device, "sm90", *draw((21, 40)), layout=layout)


@pytest.mark.full
def test_one_long_group(device):
    check(device, "sm90", *draw((8, 8), rows=(2500, 2500)), np.array([2490], np.int32))


@pytest.mark.full
@pytest.mark.parametrize(("rows", "widths", "sizes"), [(0, (3, 4), [0, 0]), (5, (0, 4), [2, 3]), (5, (3, 4), [])])
def test_empty_axes(device, rows, widths, sizes):
    arrays = *draw(widths, rows=(rows, rows)), np.array(sizes, np.int32)
    assert_outer(grouped_outer(*arrays), *arrays)


@pytest.mark.full
def test_a_graph_replays_with_new_sizes(device):
    a, b = draw()
    *matrices, sizes = map(nbkern.to_device, (a, b, SIZES))
    step = nbkern.capture(lambda: grouped_outer(*matrices, sizes, config=SMALL))
    for own in (SIZES, SIZES[::-1].copy()):
        sizes[...] = own
        assert_outer(nbkern.to_host(step()), a, b, own)


@pytest.mark.full
@pytest.mark.parametrize("card", [H100, A100, T4], ids=lambda card: card.name)
def test_it_compiles_cleanly(card):
    def call():
        grouped_outer(
            unfilled((16384, 1024), np.float16), unfilled((16384, 2048), np.float16), unfilled((8,), np.int32)
        )

    assert_compiles_cleanly(card, call)


def test_refusals(device):
    with pytest.raises(ValueError, match="same number of rows"):
        grouped_outer(*draw(rows=(5, 6)), SIZES)
    with pytest.raises(TypeError, match="group_sizes has dtype float64"):
        grouped_outer(*draw(), SIZES / 1)
    with pytest.raises(ValueError, match="depth must divide 64"):
        grouped_outer(*draw(), SIZES, config=GemmConfig(tile=(64, 64, 128)))
