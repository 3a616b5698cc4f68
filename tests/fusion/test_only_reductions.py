"""An epilogue that only reduces stores no matrix, and its scratch is bounded."""

from dataclasses import replace

import numpy as np
import pytest
from support import scaled
from support.cards import CARDS, T4, assert_clean, compiled_for, unfilled
from support.checking import bfloat16
from support.dry_runs import DryRuns, phantom
from support.fusion import AMPERE, DOUBLE, HOPPER, PORTABLE, SWAPPED, Draw, check, ways
from support.fusion_functions import epilogue_call, per_column, per_row
from support.fusion_reference import mapped
from support.marks import full

import nbkern
from nbkern import GemmConfig
from nbkern.ops.gemm import row_panels, slicing
from nbkern.plan.card import A100, H100
from nbkern.plan.dtypes import BY_NAME

WIDE = replace(PORTABLE, name="portable, wide", config=replace(PORTABLE.config, tile=(256, 128)), sizes=(300, 168, 20))
HALF = replace(PORTABLE, name="portable, float16", dtype=np.float16)
PORTABLE_DOUBLE = replace(PORTABLE, name="portable, float64", dtype=np.float64)
SPLIT = replace(HOPPER, config=GemmConfig(schedule="cluster_split_k"))
Both = tuple[nbkern.RowMax, nbkern.ColumnSum, nbkern.RowSum, nbkern.ColumnMax]


@nbkern.epilogue
def totals(acc, of_row: nbkern.PerRow, of_column: nbkern.PerColumn) -> Both:
    """Padding that counted would show in each."""
    score = acc + of_row + of_column
    return score - 20, score + 1, score + 1, score - 20


@nbkern.epilogue
def nearest(acc, square: nbkern.PerColumn) -> nbkern.RowMax:
    return 2 * acc - square


def _expected_totals(acc, of_row, of_column):
    low, high = (mapped(lambda x, by=by: x + per_row(of_row) + per_column(of_column) + by, acc) for by in (-20, 1))
    return low.max(-1), high.sum(-2), high.sum(-1), low.max(-2)


def totals_call(sizes, dtype, batch=()):
    (m, n, k), draw = sizes, Draw(dtype)
    a, b = draw(*batch, m, k), draw.weights(k, n, terms=k)
    return epilogue_call(totals, _expected_totals, a, b, of_row=draw(*batch, m), of_column=draw(n))


@pytest.fixture
def low_panels(monkeypatch):
    """No other test may use the same sizes, since plans are kept."""
    monkeypatch.setattr(row_panels, "MOST_BYTES", 0)


@ways([PORTABLE, WIDE, HALF, PORTABLE_DOUBLE], always=(PORTABLE,))
def test_the_portable_kernel_reduces_its_own_sums(device, way):
    report, _ = check(device, way, totals_call(way.sizes, way.dtype))
    assert [it.kernel for it in report.launches if it.kernel != "repack"] == ["gemm_portable", "reduce", "reduce"]


@ways([PORTABLE, HOPPER, AMPERE, SWAPPED, DOUBLE], always=(PORTABLE,))
def test_panels_of_rows_give_every_reduction(device, low_panels, way):
    report, _ = check(device, way, totals_call((530, 40, 8), way.dtype, (2,)), layouts={"b": "byte_swapped"})
    purposes = [it.purpose for it in report.launches]
    assert (purposes.count("multiply"), sum(it.startswith("repack b") for it in purposes)) == (3, 1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("way", "sizes"),
    [(SPLIT, (300, 56, 500)), (PORTABLE.unconfigured, (600, 2, 4)), (HOPPER, (600, 24, 0))],
    ids=["split K", "dots", "no terms"],
)
def test_a_pass_of_its_own_goes_in_panels_too(device, low_panels, way, sizes):
    report, _ = check(device, way, totals_call(sizes, way.dtype))
    assert sum(it.kernel == "apply" for it in report.launches) == -(-sizes[0] // 256)


@pytest.mark.full
def test_panels_share_the_slices_of_b(device, low_panels, monkeypatch):
    monkeypatch.setattr(slicing, "is_quicker", lambda *_, **__: True)
    monkeypatch.setattr(slicing, "_FEWEST_USES", 0)
    report, _ = check(device, HOPPER.unconfigured, totals_call((520, 88, 64), np.float32))
    assert [it.purpose[:5] for it in report.launches if it.purpose.startswith("cut")].count("cut b") == 1


@pytest.mark.full
@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
def test_each_panel_has_its_own_block_scales(device, low_panels, block):
    a, b = scaled.draw_scaled((600, 48, 256), (scaled.e4m3,) * 2, (block, (128, 128)))
    keywords = a.keywords("a", np.asarray) | b.keywords("b", np.asarray)
    keywords["epilogue"] = nearest(square=np.zeros(48, np.float32))
    assert "3 panels" in "".join(nbkern.explain(nbkern.scaled_matmul, a.values, b.values, **keywords).reasons)
    slack = 2 * (np.abs(a.wide()) @ np.abs(b.wide())).max(-1) * scaled.slack_of(a, b)
    got = nbkern.scaled_matmul(a.values, b.values, **keywords)
    assert (np.abs(got - 2 * (a.wide() @ b.wide()).max(-1)) <= slack).all()


@pytest.mark.parametrize(
    ("card", "dtype", "terms", "config"),
    [
        (H100, "float32", 3, None),
        (H100, "bfloat16", 128, None),
        (H100, "bfloat16", 0, None),
        (H100, "bfloat16", 512, GemmConfig(schedule="stream_k")),
        (H100, "bfloat16", 512, GemmConfig(schedule="cluster_split_k")),
        (A100, "float64", 16, None),
        (T4, "float16", 64, None),
    ],
    ids=lambda it: getattr(it, "name", str(it)),
)
def test_a_hundred_thousand_points_take_little_scratch(monkeypatch, card, dtype, terms, config):
    dry_runs, dtype = DryRuns(monkeypatch), BY_NAME[dtype]
    points, squares = phantom(100_000, terms, dtype=dtype), phantom(100_000, dtype=dtype)
    for epilogue in (nearest(square=squares), totals(of_row=squares, of_column=squares))[: 1 if config else 2]:
        with nbkern.options(device="emulator", card=card):
            *launches, _ = dry_runs.events_of(
                lambda epilogue=epilogue: nbkern.matmul(points, points.T, epilogue=epilogue, config=config)
            )
        assert max(allocated for *_, allocated in launches) < 300e6


@pytest.mark.parametrize("card", [full(it) for it in CARDS], ids=[it.name for it in CARDS])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
def test_the_portable_kernel_has_the_registers(card, dtype):
    def call():
        points, squares = unfilled((8192, 64), dtype), unfilled((8192,), np.float32)
        with nbkern.options(arch="portable"):
            nbkern.matmul(points, points.T, epilogue=nearest(square=squares))

    for image in compiled_for(card, call)[1]:
        assert_clean(image, card)
