"""What `matmul` chooses and refuses. These plan and compile, and run nothing."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.cards import B200, CARDS, assert_clean

import nbkern
from nbkern import GemmConfig
from nbkern.launch.cache import get_image
from nbkern.ops.gemm import cost
from nbkern.ops.gemm.choice import candidates, choose, path_for
from nbkern.ops.gemm.extent import Extent
from nbkern.ops.gemm.planner import ProductKeywords, plan_matmul
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.variants import Variant
from nbkern.plan.card import A100, H100, T4
from nbkern.plan.dtypes import bfloat16, complex64, float16, float32, float64, int8, int64, tfloat32
from nbkern.plan.image import KernelSpec
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer, Request
from nbkern.plan.view import View

full = pytest.mark.full


def plan(m, n, k, dtype=bfloat16, card=H100, config=None, tf32=False):
    operands = Layout.contiguous((m, k), dtype), Layout.contiguous((k, n), dtype)
    return plan_matmul(Request(operands, None, False, card, "auto", ProductKeywords(None, tf32, config), ("a", "b")))


def test_many_shapes_need_few_kernels():
    sizes = 8 * np.round(2 ** np.random.default_rng(0).uniform(0, 11, (200, 3))).astype(int)
    kernels = {launch.kernel for m, n, k in sizes.tolist() for launch in plan(m, n, k).launches}
    assert 10 <= len(kernels) <= 32


def test_sizes_are_not_compiled_in():
    config = GemmConfig(tile=(128, 256), cluster=(2, 1), swap=False, schedule="tiles")
    assert plan(300, 520, 64, config=config).launches[0].kernel == plan(9999, 8, 8000, config=config).launches[0].kernel


def test_the_choice_follows_the_shape():
    large, decode, deep = plan(8192, 8192, 8192).config, plan(1, 8192, 8192).config, plan(128, 128, 65536).config
    assert large.tile[0] * large.tile[1] >= 128 * 192
    assert np.prod(large.cluster) == 2
    assert (decode.swap, decode.tile[1] <= 32) == (True, True)
    assert deep.schedule == "split_k"


def test_only_lines_that_straddle_get_more_than_a_pair_of_blocks():
    assert np.prod(plan(896, 1024, 8192).config.cluster) <= 2 < np.prod(plan(896, 1032, 8200).config.cluster)


def test_neighbouring_row_counts_share_one_ranking(monkeypatch):
    evaluations, cycles = [], cost.Model.cycles
    monkeypatch.setattr(cost.Model, "cycles", lambda *given: evaluations.append(given) or cycles(*given))
    first, count = plan(641, 4104, 4120), len(evaluations)
    others = [plan(rows, 4104, 4120) for rows in range(642, 705)]
    assert len(evaluations) == count > 0
    assert {it.launches[0].kernel for it in others} == {first.launches[0].kernel}
    plan(705, 4104, 4120)
    assert len(evaluations) > count


def test_a_class_of_sizes_loses_little_against_a_choice_for_each():
    losses = []
    for rows, columns, depth in np.round(2 ** np.random.default_rng(1).uniform(3, 13, (60, 3))).astype(int).tolist():
        shapes = (rows, depth), (depth, columns), (rows, columns)
        problem = Problem.dense(*(View(Pointer(at), Layout.contiguous(it, bfloat16)) for at, it in enumerate(shapes)))
        given = problem, bfloat16, "sm90", H100, GemmConfig()
        chosen = choose(*given)
        best = candidates(*given)[0]
        variant = Variant(chosen.kernel, chosen.kernel.block.resident_on(H100))
        model = cost.Model(Extent.of(problem.T if chosen.swap else problem, chosen.fit), chosen.fit, "sm90", H100)
        losses.append(model.cycles(variant, chosen.division) / best.cycles)
        assert chosen.division.patches == chosen.kernel.tiling.count(
            (columns, rows) if chosen.swap else (rows, columns)
        )
    assert np.mean(losses) < 1.01 and max(losses) < 1.12


def test_a_very_long_sum_still_fills_the_card():
    assert plan(32, 32, 10**9, float32).launches[0].blocks >= H100.sms


def test_broadcast_operands_are_never_expanded():
    a, b = (Layout.contiguous(shape, float16) for shape in ((8, 1, 8, 1, 128, 4096), (8, 1, 8, 4096, 128)))
    program = plan_matmul(Request((a, b), None, False, H100, "auto", ProductKeywords(None, False, None), ("a", "b")))
    assert sum(program.scratch) < 2**26


@pytest.mark.parametrize(("sizes", "path"), [((1, 64, 256), "sm90"), ((4, 4, 256), "sm90"), ((4, 4, 16), "portable")])
def test_a_small_matrix_takes_a_tile_if_it_is_deep(sizes, path):
    assert plan(*sizes).path == path


def test_the_smaller_complex_operand_is_the_one_rewritten():
    assert sum(plan(1, 16384, 16384, complex64).scratch) < 1.1 * 8 * 16384**2


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (1, 8192, 8192), (128, 128, 65536), (3000, 3584, 3584)], ids=str)
def test_the_reported_config_gives_the_same_launches(sizes):
    chosen = plan(*sizes)
    assert plan(*sizes, config=chosen.config).launches == chosen.launches


@pytest.mark.parametrize(
    ("card", "paths"),
    [
        (T4, "portable portable portable portable"),
        (A100, "sm80 sm80 portable sm80"),
        (H100, "sm90 sm90 sm90 sm90"),
        (B200, "sm80 sm80 portable sm80"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_each_card_takes_its_highest_path(card, paths):
    calls = (float16, False), (float32, True), (float32, False), (float64, False)
    assert [plan(512, 512, 512, dtype, card, tf32=tf32).path for dtype, tf32 in calls] == paths.split()


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.target)
def test_a_large_product_compiles_cleanly_for_each_card(card):
    for launch in plan(4096, 4096, 4096, card=card).launches:
        assert_clean(get_image(launch.kernel, card.target), card)


@full
@pytest.mark.parametrize("dtype", [float16, bfloat16, tfloat32, float32, float64, int8, int64], ids=str)
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.target)
@pytest.mark.parametrize("transposed", [False, True], ids=["a@b", "a@b.T"])
def test_every_kernel_on_offer_compiles_cleanly(card, dtype, transposed):
    path, stored = path_for(dtype, card, "auto"), float32 if dtype == tfloat32 else dtype
    matrix = View(Pointer(0), Layout.contiguous((512, 512), stored))
    problem = Problem.dense(matrix, matrix.mT if transposed else matrix, matrix)
    offered = candidates(problem, stored if path == "portable" else dtype, path, card, GemmConfig(swap=False), np.inf)
    for kernel in {choice.kernel.compiled for choice in offered}:
        # This tile fills the registers, and CUDA 13.5 spills one value of it.
        is_known_to_spill = (card.target, dtype, kernel.tiling.rows) == ("sm_100", int64, 128)
        image = get_image(KernelSpec(f"nbkern.kernels.gemm.{path}:build", (kernel,)), card.target)
        assert_clean(image, card, spare_bytes=8 if is_known_to_spill else 0)


@pytest.mark.parametrize("card", [T4, *(pytest.param(card, marks=full) for card in CARDS[1:])], ids=lambda c: c.target)
def test_the_helping_kernels_compile_cleanly_for_each_card(card):
    programs = plan(255, 253, 257, card=card), plan(64, 64, 65536, card=card), plan(1, 1, 2**20, card=card)
    for kernel in {launch.kernel for program in programs for launch in program.launches}:
        assert_clean(get_image(kernel, card.target), card)


REFUSALS = {
    "inner sizes": (ValueError, r"a's last axis \(24\).*\(16\)", {"b": np.ones((16, 24), np.float16)}),
    "batch axes": (ValueError, "batch axes", {"a": np.ones((2, 24, 24), np.float16), "b": np.ones((3, 24, 24))}),
    "a scalar": (ValueError, "b is a scalar", {"b": np.float16(2)}),
    "out's shape": (ValueError, r"out has shape \(24, 24\).*\(24, 8\)", {"b": np.ones((24, 8), np.float16)}),
    "out's kind": (TypeError, "out is float16.*complex64", {"b": np.ones((24, 24), np.complex64)}),
    "two types": (TypeError, "dtype is float32 but out is float16", {"dtype": np.float32}),
    "fp8": (TypeError, "scaled_matmul", {"dtype": "float8_e4m3fn", "out": None}),
    "tf32": (ValueError, "tf32 is 'yes'", {"tf32": "yes"}),
    "a dict": (TypeError, "GemmConfig", {"config": {"stages": 2}}),
    "stages": (ValueError, "shared memory.*4 stages fit", {"config": GemmConfig(tile=(128, 256), stages=5)}),
    "registers": (ValueError, "registers", {"config": GemmConfig(tile=(256, 256))}),
    "tile": (ValueError, "multiple of 64", {"config": GemmConfig(tile=(100, 64))}),
    "cluster": (ValueError, "cluster has", {"config": GemmConfig(cluster=(4, 4))}),
    "sharing": (ValueError, "split evenly", {"config": GemmConfig(tile=(64, 64), cluster=(3, 1))}),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_is_refused_and_out_is_untouched(device, name):
    error, message, changes = REFUSALS[name]
    out, ones = Guarded((24, 24), np.float16), np.ones((24, 24), np.float16)
    with pytest.raises(error, match=message):
        nbkern.matmul(**{"a": ones, "b": ones, "out": out.array} | changes)
    out.assert_untouched()


@pytest.mark.parametrize(
    ("arch", "config"),
    [("sm80", GemmConfig(cluster=(2, 1))), ("sm80", GemmConfig(tile=(96, 64))), ("portable", GemmConfig(stages=3))],
    ids=str,
)
def test_a_config_is_judged_by_the_path_it_meets(device, arch, config):
    ones = np.ones((24, 24), np.float16)
    with nbkern.options(arch=arch), pytest.raises(ValueError, match=f"does not fit the {arch} path"):
        nbkern.matmul(ones, ones, config=config)


@pytest.mark.parametrize(
    "fields",
    [{"tile": 128}, {"tile": (0, 64)}, {"stages": 0}, {"stages": True}, {"schedule": "fast"}, {"swap": 1}],
    ids=str,
)
def test_a_config_that_means_nothing_is_refused_when_it_is_made(fields):
    with pytest.raises(ValueError, match=f"config's {next(iter(fields))} is"):
        GemmConfig(**fields)


def test_a_tile_whose_lines_the_threads_cannot_copy_is_refused(device):
    with pytest.raises(ValueError, match="cannot copy whole lines"), nbkern.options(arch="sm80"):
        nbkern.matmul(np.ones((16, 40)).T, np.ones((16, 16)), config=GemmConfig(tile=(512, 16), swap=False))


def test_an_axis_too_long_to_count_is_refused():
    with pytest.raises(ValueError, match="at most"):
        plan(2**31, 8, 8)
