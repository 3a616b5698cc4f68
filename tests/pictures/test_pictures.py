"""The data behind each picture. They are made on the emulator, with or without a GPU."""

import io
import itertools
import subprocess
import sys

import numpy as np
import pytest
from support.processes import ROOT
from support.toolkit import tutorial

import nbkern
from nbkern import tile
from nbkern.emulator.machine import recording

pytest.importorskip("matplotlib")
from nbkern import pictures
from nbkern.pictures import fragments, spans, swizzles, timelines

CYCLE = spans.EMPTY, spans.FILLING, spans.FULL, spans.READING
FULL = pytest.mark.full


def words_of(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    return {it.get_text() for it in figure.findobj(lambda artist: hasattr(artist, "get_text"))}


@pytest.mark.parametrize("major", ["row", "column"])
@pytest.mark.parametrize("dtype", [tile.int8, tile.float16, tile.float64], ids=str)
@pytest.mark.parametrize(("line_bytes", "ways"), [(32, 2), (64, 4), (128, 8), (512, 8)])
def test_a_swizzle_removes_every_conflict(major, dtype, line_bytes, ways):
    shape = 16, line_bytes // dtype.itemsize
    matrix = tile.Tile(*(shape if major == "row" else shape[::-1]), dtype, major)
    plain, swizzled = (swizzles.chunk_offsets(matrix, is_swizzled) for is_swizzled in (False, True))
    assert (plain.ravel() == 16 * np.arange(8 * ways)).all()
    assert (swizzled == plain ^ plain // 128 % ways * 16).all()
    for chunk in range(ways):
        assert swizzles.reads_by_bank(plain[:, chunk]).max() == ways
        assert (swizzles.reads_by_bank(swizzled[:, chunk]) == 1).all()


def test_the_swizzle_s_picture_names_the_conflicts():
    words = words_of(pictures.swizzle(tile.Tile(32, 64, tile.float16, "column"), chunk=3))
    assert {"Without a swizzle: 4-way bank conflict", "With the 64-byte swizzle: no conflict", "c7 · 3"} <= words


@pytest.mark.parametrize(
    ("mma", "warp_of", "strip_of"),
    [
        (tile.Wgmma(256, 24, 2), lambda i, j: i // 128 * 4 + i // 16 % 4, lambda i: i // 64 % 2),
        pytest.param(
            tile.WarpMma(64, 32, tile.float16, 2, 2),
            lambda i, j: j // 16 * 2 + i // 32,
            lambda i: i // 16 % 2,
            marks=FULL,
        ),
    ],
)
def test_a_fragment_s_holders_are_those_of_the_tensor_cores(mma, warp_of, strip_of):
    (i, j), width = np.indices((mma.rows, mma.columns)), mma.layout.warp_columns
    threads, registers = fragments.holders(mma.layout)
    assert (threads == 32 * warp_of(i, j) + i % 8 * 4 + j % 8 // 2).all()
    assert (registers == strip_of(i) * width // 2 + j % width // 8 * 4 + i % 16 // 8 * 2 + j % 2).all()
    assert {"T37", "T63", "r7", "warp 3"} <= words_of(pictures.fragment(mma, thread=37))


def column_sums(number, steps):
    module = tutorial(number)
    x = np.ones((steps * module["ROWS"], 2 * module["COLUMNS"]), np.float32)
    return lambda: module["column_sums"][2](x, np.empty(x.shape[1], np.float32))


def gemm(steps):
    a, b, c = (np.ones(shape, np.float16) for shape in ((256, 64 * steps), (64 * steps, 256), (256, 256)))
    return lambda: tutorial(4)["matmul"](a, b, c, c.shape)


def state_at(lane, step):
    return next(span.state for span in lane if span.start <= step < span.stop)


def checked_lanes(call, block=0):
    """Each lane covers the whole axis, each stage goes round its cycle, and a wait ends as its stage gets ready."""
    lanes = spans.lanes_of(timelines.recording_of(call, block))
    for lane in (*lanes.roles.values(), *lanes.stages.values()):
        assert [span.start for span in lane] + [lanes.steps] == [0] + [span.stop for span in lane]
    for lane in lanes.stages.values():
        assert all(span.state == state for span, state in zip(lane, itertools.cycle(CYCLE)))
    for span in itertools.chain(*lanes.roles.values()):
        if span.state and span.state.stage in lanes.stages:
            lane = lanes.stages[span.state.stage]
            assert state_at(lane, span.stop - 1) != span.state.end == state_at(lane, span.stop)
    return lanes


@pytest.mark.parametrize(
    ("call", "roles"),
    [
        (lambda: column_sums(1, 9), ["worker"]),
        (lambda: column_sums(2, 9), ["worker"]),
        (lambda: gemm(9), ["consumer, warps 0-3", "consumer, warps 4-7", "producer"]),
    ],
    ids=["cp.async", "TMA", "roles and multicast"],
)
def test_a_timeline_shows_each_step_in_its_stage(call, roles):
    waits = set()
    for seed in range(3):
        with nbkern.options(seed=seed):
            lanes = checked_lanes(call(), block=seed % 2)
        assert list(lanes.roles) == roles
        reads = sorted((it.start, at) for (_, at), lane in lanes.stages.items() for it in lane if it.state == CYCLE[3])
        assert [at for _, at in reads] == [step % len(lanes.stages) for step in range(9)]
        waits |= {(role, span.state.end) for role, lane in lanes.roles.items() for span in lane if span.state}
    assert (roles[0], "full") in waits
    if "producer" in roles:
        assert {role for role, end in waits if end == "empty"} == {"producer"} and ("producer", "full") not in waits


@FULL
@pytest.mark.parametrize("arch", ["sm90", "sm80"])
@pytest.mark.parametrize("operation", ["matmul", "attention"])
def test_a_built_in_operation_has_a_timeline(operation, arch):
    x = np.ones((1, 1, 512, 64), np.float16)
    arguments = (x.mT, x) if operation == "matmul" else (x, x, x)
    with nbkern.options(arch=arch, sms=1):
        lanes = checked_lanes(lambda: getattr(nbkern, operation)(*arguments))
    assert sum(span.state == spans.READING for lane in lanes.stages.values() for span in lane) >= 4


def test_the_timeline_says_what_its_axis_is():
    words = words_of(pictures.timeline(column_sums(2, 5)))
    assert {"worker", "ring[3]", *CYCLE} <= words and any("not the GPU's time" in word for word in words)


def test_only_a_recorded_launch_has_recording_parts(monkeypatch):
    monkeypatch.setattr(recording, "RECORDED", None)
    with nbkern.options(device="emulator"):
        column_sums(2, 2)()
    with pytest.raises(AttributeError):
        pictures.timeline(column_sums(2, 2))
    assert recording.begin("any", None, 1) is None


@pytest.mark.parametrize(
    ("draw", "error", "words"),
    [
        (lambda: pictures.swizzle((64, 64)), TypeError, "must be a tile.Tile"),
        (lambda: pictures.swizzle(tile.Tile(8, 16, tile.float16), chunk=2), ValueError, "chunk is 2"),
        (lambda: pictures.fragment(tile.Tile(8, 16, tile.float16)), TypeError, "must be a tile.Wgmma"),
        (lambda: pictures.fragment(tile.Wgmma(64, 8, 1), thread=128), ValueError, "from 0 to 127"),
        (lambda: pictures.timeline(np.ones(2)), TypeError, "pass a function"),
        (lambda: pictures.timeline(lambda: None), ValueError, "ran nothing"),
        (lambda: pictures.timeline(column_sums(2, 1), block=2), ValueError, "column_sums on 2 blocks"),
        (lambda: pictures.timeline(column_sums(2, 1), launch=1), ValueError, "made only 1"),
        (lambda: pictures.timeline(column_sums(2, 1), launch=-1), ValueError, "0 or more"),
    ],
)
def test_bad_input_is_refused(draw, error, words):
    with pytest.raises(error, match=words):
        draw()


def test_without_matplotlib_the_error_names_the_extra():
    script = "import sys; sys.modules['matplotlib'] = None; import nbkern.pictures"
    assert (
        "`plot` extra"
        in subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stderr
    )
