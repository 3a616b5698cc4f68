"""A mistake in a kernel's declaration, body or launch gets a message that says what to do, and changes nothing."""

import linecache
import math

import numpy as np
import pytest
from support.arrays import Guarded
from support.toolkit import tutorial

import nbkern
from nbkern import sources, tile
from nbkern.errors import CompileError, DeviceError

T, NARROW = tile.Tile(64, 64, tile.float16), tile.Tile(64, 16, tile.float16)
MMA = tile.Wgmma(64, 64, 1)
ROLES = {"consumer": tile.Role(4), "producer": tile.Role(1)}
BLOCK = tile.Block(
    warps=4,
    ring=tile.TmaPipeline(2, t=T, narrow=NARROW),
    writer=tile.Writer(MMA, tile.float16),
    tall=tile.Tile(128, 64, tile.float16),
)
COPIED = tile.Block(warps=4, ring=tile.CpAsyncPipeline(2, t=T))
Out = tile.Output(tile.float32)


def total(values):
    return sum(values)


def declare(annotation, block=BLOCK):
    def kernel(x: annotation, out: Out):
        pass

    return nbkern.kernel(block)(kernel)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nbkern.kernel(lambda: None), r"write @nbkern.kernel\(tile.Block"),
        (lambda: nbkern.kernel(BLOCK)(lambda x: None), "x has no annotation; give it a tile.Input"),
        (lambda: nbkern.kernel(BLOCK)(lambda: None), "writes no array"),
        (lambda: nbkern.kernel(BLOCK)(lambda stream: None), "rename it"),
        (lambda: declare(float), "a dtype such as tile.int32"),
        (lambda: declare(tile.float16), "float32 or float64"),
        (lambda: declare("tile.InputTiles(local)"), "remove `from __future__"),
        (lambda: declare(tile.InputTiles(tile.Tile(8, 16, tile.float16))), "none of the block's pipelines"),
        (lambda: declare(tile.InputTiles(T, multicast=True)), "needs a TmaPipeline with multicast=True"),
        (lambda: declare(tile.OutputTiles(BLOCK.writer), tile.Block(warps=4)), "belongs to another block"),
        (lambda: tile.Input(np.float32), "such as tile.float32"),
        (lambda: tile.Input(T), "is a tile.InputTiles"),
        (lambda: tile.InputTiles(T, ndim=6), "from 2 to 5"),
        (lambda: tile.OutputTiles(T), "pass block.writer"),
        (lambda: tile.Tile(64, 64, np.float16), "such as tile.float16"),
        (lambda: tile.Tile(64, 64, tile.float16, "rows"), 'major="row"'),
        (lambda: tile.WarpMma(64, 24, tile.float16, 2, 2), "16 columns for each warp"),
        (lambda: tile.WarpMma(64, 96, tile.float16, 2, 2), "a power of two"),
        (lambda: tile.WarpMma(64, 64, tile.float16, 0, 1), "warps_down is 0"),
        (lambda: tile.Wgmma(64.0, 64, 1), "must be an int"),
        (lambda: tile.Wgmma(64, 64, 1, tile.float16), "sums in tile.float32"),
        (lambda: tile.Writer(MMA, tile.int8), "a Writer stores"),
        (lambda: tile.Block(), "either warps=count, or roles"),
        (lambda: tile.Block(threads=128), "Beside warps"),
        (lambda: tile.TmaPipeline(0, t=T), "1 or more"),
        (lambda: tile.TmaPipeline(2, commit=T), "another name"),
        (lambda: tile.Block(**ROLES, ring=tile.TmaPipeline(2, t=T)), "name the roles that read it"),
        (lambda: tile.Block(**ROLES, ring=tile.TmaPipeline(2, read_by="producer", t=T)), "come first"),
        (lambda: tile.Block(**ROLES, ring=tile.CpAsyncPipeline(2, t=T)), "use a TmaPipeline"),
    ],
)
def test_a_bad_declaration_is_refused(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x[0, 0] = 1.0", "declare it as a tile.Output"),
        ("out[0] = 1.0", "ndim=2, but got 1 indices"),
        ("out[0, 0.5] = 1.0", "indices must be integers"),
        ("out[0, 0] = t[0, 0]", "pass it again as a tile.Input"),
        ("out[0, 0] = MMA.zeros()", r"array\.store\(fragment"),
        ("BLOCK.rings.wait()", "has no rings; it has .*ring"),
        ("BLOCK.ring.acquire().t.load(x, 0, 0)", "declared as tile.InputTiles"),
        ("BLOCK.ring.acquire().narrow.load(t, 0, 0)", "but the stage holds"),
        ("out.store(MMA.start(), 0, 0)", r"call its wait\(\) first"),
        ("MMA.zeros() + MMA.start()", r"call its wait\(\) first"),
        ("MMA.zeros() + WIDE.zeros()", "different shapes"),
        ("MMA.zeros() + WIDE.per_row(0.0)", "different shapes"),
        ("MMA.zeros().to(tile.float16) * 2", "round last"),
        ("MMA.zeros().map(np.exp)", "or one of `math`'s"),
        ("MMA.start().row_max()", r"call its wait\(\) first"),
        ("MMA.issue(BLOCK.ring.acquire().t, BLOCK.ring.wait().t)", r"a stage that ring\.wait\(\) gave"),
        ("s = BLOCK.ring.wait(); MMA.issue(s.t, s.t, ACROSS.zeros())", "onto must be a float32 fragment"),
        ("s = BLOCK.ring.wait(); ACROSS.issue(s.t, s.t, MMA.zeros())", "onto must be a float32 fragment"),
        ("s = BLOCK.ring.wait(); MMA.issue(s.t, s.t, s)", "a fragment or a pending product"),
        ("MMA.issue(MMA.zeros(), BLOCK.ring.wait().t)", r"not float32: round it with its to\(\)"),
        ("ACROSS.issue(MMA.zeros().to(tile.float8_e5m2), BLOCK.ring.wait().t)", "as float16 or bfloat16, not float8"),
        ("s = BLOCK.ring.wait(); COUNTING.issue(s.t, s.t)", "float16 is summed in float32: give the Wgmma"),
        ("MMA.zeros() * (MMA.zeros() == 0)", "cannot be compared.* Use map"),
        ("out[0, 0] = 1 if MMA.per_row(0) else 2", "cannot be compared.* Use map"),
        ("math.exp(MMA.zeros())", "exp takes numbers, not Fragment. Use map"),
        ("min(MMA.per_row(0), MMA.per_row(1))", "min takes numbers, not RowValues. Use map"),
        ("MMA.zeros().map(lambda v, w: v)", r"<lambda>\(v, w\): missing"),
        ("k = x[0, 0]; MMA.zeros().map(lambda v: v + k)", "variable k: pass it as an operand"),
        ("out[0, 0] = len(t)", r"write array\.shape\[0\]"),
        ("for row in x: out[0, 0] = row", "loop over range"),
        ("out[0, 0] = total(x)", "loop over range"),
        ("BLOCK.tall.fill(WIDE.zeros())", "spread over 8 warps, but only 4"),
        ("p = MMA.start(BLOCK.ring) if x[0, 0] else MMA.zeros(); p.wait()", r"starts with `product = mma\.start"),
        ("ACROSS.zeros().row_sum()", "warps_across=1"),
        ("out.store(WIDE.zeros(), 0, 0)", "spread over 8 warps, but only 4"),
        ("tiles.store(ACROSS.zeros(), 0, 0)", "Writer was made for"),
    ],
)
def test_a_bad_statement_is_refused_at_its_line(tmp_path, statement, message):
    path = tmp_path / "authors.py"
    arrays = "x: tile.Input(tile.float32), t: tile.InputTiles(T), out: Out, tiles: tile.OutputTiles(BLOCK.writer)"
    path.write_text(f"def kernel({arrays}):\n    {statement}\n")
    linecache.checkcache(str(path))
    names = globals() | {"WIDE": tile.Wgmma(128, 64, 2), "ACROSS": tile.WarpMma(64, 64, tile.float16, 2, 2)}
    names["COUNTING"] = tile.Wgmma(64, 64, 1, tile.int32)
    exec(compile(path.read_text(), str(path), "exec"), names)
    with nbkern.options(device="emulator"), pytest.raises(CompileError, match=message) as caught:
        nbkern.kernel(BLOCK)(names["kernel"])[1](*(np.zeros((8, 8), dtype) for dtype in "fefe"))
    assert str(caught.value).startswith(f"{path}:2 in kernel: {statement}")
    assert str(sources.PACKAGE / "tile") not in str(caught.value)


def test_wgmma_cannot_release_a_stage_of_cp_async():
    @nbkern.kernel(COPIED)
    def kernel(out: Out):
        stage = COPIED.ring.wait()
        MMA.issue(stage.t, stage.t, release=stage)

    with nbkern.options(device="emulator"), pytest.raises(CompileError, match="use a WarpMma"):
        kernel[1](np.zeros((1, 1), np.float32))


@pytest.mark.parametrize("other", [COPIED, COPIED.ring, BLOCK.tall, tile.Block(**ROLES).producer])
def test_another_blocks_parts_are_refused(other):
    @nbkern.kernel(tile.Block(warps=4, ring=tile.CpAsyncPipeline(3, t=T), tall=T))
    def kernel(out: Out):
        out[0, 0] = other is None

    with pytest.raises(ValueError, match="define the kernel again"):
        kernel[1](np.zeros((1, 1), np.float32))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((1, 64, 64), np.float32)}, TypeError, "q has dtype float32, but .* float16"),
        ({"k": np.zeros((64, 64), np.float16)}, ValueError, r"k has shape \(64, 64\), but .* ndim=3"),
        ({"v": np.zeros((1, 0, 64), np.float16)}, ValueError, "v has shape .* cannot be empty"),
        ({"q": [[[1.0]]]}, TypeError, "q is a list; it must be an array"),
        ({"out": read_only(np.zeros((1, 64, 64), np.float16))}, ValueError, "out is read-only"),
        ({"scale": "1"}, TypeError, "scale is a str"),
        ({"scale": np.ones(1)}, TypeError, "scale is a ndarray"),
        ({"scale": 1e39}, ValueError, "float32 cannot hold"),
        ({"other": 1}, TypeError, r"attention\(q, k, v, out, scale\): .* 'other'"),
        ({"blocks": (1, 160)}, TypeError, "come from its tile.Block"),
        ({"blocks": -1}, ValueError, "from 0 to"),
    ],
)
def test_a_bad_launch_changes_nothing(device, change, error, message):
    out = Guarded((1, 64, 64), "float16")
    arguments = dict.fromkeys("qkv", np.zeros((1, 64, 64), np.float16)) | {"out": out.array, "scale": math.e} | change
    with pytest.raises(error, match=message):
        tutorial(7)["attention"][arguments.pop("blocks", 1)](**arguments)
    out.assert_untouched()


def test_a_grid_and_a_schedule_are_checked(device):
    matmul, (a, b, c) = tutorial(4)["matmul"], np.zeros((3, 8, 8), np.float16)
    with pytest.raises(TypeError, match=r"write attention\[blocks\]"):
        tutorial(7)["attention"](a, b, c, c, 1.0)
    with pytest.raises(ValueError, match="whole clusters of 2"):
        matmul[3]
    with pytest.raises(TypeError, match=r"such as out\.shape"):
        matmul(a, b, c, c)
    with pytest.raises(ValueError, match="2 lengths"):
        matmul(a, b, c, (8, 8, 8))


@pytest.mark.parametrize(
    ("card", "number", "name", "message"),
    [
        ("A100", 2, "column_sums", "TMA"),
        ("T4", 1, "column_sums", r"cp\.async"),
        ("RTX 4090", 6, "column_sums", r"mbarrier\.try_wait\S*"),
    ],
)
def test_a_card_that_lacks_an_instruction_is_named(card, number, name, message):
    arguments = np.zeros((8, 32), np.float32), np.zeros(32, np.float32), *[True] * (number == 6)
    with nbkern.options(device="emulator", card=card), pytest.raises(DeviceError, match=f"uses {message}, .* {card}"):
        tutorial(number)[name][1](*arguments)


def test_threads_that_cannot_share_a_copy_are_refused():
    ragged = tile.Tile(24, 64, tile.float16)
    block = tile.Block(warps=3, ring=tile.CpAsyncPipeline(1, t=ragged))

    @nbkern.kernel(block)
    def kernel(x: tile.InputTiles(ragged), out: Out):
        block.ring.acquire().t.load(x, 0, 0)

    with nbkern.options(device="emulator"), pytest.raises(CompileError, match="96 threads cannot share"):
        kernel[1](np.zeros((8, 8), np.float16), np.zeros((1, 1), np.float32))


def test_a_block_that_does_not_fit_is_refused(device):
    kernel = declare(tile.int32, tile.Block(warps=1, ring=tile.TmaPipeline(32, t=T)))
    with pytest.raises(ValueError, match="bytes of shared memory"):
        kernel[1](0, np.zeros((1, 1), np.float32))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x7fELF\x02\x01\x01\x41\x08" + bytes(7) + b"\x02\x00\xbe\x00", "a cubin.*must be PTX source"),
        (b".visible .entry main() { ret; }", "has no routine"),
        (b".func f() { ret;", "line 1: this brace is not closed"),
        (b".func f(.param .b32 x)\n{\n}", r"bad\.ptx: f: .* is not `\.reg"),
        (b".func f(.reg .b32 x)\n{\n    mov.b32 x, 0;\n}", "writes its parameter x"),
    ],
)
def test_a_bad_ptx_file_is_refused_as_it_is_loaded(tmp_path, content, message):
    (tmp_path / "bad.ptx").write_bytes(content)
    with pytest.raises(CompileError, match=message):
        tile.load_ptx(tmp_path / "bad.ptx")


def test_an_unknown_instruction_is_reported_with_its_call(tmp_path):
    (tmp_path / "bad.ptx").write_text(".func (.reg .f32 y) f()\n{\n    frobnicate.f32 y;\n}")
    bad = tile.load_ptx(tmp_path / "bad.ptx")

    @nbkern.kernel(tile.Block(warps=1))
    def kernel(out: Out):
        out[0, 0] = bad.f()

    with nbkern.options(device="emulator"), pytest.raises(CompileError, match=r"(?s)frobnicate.*test_misuse\.py:\d+"):
        kernel[1](np.zeros((1, 1), np.float32))
