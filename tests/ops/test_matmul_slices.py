"""float32 on Hopper's tensor cores, in bfloat16 slices: as exact as plain float32, for every input."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support.arrays import LAYOUTS
from support.cards import assert_clean
from support.checking import assert_product, check_product, check_shape, kernels_of, random_array
from support.fusion import SLICED, check
from support.fusion_functions import OPERATIONS
from support.marks import full
from support.scaled import check_grouped, draw_grouped, draw_indices

import nbkern
from nbkern import GemmConfig
from nbkern.launch.cache import get_image
from nbkern.launch.operation import Operation
from nbkern.launch.panels.plan import Situation, plan_panels
from nbkern.ops.gemm import slicing
from nbkern.ops.gemm.planner import ProductKeywords, plan_matmul
from nbkern.plan.card import A100, H100
from nbkern.plan.dtypes import complex64, float16, float32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options

SMALL = SLICED.config
LARGE = replace(SMALL, tile=(128, 128, 32), cluster=(2, 1))
SHORT = replace(SMALL, tile=(64, 64, 16))
SPLIT = replace(SMALL, schedule="split_k")
IN_CLUSTERS = replace(SMALL, schedule="cluster_split_k", splits=2, cluster=None)
FLOAT32 = np.finfo(np.float32)


def multiplied(a, b, config=SMALL):
    a, b = nbkern.to_device(a), nbkern.to_device(b)
    assert nbkern.explain(nbkern.matmul, a, b, config=config).path == "sm90"
    return nbkern.to_host(nbkern.matmul(a, b, config=config))


def plan(m, n, k, dtype=float32, card=H100, arch="auto", config=None, limit=None):
    operands = Layout.contiguous((m, k), dtype), Layout.contiguous((k, n), dtype)
    keywords = ProductKeywords(None, False, config)
    return plan_matmul(Request(operands, None, False, card, arch, keywords, ("a", "b"), memory_limit=limit))


@pytest.fixture
def with_pass(monkeypatch):
    """The smaller operand is cut beforehand, however small it is."""
    monkeypatch.setattr(slicing, "_FEWEST_USES", 0)
    monkeypatch.setattr(slicing, "is_quicker", lambda *_, **__: True)


MAJORS = list(itertools.product(("row", "column"), repeat=2))


@pytest.mark.parametrize("majors", MAJORS, ids="-".join)
def test_every_layout_is_sliced_in_the_kernel(device, majors):
    report, _ = check_shape(device, (72, 76, 164), np.float32, majors=majors, batch=(2,), path="sm90", config=SMALL)
    assert kernels_of(report) == ["gemm_sm90"] and not report.scratch


@pytest.mark.parametrize("majors", [MAJORS[0], *(full(it) for it in MAJORS[1:])], ids="-".join)
def test_fewer_than_32_terms_take_shorter_steps(device, majors):
    config = replace(SMALL, tile=(64, 32))
    report, _ = check_shape(device, (72, 76, 28), np.float32, majors=majors, path="sm90", config=config)
    assert report.config.tile == (64, 32, 16)


@pytest.mark.parametrize("swap", [False, full(True)])
@pytest.mark.parametrize("majors", [MAJORS[0], *(full(it) for it in MAJORS[1:])], ids="-".join)
def test_a_pass_may_cut_the_smaller_operand(device, with_pass, majors, swap):
    sizes, config = (76, 140, 164) if swap else (140, 76, 164), replace(SMALL, swap=swap)
    report, _ = check_shape(device, sizes, np.float32, majors=majors, batch=(2,), path="sm90", config=config)
    assert kernels_of(report) == ["cut_slices", "gemm_sm90"]


@pytest.mark.parametrize("route", ["in the kernel", "with_pass"])
@pytest.mark.parametrize("layout", [it if it in ("ragged", "reversed") else full(it) for it in LAYOUTS])
def test_any_strides_and_a_broadcast_batch(device, request, layout, route):
    if route == "with_pass":
        request.getfixturevalue(route)
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (67, 67), np.float32), random_array(rng, (2, 67, 21), np.float32)
    check_product(device, a, b, layouts=(layout,) * 3, path="sm90", config=SMALL)


@pytest.mark.parametrize(
    "config",
    [
        LARGE,
        SPLIT,
        full(IN_CLUSTERS),
        full(replace(LARGE, cluster=(1, 2), stages=1, schedule="stream_k")),
        full(replace(SMALL, tile=(128, 64, 32), swap=True)),
        full(replace(SMALL, tile=(128, 96, 32))),
        full(replace(SMALL, tile=(128, 16, 32))),
        full(replace(SMALL, tile=(128, 128, 16))),
    ],
    ids=str,
)
def test_tiles_and_schedules(device, config):
    check_shape(device, (270, 136, 200), np.float32, path="sm90", config=config)


@pytest.mark.parametrize("dtypes", [(np.complex64, np.complex64), full((np.float16, np.float32))], ids=str)
def test_other_types_that_are_multiplied_in_float32(device, dtypes):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (70, 72), dtypes[0]), random_array(rng, (72, 40), dtypes[1])
    check_product(device, a, b, result=dtypes[1], path="sm90", config=SMALL)


def test_the_identity_gives_back_every_finite_number(device):
    bits = np.random.default_rng(0).integers(0, 2**32, (64, 72), np.uint32)
    b = np.nan_to_num(bits.view(np.float32))
    b[0, :6] = FLOAT32.max, -FLOAT32.max, FLOAT32.smallest_subnormal, FLOAT32.tiny, np.nextafter(FLOAT32.tiny, 0), 0
    b[:, 40:] = (bits[:, 40:] & 0x9FFFFFFF).view(np.float32)  # under 2^-63: these columns need no repair
    identity = np.identity(64, np.float32)
    np.testing.assert_array_equal(multiplied(identity, b), b)
    np.testing.assert_array_equal(multiplied(b.T, identity), b.T)


@pytest.mark.parametrize("bits", [(9, 9), (1, 17), (17, 1)], ids=str)
def test_integers_are_exact_while_their_terms_add_up_to_under_two_to_the_24(device, bits):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1 - 2**count, 2**count, (64, 64)) for count in bits)
    a[0], b[:, 0] = 2 ** bits[0] - 1, 2 ** bits[1] - 1
    np.testing.assert_array_equal(multiplied(a.astype(np.float32), b.astype(np.float32)), a @ b)


DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "wide": lambda rng, shape: rng.standard_normal(shape) * 10 ** rng.uniform(-4, 4, shape),
    "tiny": lambda rng, shape: rng.standard_normal(shape) * 1e-20,  # whose products are subnormal
}


@pytest.mark.parametrize("terms", [full(16), full(24), 64, 512, full(16384)])
@pytest.mark.parametrize("kind", DATA)
def test_the_error_is_below_that_of_a_plain_float32_sum(device, kind, terms):
    rng = np.random.default_rng(0)
    a, b = (DATA[kind](rng, shape).astype(np.float32) for shape in ((48, terms), (terms, 48)))
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    plain = np.zeros((48, 48), np.float32)
    for column, row in zip(wide_a.T, wide_b, strict=True):
        plain = (plain + np.outer(column, row)).astype(np.float32)
    got = multiplied(a, b, SHORT if terms < 32 else SMALL)
    exact, magnitude = wide_a @ wide_b, np.abs(wide_a) @ np.abs(wide_b)
    ours, theirs = (np.linalg.norm((it - exact) / magnitude) for it in (got, plain))
    assert ours < theirs


@pytest.mark.parametrize("config", [SMALL, SPLIT, LARGE, full(IN_CLUSTERS)], ids=str)
def test_infinity_and_nan_are_where_numpy_has_them_and_change_nothing_else(device, config):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-0.4, 0.4, shape).astype(np.float32) for shape in ((75, 131), (131, 44)))
    clean = multiplied(a, b, config)
    a[3, 130], a[20, 1], a[21, 64], a[74, 5] = FLOAT32.max, np.inf, np.nan, -np.inf
    a[30, [2, 100]] = np.inf, -np.inf
    b[7, 43], b[1, 0] = np.inf, 0
    got = multiplied(a, b, config)
    with np.errstate(invalid="ignore"):
        expected = (a.astype(np.float64)[:, :, None] * b).sum(1)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.where(is_finite, 0, got), np.where(is_finite, 0, expected))
    assert_product(got[3:4, :43], a[3:4], b[:, :43])
    others = np.ix_(np.delete(range(75), (3, 20, 21, 30, 74)), range(1, 43))
    np.testing.assert_array_equal(got[others], clean[others])


@pytest.mark.full
def test_a_pass_changes_no_bit(device, request):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((72, 132), np.float32), rng.standard_normal((132, 44), np.float32)
    a[3, 130], a[20, 1], b[7, 43], b[5, 2], b[:, 9] = FLOAT32.max, np.inf, -np.inf, 1e35, 1e-42
    config = replace(SMALL, stages=3)
    without = multiplied(a.T.copy().T, b, config)
    request.getfixturevalue("with_pass")
    np.testing.assert_array_equal(multiplied(a.T.copy().T, b, SMALL), without)


def test_rows_that_span_sixty_orders_of_magnitude(device):
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((40, 64)) * np.logspace(-30, 30, 64)).astype(np.float32)
    b = rng.standard_normal((64, 40)).astype(np.float32)
    b[:, ::2] *= np.logspace(30, -30, 64, dtype=np.float32)[:, None]
    check_product(device, a, b, path="sm90", config=SMALL)


@pytest.mark.parametrize("is_indexed", [full(False), True])
def test_groups(device, is_indexed):
    sizes = [0, 70, 1, 0, 64]
    indices = draw_indices(sum(sizes) + 9, 50) if is_indexed else {}
    a, b = draw_grouped(50 if is_indexed else sum(sizes) + 9, 5, 40, 72, (np.float32,) * 2)
    a.values[7] *= np.float32(1e33)  # whose sums are repaired
    check_grouped(device, a, b, sizes, path="sm90", result=np.float32, config=SMALL, **indices)


@pytest.mark.parametrize("shapes", [((520, 64), (64, 300)), ((3, 1, 120, 64), (2, 64, 96))], ids=str)
def test_large_operands_are_cut_in_panels_that_share_their_scratch(device, monkeypatch, with_pass, shapes):
    monkeypatch.setattr(slicing, "MOST_BYTES", 60_000)
    a, b = (random_array(np.random.default_rng(0), shape, np.float32) for shape in shapes)
    report, _ = check_product(device, a, b, path="sm90", config=SMALL)
    assert kernels_of(report).count("cut_slices") == (3 if len(shapes[0]) == 2 else 2)
    assert sum(report.scratch) <= 60_000


def test_an_epilogue_follows_its_panel(device, monkeypatch, with_pass):
    monkeypatch.setattr(slicing, "MOST_BYTES", 50_000)
    report, _ = check(device, SLICED, OPERATIONS["epilogue"]((140, 136, 64), np.float32))
    assert kernels_of(report).count("cut_slices") == 2


@pytest.mark.parametrize("is_repeated", [False, True])
def test_with_no_room_for_the_slices_the_kernel_cuts_them(device, monkeypatch, with_pass, is_repeated):
    values = [
        random_array(np.random.default_rng(0), shape, np.float32) for shape in ((88, 96), (96, 44 + 4 * is_repeated))
    ]
    (a, b), out = map(nbkern.to_device, values), nbkern.zeros((88, values[1].shape[1]), np.float32)
    assert nbkern.explain(nbkern.matmul, a, b, out, config=SMALL).scratch
    if is_repeated:
        nbkern.matmul(nbkern.zeros(a.shape, a.dtype), b, out, config=SMALL)
    with monkeypatch.context() as patch:
        refusal = mock.Mock(side_effect=MemoryError)
        patch.setattr(type(choose_device(current_options(), {})[0]), "scratch", refusal)
        nbkern.matmul(a, b, out, config=SMALL)
    assert refusal.called
    assert_product(nbkern.to_host(out), *values)


def test_only_products_that_gain_take_slices():
    def purposes(*sizes, **keywords):
        program = plan(*sizes, **keywords)
        return program.path, any(it.purpose.startswith("cut") for it in program.launches)

    assert {purposes(4096, 4096, 4096, dtype=dtype) for dtype in (float32, complex64)} == {("sm90", True)}
    assert {purposes(*it) for it in ((512, 512, 512), (4, 8192, 8192), (8192, 8192, 16))} == {("sm90", False)}
    assert {plan(*it).path for it in ((1, 8192, 8192), (8192, 8192, 8), (8191, 8191, 17))} == {"portable"}
    assert plan(4096, 4096, 4096, card=A100).path == plan(4096, 4096, 4096, arch="sm80").path == "portable"


def test_scratch_is_bounded_and_keeps_to_the_memory_limit():
    huge = plan(16384, 16384, 16384)
    assert huge.path == "sm90"
    assert sum(huge.scratch) < 2**30
    result = 4 * 4096**2
    roomy, tight = (plan(4096, 4096, 4096, limit=result + spare) for spare in (2**27, 2**20))
    assert roomy.path == tight.path == "sm90"
    assert sum(roomy.scratch) <= 2**27 and len(tight.launches) < len(roomy.launches)


def test_the_bound_covers_copies_of_the_result_and_of_other_types():
    odd = plan(16384, 50257, 768)  # TMA cannot store such rows
    operands = Layout.contiguous((16384, 8192), float16), Layout.contiguous((8192, 4096), float32)
    mixed = plan_matmul(Request(operands, None, False, H100, "auto", ProductKeywords(None, False, None), ("a", "b")))
    for program in (odd, mixed):
        assert program.path == "sm90"
        assert sum(program.scratch) < 2**30 + 2**25  # with the partial sums


def test_slices_leave_room_for_the_copies_of_host_arrays():
    square = Layout.contiguous((4096, 4096), float32)
    request = Request((square,) * 2, None, False, H100, "auto", ProductKeywords(None, False, None), ("a", "b"))
    uncut, budget = Operation("uncut", ("a", "b"), plan_matmul), 4 * square.span[1] + 2**23
    panels = plan_panels(uncut, replace(request, memory_limit=budget), Situation((True,) * 3, False, budget))
    assert panels.device_bytes <= budget
    assert [step.main.path for step in panels.steps.values()] == ["sm90"]


def test_a_config_that_fits_only_slices_decides_with_few_terms_or_little_room():
    assert plan(256, 256, 8, config=SMALL).path == plan(255, 255, 255, config=SMALL, limit=0).path == "sm90"
    assert plan(4096, 4096, 8, config=GemmConfig(schedule="tiles")).path == "portable"


@pytest.mark.full
def test_such_a_config_serves_each_panel_of_host_arrays(device):
    a, b = (random_array(np.random.default_rng(0), shape, np.float32) for shape in ((70, 1030), (1030, 40)))
    with nbkern.options(memory_limit=200_000):
        report = nbkern.explain(nbkern.matmul, a, b, config=SMALL)
        assert report.path == "sm90" and report.panels.count > 1
        assert_product(nbkern.matmul(a, b, config=SMALL), a, b)


@pytest.mark.full
def test_a_call_that_fits_its_limit_only_without_slices_goes_without(device):
    """A grouped product's `out` on the host is copied whole, unknown to the planner. TMA needs a copy of `a`."""
    rng, config = np.random.default_rng(0), GemmConfig(schedule="tiles")
    a, b = (random_array(rng, shape, np.float32) for shape in ((1024, 257), (1, 257, 512)))
    sizes, out = np.array([1024], np.int32), np.full((1024, 512), np.nan, np.float32)
    needed = sum(it.nbytes for it in (a, b, sizes, out))
    for limit, path in ((2 * needed, "sm90"), (needed, "portable")):
        with nbkern.options(memory_limit=limit):
            assert nbkern.explain(nbkern.grouped_matmul, a, b, sizes, out=out, config=config).path == path
    with nbkern.options(memory_limit=needed - 1), pytest.raises(MemoryError, match=f"needs {needed:,} bytes"):
        nbkern.grouped_matmul(a, b, sizes, out=out, config=config)
    with nbkern.options(memory_limit=needed):
        assert_product(nbkern.grouped_matmul(a, b, sizes, out=out, config=config), a, b[0])


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (768, 768, 768), (256, 256, 256)], ids=str)
def test_the_reported_config_gives_the_same_launches(sizes):
    chosen = plan(*sizes)
    assert plan(*sizes, config=chosen.config).launches == chosen.launches


@pytest.mark.parametrize("limit", [None, 0], ids=["a pass", "no pass"])
@pytest.mark.parametrize(
    "tile", [(128, 128), *map(full, [[128, 96], [128, 64], [128, 16], [64, 64], [64, 32]])], ids=str
)
def test_the_kernels_compile_cleanly(tile, limit):
    for launch in plan(4096, 4096, 4096, config=GemmConfig(tile=tile, swap=False), limit=limit).launches:
        assert_clean(get_image(launch.kernel, H100.target), H100)


@pytest.mark.full
def test_a_plan_is_not_reused_under_a_lower_memory_limit(device):
    a = random_array(np.random.default_rng(0), (255, 255), np.float32)
    on_device, config = nbkern.to_device(a), GemmConfig(schedule="tiles")
    for limit, path in ((None, "sm90"), (a.nbytes + 1000, "portable")):
        with nbkern.options(memory_limit=limit):
            assert nbkern.explain(nbkern.matmul, on_device, on_device, config=config).path == path
            assert_product(nbkern.to_host(nbkern.matmul(on_device, on_device, config=config)), a, a)
