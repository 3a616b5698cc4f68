"""Each tiled kernel, at sizes where on four SMs a block takes several tiles and each ring wraps twice or more."""

import itertools

import numpy as np
import pytest
from support.checking import PATHS, bfloat16, check_shape, kernels_of

import nbkern
from nbkern import GemmConfig

full = pytest.mark.full
MAJORS = list(itertools.product(("row", "column"), repeat=2))


def config(**fields):
    return GemmConfig(**{"schedule": "tiles", "swap": False, "ping_pong": False, "cluster": (1, 1)} | fields)


def some_in_full(values, always):
    return [value if value in always else pytest.param(value, marks=full) for value in values]


@pytest.mark.parametrize("majors", MAJORS, ids="-".join)
@pytest.mark.parametrize("dtype", some_in_full([np.float16, bfloat16], [bfloat16]))
def test_hopper_reads_every_layout_in_place(device, majors, dtype):
    wide = config(tile=(128, 256), cluster=(2, 1))
    report, _ = check_shape(device, (600, 520, 300), dtype, majors=majors, path="sm90", config=wide)
    assert kernels_of(report) == ["gemm_sm90"]


@pytest.mark.parametrize("majors", MAJORS, ids="-".join)
@pytest.mark.parametrize("path", ["sm80", "portable"])
def test_the_other_paths_read_every_layout_in_place(device, path, majors):
    with nbkern.options(arch=path):
        report, _ = check_shape(device, (132, 140, 200), majors=majors, path=path, config=config(tile=(64, 64)))
    assert kernels_of(report) == [f"gemm_{path}"]


@pytest.mark.parametrize("stages", some_in_full(range(1, 14), [1, 2, 3, 13]))
def test_hopper_takes_any_number_of_stages_that_fits(device, stages):
    chosen = config(tile=(64, 64), stages=stages, cluster=(2, 1))
    report, _ = check_shape(device, (250, 136, 64 * stages + 9), path="sm90", config=chosen)
    assert report.config.stages == stages


@pytest.mark.parametrize("stages", some_in_full([1, 2, 3, 4], [1]))
def test_the_largest_tile_takes_any_number_of_stages_that_fits(device, stages):
    check_shape(device, (520, 520, 330), path="sm90", config=config(tile=(128, 256), stages=stages, cluster=(2, 1)))


@pytest.mark.parametrize("stages", some_in_full(range(1, 7), [1, 2, 3]))
def test_ampere_takes_any_number_of_stages(device, stages):
    with nbkern.options(arch="sm80"):
        check_shape(device, (200, 200, 64 * stages + 73), path="sm80", config=config(tile=(64, 64), stages=stages))


@pytest.mark.parametrize("schedule", [None, "tiles", "split_k", "stream_k"])
def test_fewer_rows_than_their_class_take_fewer_tiles(device, schedule):
    """129 rows share their choice with 192, which would fill twelve of these tiles."""
    chosen = config(tile=(64, 16), swap=True, schedule=schedule)
    report, _ = check_shape(device, (129, 64, 1100), path="sm90", config=chosen)
    assert any(reason.startswith("9 tiles of 64 x 16") for reason in report.reasons)


HOPPER_VARIANTS = {
    "wide pair": config(tile=(128, 256), cluster=(1, 2)),
    "square cluster": config(tile=(128, 128), cluster=(2, 2)),
    "three panels": config(tile=(128, 192), cluster=(2, 1)),
    "narrow swizzle": config(tile=(128, 80, 32)),
    "two strips": config(tile=(256, 96)),
    "ping-pong": config(tile=(128, 128), cluster=(2, 1), ping_pong=True),
    "ping-pong with one stage": config(tile=(64, 128), stages=1, ping_pong=True),
    "narrow": config(tile=(64, 32)),
    "swapped": config(tile=(64, 16), swap=True),
}


@pytest.mark.parametrize("name", HOPPER_VARIANTS)
@pytest.mark.parametrize("majors", some_in_full(MAJORS, MAJORS[:1]), ids="-".join)
def test_hopper_variants(device, name, majors):
    chosen = HOPPER_VARIANTS[name]
    sizes = (24, 400, 600) if chosen.swap else (300, 280, 200)
    report, _ = check_shape(device, sizes, majors=majors, batch=(2,), path="sm90", config=chosen)
    assert kernels_of(report) == ["gemm_sm90"]


@pytest.mark.parametrize("majors", some_in_full(MAJORS, MAJORS[:1]), ids="-".join)
def test_one_kernel_serves_every_cluster(device, majors):
    """Some blocks of each larger cluster lie beyond an edge, and still load their part for the others."""
    kernels = set()
    for rows, columns in [(1, 1), (1, 2), (4, 1), (2, 4), (8, 1), (1, 8)]:
        chosen = config(tile=(64, 64), stages=2, cluster=(rows, columns), ping_pong=True)
        with nbkern.options(sms=8):
            report, _ = check_shape(device, (168, 296, 200), majors=majors, path="sm90", config=chosen)
        (launch,) = report.launches
        assert launch.cluster == rows * columns
        kernels.add(launch.ptx)
    assert len(kernels) == 1


@pytest.mark.parametrize("result", [np.float16, pytest.param(np.float32, marks=full)])
@pytest.mark.parametrize("schedule", ["tiles", "split_k"])
def test_a_swapped_wide_tile_is_stored_in_place(device, schedule, result):
    chosen = config(tile=(128, 96), swap=True, cluster=(1, 2), schedule=schedule)
    report, _ = check_shape(device, (170, 328, 600), result=result, path="sm90", config=chosen)
    assert kernels_of(report) == ["gemm_sm90"] + ["combine"] * (schedule == "split_k")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("dtype", "result"), [(np.float16, np.float32), pytest.param(np.float16, bfloat16, marks=full)]
)
def test_a_result_of_another_type_receives_the_float32_sum(device, path, dtype, result):
    with nbkern.options(arch=path):
        check_shape(device, (200, 264, 136), dtype, result=result, path=path, config=config(tile=(128, 128)))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("sizes", [(1, 72, 1), (65, 8, 63), (63, 72, 65), (129, 67, 7), (5, 3, 130)], ids=str)
def test_ragged_edges(device, path, sizes):
    with nbkern.options(arch=path):
        check_shape(device, sizes, path=path, config=config(tile=(64, 64)))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
@pytest.mark.parametrize("sizes", [(60, 56, 1000), (190, 184, 500)], ids=["one tile", "a short last wave"])
def test_shared_steps_give_the_same_bits_each_time(device, path, schedule, sizes):
    results = []
    for seed in range(2):
        with nbkern.options(arch=path, seed=seed):
            report, got = check_shape(device, sizes, path=path, config=config(tile=(64, 64), schedule=schedule))
        assert kernels_of(report) == [f"gemm_{path}", "combine"]
        results.append(got)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", ["wide pair", "ping-pong", "swapped"])
@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_shared_steps_in_hopper_variants(device, name, schedule):
    chosen = GemmConfig(**vars(HOPPER_VARIANTS[name]) | {"schedule": schedule})
    sizes = {"swapped": (9, 60, 900), "wide pair": (380, 500, 330), "ping-pong": (250, 376, 330)}[name]
    report, _ = check_shape(device, sizes, path="sm90", config=chosen)
    assert "combine" in kernels_of(report)
    assert report.config.schedule == schedule


@pytest.mark.parametrize("majors", some_in_full(MAJORS, MAJORS[:2]), ids="-".join)
@pytest.mark.parametrize("path", ["sm90", "sm80"])
def test_tf32_rounds_its_operands_to_nearest(device, path, majors):
    with nbkern.options(arch=path):
        _, got = check_shape(device, (136, 132, 300), np.float32, majors=majors, path=path, tf32=True)
    rng = np.random.default_rng(0)
    exact = rng.standard_normal((136, 300)) @ rng.standard_normal((300, 132))
    assert 1e-4 < np.linalg.norm(got - exact) / np.linalg.norm(exact) < 4e-4  # cutting the bits off would give 8e-4


@pytest.mark.parametrize("majors", some_in_full(MAJORS, [MAJORS[0], MAJORS[3]]), ids="-".join)
def test_float64_runs_on_the_tensor_cores(device, majors):
    with nbkern.options(arch="sm80"):
        report, _ = check_shape(device, (140, 150, 90), np.float64, majors=majors, path="sm80")
    assert "mma.sync" in report.ptx


@pytest.mark.parametrize(
    ("card", "dtype", "path"),
    [("T4", bfloat16, "portable"), ("RTX 4090", bfloat16, "sm80"), ("A100", np.float64, "sm80")],
)
def test_other_cards_run_their_own_ptx_on_the_emulator(card, dtype, path):
    with nbkern.options(device="emulator", card=card, sms=2):
        check_shape("emulator", (70, 90, 150), dtype, path=path)
