"""gemm_topk, on short rows whose sums it keeps and on long ones that it cuts into groups."""

import math

import numpy as np
import pytest
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.checking import bfloat16
from support.dry_runs import DryRuns, phantom
from support.fusion import Draw
from support.marks import full
from support.topk import assert_exact, assert_near, best_of, check_exact, run, small_integers

import nbkern
from nbkern.ops.gemm import row_panels, slicing
from nbkern.plan.card import H100

SHORT, LONG = 200, 1064  # columns; the last group of the long row is short
both_rows = pytest.mark.parametrize("columns", [SHORT, LONG])
both_ends = pytest.mark.parametrize("largest", [True, full(False)], ids=["largest", "smallest"])
PATHS = [
    ("sm90", np.float16),
    full("sm90", bfloat16),
    full("sm80", bfloat16),
    full("sm80", np.float64),
    full("portable", np.float32),
    full("portable", np.float16),
    full("portable", np.float64),
]
every_path = pytest.mark.parametrize(("path", "dtype"), PATHS)


@nbkern.epilogue
def folded(acc, gain: nbkern.PerRow, shift: nbkern.PerColumn, keep: nbkern.PerElement, step: nbkern.Scalar):
    return abs(acc * gain - shift) + step if keep else -math.inf


def with_scores(scores, rows=3):
    """Zeros for `a` and `b`, and a bias that makes these each row's scores."""
    a, b = np.zeros((rows, 16), np.float16), np.zeros((16, len(scores)), np.float16)
    return {"a": a, "b": b, "bias": np.asarray(scores, np.float32)}


@every_path
@both_rows
def test_random_scores(device, path, dtype, columns):
    draw = Draw(dtype)
    a, b = draw(50, 72), draw(72, columns)
    with nbkern.options(arch=path):
        report, values, indices = run(device, a, b, 5)
    assert report.path == path
    assert_near(values, indices, a, b)


@pytest.mark.full
@every_path
@pytest.mark.parametrize(
    ("sizes", "k", "largest"),
    [((70, 1100, 24), 7, False), ((66, 8200, 8), 1, True), ((3, 16500, 8), 2, False)],
    ids=str,
)
def test_both_widths_of_group_and_heights_of_tile(device, path, dtype, largest, sizes, k):
    a, b = small_integers(sizes, dtype)
    a[0, 0] = np.inf  # which makes some of that row NaN
    with nbkern.options(arch=path):
        assert check_exact(device, a, b, k, largest=largest, layouts={"b": "transposed"})


@both_rows
@both_ends
def test_ties_go_to_the_lower_index(device, columns, largest):
    a, b = small_integers((40, columns, 8), most=1)
    assert check_exact(device, a, b, 6, largest=largest) == (columns == LONG)


@pytest.mark.parametrize(("columns", "k"), [full(SHORT, 6), (LONG, 6), (SHORT, 70), full(LONG, 70), full(9000, 70)])
@both_ends
def test_any_order_of_scores(device, columns, k, largest):
    place = np.arange(columns, dtype=np.float32)
    sparse = [np.where(place % 211 == 7, it, -place) for it in (np.nan, np.inf, -np.inf)]
    few_numbers = np.where(place % 400 == 150, place, np.nan)
    zeros = np.where(place % 2, 0.0, -0.0)
    equal = [np.full(columns, it) for it in (-3, np.nan, -np.inf)]
    scores = np.float32([place, -place - 1, place + 1, zeros, few_numbers, *sparse, *equal])
    check_exact(device, **with_scores(place, len(scores)) | {"bias": scores}, k=k, largest=largest)


@pytest.mark.parametrize("listed", [full(256), 257])
def test_best_scores_that_crowd_into_few_stripes(device, listed):
    """63 threads hold all but the last of those that reach the bound, and the shortlist has room for 256."""
    place = np.arange(1400, dtype=np.float32)
    scores = -place
    scores[np.flatnonzero(place % 256 < 63)[: listed - 1]] *= -1
    check_exact(device, **with_scores(scores, 1), k=64, softmax=True)


@pytest.mark.full
def test_a_shortlist_of_float64(device):
    check_exact(device, *small_integers((3, 3000, 8), np.float64), 20)


def test_four_equal_scores_share_the_softmax(device):
    values, indices = nbkern.gemm_topk(np.ones((2, 16), np.float16), np.ones((16, 4), np.float16), 2, softmax=True)
    assert (values.tolist(), indices.tolist()) == ([[0.5, 0.5]] * 2, [[0, 1]] * 2)


@pytest.mark.parametrize(("experts", "k"), [full(8, 2), (64, 8), full(256, 8), full(16, 16)])
def test_a_router(device, experts, k):
    x, weight = small_integers((35, experts, 16), batches=((3,), ()), most=2)
    assert not check_exact(device, x, weight, k, softmax=True)


@pytest.mark.parametrize("columns", [SHORT, full(LONG)])
def test_a_softmax_of_large_scores_and_of_the_smallest(device, columns):
    a, b = small_integers((9, columns, 16), most=30)
    check_exact(device, a, b, 4, softmax=True, largest=False)


@pytest.mark.parametrize(
    ("columns", "k"), [(128, 128), full(300, 33), full(3000, 128), full(16500, 128), full(40000, 3)]
)
def test_large_k_and_long_rows(device, columns, k):
    check_exact(device, *small_integers((2, columns, 8)), k, softmax=k == 33)


@pytest.mark.parametrize("columns", [full(SHORT), LONG])
def test_the_epilogue_follows_the_bias_and_reads_every_role(device, columns):
    rng, (a, b) = np.random.default_rng(1), small_integers((20, columns, 16), batches=((2,), (2,)))
    gain, shift, bias = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((2, 20), (2, columns), columns))
    keep = rng.random((20, columns)) < 0.3

    def formula(scores):
        return np.where(keep, np.abs(scores * gain[..., None] - shift[:, None]) + 0.5, -np.inf)

    epilogue = folded(gain=gain, shift=shift, keep=keep, step=0.5)
    check_exact(device, a, b, 5, bias=bias, epilogue=epilogue, formula=formula)


@both_rows
@pytest.mark.parametrize(
    "batches", [((2, 3), (3,)), full(((), (2,))), full(((2, 3), ())), full(((2, 1, 2, 1), (2, 1, 2)))], ids=str
)
def test_batches_broadcast(device, columns, batches):
    check_exact(device, *small_integers((5, columns, 8), batches=batches), 3)


@pytest.mark.full
@both_rows
@pytest.mark.parametrize("layout", ["transposed", "stepped", "reversed", "misaligned", "byte_swapped"])
def test_any_layout(device, columns, layout):
    a, b = small_integers((21, columns + 1, 13))
    layouts = dict.fromkeys(("a", "b", "bias", "out"), layout)
    check_exact(device, a, b, 3, bias=b[:1].astype(np.float32), softmax=True, layouts=layouts)


@pytest.mark.full
@both_rows
def test_a_vector_mixed_types_and_tf32(device, columns):
    a, b = small_integers((4, columns, 24), np.float32)
    check_exact(device, a[0], b, 4)
    check_exact(device, a.astype(np.int8), b.astype(np.float16), 4)
    report, values, indices = run(device, a / 7, b / 3, 4, tf32=True)
    assert report.path != "portable"
    assert_near(values, indices, a / 7, b / 3, tf32=True)


@pytest.mark.full
@pytest.mark.parametrize("batches", [((), ()), ((2,), (2,))], ids=str)
def test_float32_on_the_tensor_cores(device, monkeypatch, batches):
    monkeypatch.setattr(slicing, "is_quicker", lambda *_, **__: True)
    a, b = small_integers((67, 1101, 64), np.float32, batches)
    a[..., 0, 0] = np.inf
    report, values, indices = run(device, a, b, 3)
    assert [it.kernel for it in report.launches if it.purpose == "multiply"] == ["gemm_sm90"] * 2
    with np.errstate(invalid="ignore"):
        assert_exact(values, indices, a.astype(np.float64) @ b)


@pytest.mark.full
@both_rows
def test_no_rows_and_no_terms(device, columns):
    check_exact(device, *small_integers((0, columns, 8)), 2)
    check_exact(device, *small_integers((3, columns, 0)), 2, bias=np.arange(columns, dtype=np.float32) % 7)


@pytest.mark.full
@pytest.mark.parametrize("columns", [72, 584])
def test_panels_of_rows(device, monkeypatch, columns):
    monkeypatch.setattr(row_panels, "MOST_BYTES", 0)
    a, b = small_integers((531, columns, 8))
    report, values, indices = run(device, a, b, 2, bias=a @ b)
    assert sum(it.purpose == "select the best" for it in report.launches) == 3
    assert_exact(values, indices, 2.0 * (a @ b))


@pytest.mark.full
def test_random_shapes(device):
    rng = np.random.default_rng(0)
    for seed in range(12):
        sizes = int(rng.integers(1, 140)), int(2 ** rng.uniform(1, 12)), 8 * int(rng.integers(1, 12))
        k = int(2 ** rng.uniform(0, math.log2(min(sizes[1], 20))))
        with nbkern.options(seed=seed):
            check_exact(device, *small_integers(sizes, seed=seed, most=3), k, largest=bool(seed % 2))


def test_the_same_bits_in_any_order_of_events(device):
    draw, found = Draw(np.float16), set()
    a, b = draw(50, 72), draw(72, LONG)
    for seed in range(3):
        with nbkern.options(seed=seed):
            found.add(tuple(it.tobytes() for it in nbkern.gemm_topk(a, b, 5)))
    assert len(found) == 1


def test_a_graph_replays_on_new_contents(device):
    (a, b), (other, _) = small_integers((9, LONG, 16)), small_integers((9, LONG, 16), seed=1)
    there = nbkern.to_device(a)
    graph = nbkern.capture(nbkern.gemm_topk, there, nbkern.to_device(b), 3)
    for rows in (a, other):
        there[...] = rows
        assert_exact(*map(nbkern.to_host, graph()), rows.astype(np.float64) @ b)


@pytest.mark.parametrize(
    ("rows", "columns", "k", "most"),
    [(4096, 262_144, 16, 70e6), (100_000, 1_000_000, 128, 280e6), (1_000_000, 256, 8, 280e6), (1, 1_000_000, 10, 1e5)],
)
def test_the_scratch_is_bounded(monkeypatch, rows, columns, k, most):
    dry_runs = DryRuns(monkeypatch)
    with nbkern.options(device="emulator", card=H100):
        *launches, _ = dry_runs.events_of(lambda: nbkern.gemm_topk(phantom(rows, 128), phantom(columns, 128).T, k))
    assert max(allocated for *_, allocated in launches) - 8 * rows * k < most


@nbkern.epilogue
def only_sums(acc) -> nbkern.RowSum:
    return acc


@nbkern.epilogue
def two_results(acc):
    return acc, acc


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 9}, ValueError, r"k is 9, but b has shape \(4, 8\), so a row has only 8"),
        ({"k": 129, "b": np.ones((4, 200))}, ValueError, "k is 129; it must be from 1 to 128"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 2.0}, TypeError, "k is 2.0"),
        ({"k": True}, TypeError, "k is True"),
        ({"k": np.array([2, 3])}, TypeError, "k is array"),
        (
            {"a": np.broadcast_to(0.0, (2**29, 4)), "b": np.broadcast_to(0.0, (4, 2**29))},
            ValueError,
            "4,096 is the most",
        ),
        ({"b": np.ones(4)}, ValueError, r"b has shape \(4,\); it must be a matrix"),
        ({"b": np.ones((5, 8))}, ValueError, "a's last axis"),
        ({"a": np.ones((3, 4), int), "b": np.ones((4, 8), int)}, TypeError, "real float"),
        ({"a": np.ones((3, 4), complex)}, TypeError, "real float"),
        ({"bias": np.ones(7)}, ValueError, r"bias has shape \(7,\)"),
        ({"largest": "no"}, ValueError, "largest is 'no'"),
        ({"softmax": None}, ValueError, "softmax is None"),
        ({"epilogue": only_sums}, ValueError, "only_sums has a reduction or several results"),
        ({"epilogue": two_results}, ValueError, "two_results has a reduction or several results"),
        ({"epilogue": abs}, TypeError, "must be a function marked"),
        ({"out": np.ones((3, 3))}, ValueError, r"out has shape \(3, 3\)"),
        ({"out": np.ones((3, 2), np.float16)}, TypeError, "out has dtype float16"),
    ],
)
def test_refusals(device, change, error, message):
    with pytest.raises(error, match=message):
        nbkern.gemm_topk(**{"a": np.ones((3, 4)), "b": np.ones((4, 8)), "k": 2} | change)


@pytest.mark.parametrize("card", [full(it) for it in CARDS], ids=[it.name for it in CARDS])
@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.float64])
def test_it_compiles_cleanly(card, dtype):
    for rows, columns, k in ((4096, 262_144, 16), (8, 50_000, 16), (16_384, 64, 4)):
        report, images = compiled_for(
            card,
            lambda rows=rows, columns=columns, k=k: nbkern.gemm_topk(
                unfilled((rows, 128), dtype), unfilled((columns, 128), dtype).T, k, bias=unfilled((columns,), dtype)
            ),
        )
        assert dtype != bfloat16 or report.path == card.highest_path("auto")
        for image in images:
            assert_clean(image, card)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "k"), [((700, 262_147, 128), 16), ((300, 100_000, 64), 128), ((50_000, 256, 512), 8)], ids=str
)
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_at_full_size(device, sizes, k, dtype):
    a, b = small_integers(sizes, dtype)
    expected = best_of(a.astype(np.float32) @ b.astype(np.float32), k)
    for got, wanted in zip(nbkern.gemm_topk(a, b, k), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
