"""Lists of unrelated products: right in every layout, and in few launches."""

from functools import partial

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.checking import aligned, assert_product, bfloat16, kernels_of, random_array
from support.dry_runs import DryRuns, phantom
from support.frameworks import FOREIGN, WITH_ALLOCATORS, everywhere, framework

import nbkern
from nbkern.ops.gemm.each import MOST_PAIRS
from nbkern.plan.listed import ENTRIES

# M, N and K: several tiles, less than one, a deep one, and each kind of empty one.
SIZES = (130, 136, 40), (1, 8, 8), (0, 8, 8), (9, 24, 200), (3, 8, 0), (8, 0, 8), (70, 264, 16)


def matrices(sizes, dtypes, seed=0):
    rng, (of_a, of_b) = np.random.default_rng(seed), dtypes if isinstance(dtypes, tuple) else (dtypes, dtypes)
    return [random_array(rng, (m, k), of_a) for m, _, k in sizes], [
        random_array(rng, (k, n), of_b) for _, n, k in sizes
    ]


def check(device, a_list, b_list, layouts=None, result=None):
    """`layouts` has those of `a`, `b` and the result, for each pair. Gives `explain`'s report."""
    pairs = list(zip(a_list, b_list, layouts or [["padded"] * 3] * len(a_list), strict=True))
    lefts, rights = ([Guarded.holding(it[side], it[2][side]) for it in pairs] for side in (0, 1))
    outs = [Guarded((len(a), b.shape[1]), result or np.result_type(a, b), layout[2]) for a, b, layout in pairs]
    *operands, out = ([it.array for it in its] for its in (lefts, rights, outs))
    got = nbkern.matmul_each(*operands, out=out)
    assert list(map(id, got)) == list(map(id, out)) and place_of(got[0]) == device
    for made, a, b in zip(outs, a_list, b_list, strict=True):
        assert_product(made.read(), a, b)
    for it in lefts + rights:
        it.assert_untouched()
    return nbkern.explain(nbkern.matmul_each, *operands, out=out)


@pytest.mark.parametrize(("dtype", "kernel"), [(np.float16, "gemm_sm80"), (np.float32, "gemm_portable")])
def test_one_launch_makes_every_product(device, dtype, kernel):
    report = check(device, *matrices(SIZES, dtype))
    assert kernels_of(report) == [kernel]


def test_one_more_launch_repacks_every_operand_that_needs_it(device):
    layouts = [[layout, layout, "padded"] for layout in ("ragged", "stepped", "reversed", "offset", "padded")]
    report = check(device, *matrices([(35, 72, 70), *SIZES[1:5]], np.float16), layouts)
    assert kernels_of(report) == ["repack_listed", "gemm_sm80"]


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm80", "portable"])
def test_each_pair_of_major_axes_takes_a_launch(device, arch):
    majors = [(a, b) for a in ("row", "column") for b in ("row", "column")] * 2
    sizes = [(20 + 4 * at, 24, 44) for at in range(len(majors))]
    layouts = [
        (aligned((m, k), bfloat16, a), aligned((k, n), bfloat16, b), "padded")
        for (m, n, k), (a, b) in zip(sizes, majors, strict=True)
    ]
    with nbkern.options(arch=arch):
        assert kernels_of(check(device, *matrices(sizes, bfloat16), layouts)) == [f"gemm_{arch}"] * 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtypes", "result", "path"),
    [
        *((it, None, "sm80") for it in (np.float16, bfloat16, np.float64, np.int8, (np.int8, np.float16))),
        *((it, None, "portable") for it in (np.float32, bool, np.uint16, np.int64, (np.float16, np.float32))),
        ((np.uint8, np.int8), np.int32, "sm80"),
        (np.float16, np.float32, "sm80"),
        (np.float32, np.float64, "sm80"),
        (np.float32, np.float16, "portable"),
    ],
)
def test_random_sizes_and_layouts_in_every_kind_of_type(device, dtypes, result, path):
    rng = np.random.default_rng(list(f"{dtypes}{result}".encode()))
    sizes = [(40, 40, 40), *rng.choice([0, 1, 1, 2, 7, 16, 33, 40, 72, 129], (15, 3))]
    layouts = rng.choice(LAYOUTS, (len(sizes), 3))
    assert check(device, *matrices(sizes, dtypes), layouts.tolist(), result).path == path


@pytest.mark.full
def test_pairs_have_their_own_types(device):
    lists = zip(*(matrices(SIZES[:2], dtype) for dtype in (np.float16, np.float32)), strict=True)
    report = check(device, *(first + second for first, second in lists))
    assert kernels_of(report) == ["gemm_sm80", "gemm_portable"]


@pytest.mark.full
def test_a_list_that_is_longer_than_a_table(device):
    sizes = [(1 + at % 5, 8, 1 + at % 7) for at in range(ENTRIES + 3)]
    report = check(device, *matrices(sizes, np.float16), [["stepped", "padded", "padded"]] * len(sizes))
    assert kernels_of(report)[-2:] == ["gemm_sm80"] * 2


def test_new_lengths_and_sizes_need_no_new_kernel(monkeypatch):
    dry, rng, kernels = DryRuns(monkeypatch), np.random.default_rng(0), set()
    for count in 1, 2, 2, 2, 2, 200, ENTRIES, ENTRIES + 1:
        sizes = (8 * rng.integers(1, 129, (count, 3))).tolist()
        lists = [phantom(m, k) for m, _, k in sizes], [phantom(k, n) for _, n, k in sizes]
        with nbkern.options(device="emulator"):
            *launches, results = dry.events_of(partial(nbkern.matmul_each, *lists))
        assert [it.shape for it in results] == [(m, n) for m, n, _ in sizes]
        assert len(launches) == 1 + (count > ENTRIES)
        kernels |= {packed.image.name for packed, *_ in launches}
    assert len(kernels) == 1


def test_repeated_calls_follow_their_arrays(device, monkeypatch):
    for seed in range(4):
        lists = matrices(SIZES[1:5], np.float16, seed)
        if seed == 2:
            monkeypatch.setattr("nbkern.launch.entry.perform", None)  # by now it takes the short way
        got = nbkern.matmul_each(*(map(nbkern.to_device, it) for it in lists))
        for made, a, b in zip(got, *lists, strict=True):
            assert_product(nbkern.to_host(made), a, b)


def test_out_may_overlap_any_operand_at_any_call(device):
    values = np.random.default_rng(0).integers(-2, 3, (3, 136, 136)).astype(np.float16)
    for is_in_place in False, False, True:
        x, y, z = arrays = list(map(nbkern.to_device, values))
        out = arrays if is_in_place else [nbkern.empty(it.shape, it.dtype) for it in arrays]
        with nbkern.options(sms=1):
            nbkern.matmul_each([y, z, x], [z, x, y], out=out)
        np.testing.assert_array_equal(list(map(nbkern.to_host, out)), values[[1, 2, 0]] @ values[[2, 0, 1]])


def test_a_graph_keeps_its_tables(device):
    old, new = (matrices([(5, 8, 3), (20, 16, 8)], np.float16, seed) for seed in (0, 1))
    lists = [list(map(nbkern.to_device, it)) for it in old]
    graph = nbkern.capture(nbkern.matmul_each, *lists)
    nbkern.matmul_each(*matrices(SIZES[1:2], np.float16))
    for array, values in zip(lists[0] + lists[1], new[0] + new[1], strict=True):
        array[...] = values
    for made, a, b in zip(graph(), *new, strict=True):
        assert_product(nbkern.to_host(made), a, b)


def test_host_arrays_and_short_lists(device):
    assert nbkern.matmul_each([], []) == nbkern.matmul_each((), [], out=[]) == []
    (a,), (b,) = matrices(SIZES[1:2], np.float16)
    (got,) = nbkern.matmul_each([a], [b])
    assert type(got) is np.ndarray
    assert_product(got, a, b)
    out = Guarded(got.shape, got.dtype, "stepped", on_host=True)
    nbkern.matmul_each([a], [b], out=[out.array])
    np.testing.assert_array_equal(out.read(), got)
    assert nbkern.matmul_each([a[:0]], [b], dtype="float32")[0].dtype == np.float32


def test_staged_host_arrays(device):
    lists = matrices(SIZES[1:5], np.float16)
    with nbkern.options(memory_limit=2**20):
        for made, a, b in zip(nbkern.matmul_each(*lists), *lists, strict=True):
            assert_product(made, a, b)
    with nbkern.options(memory_limit=64), pytest.raises(MemoryError):
        nbkern.matmul_each(*lists)


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS, *FOREIGN))
def test_each_framework(device, name):
    kind, lists = framework(name), matrices(SIZES[:2], np.float16)
    for made, a, b in zip(nbkern.matmul_each(*(map(kind.put, it) for it in lists)), *lists, strict=True):
        assert isinstance(made, kind.result_type)
        assert_product(kind.get(made), a, b)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_each_card(card, dtype):
    def call():
        x, odd = unfilled((256, 256), dtype), unfilled((256, 255), dtype)
        return nbkern.matmul_each([x, x, x, x.T, x.T], [x, x, x.T, odd, x.T])

    report, images = compiled_for(card, call)
    assert report.path == ("portable" if dtype == "float32" else card.highest_path("sm80"))
    for image in images:
        assert_clean(image, card)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ("[x, x], [x]", ValueError, "a_list has length 2 and b_list 1"),
        ("[], [x]", ValueError, "a_list has length 0 and b_list 1"),
        ("[x], [x], out=[y, y]", ValueError, "a_list has length 1 and out 2"),
        ("[x], 3", TypeError, "b_list is a int; it must be a list"),
        ("x, x", ValueError, r"a_list\[0\] has shape \(4,\); it must be a matrix"),
        ("[x, x], [x, x[:3]]", ValueError, r"a_list\[1\] has shape \(4, 4\) and b_list\[1\] \(3, 4\)"),
        ("[x], [None]", TypeError, r"b_list\[0\] is a NoneType"),
        ("[x, x], [x, x], out=[y[:4], y[5:]]", ValueError, r"out\[1\] has shape \(3, 4\); the product has \(4, 4\)"),
        ("[x] * 3, [x] * 3, out=[y[3:7], x, y[:4]]", ValueError, r"out\[0\] and out\[2\] are both written"),
        ("[x], [x], out=[y[:4]], dtype='float64'", TypeError, "dtype is float64 but out is float32"),
        ("[x], [x], dtype='int32'", TypeError, "cannot hold"),
        ("[x], [np.ones((4, 4), 'complex64')]", TypeError, "must be real"),
        (f"[x] * {MOST_PAIRS + 1}, [x]", ValueError, "a_list has more than 4,096"),
        (
            "[np.broadcast_to(np.float32(1), (2**29, 1))], [np.broadcast_to(np.float32(1), (1, 2**29))]",
            ValueError,
            "tiles",
        ),
    ],
)
def test_refusals(device, arguments, error, message):
    x, y = Guarded.holding(np.ones((4, 4), np.float32)), Guarded((8, 4), np.float32)
    with pytest.raises(error, match=message):
        eval(f"nbkern.matmul_each({arguments})", {"nbkern": nbkern, "np": np, "x": x.array, "y": y.array})
    x.assert_untouched()
    y.assert_untouched()
