"""A user's kernel takes any array, writes only its outputs, and is compiled once."""

import types
from dataclasses import dataclass

import numpy as np
import pytest
from numba import cuda
from support.arrays import LAYOUTS, Guarded, place_of
from support.frameworks import WITH_ALLOCATORS, everywhere, framework
from support.marks import full
from support.streams import capture, keep_busy, new_stream
from support.toolkit import tutorial

import nbkern
from nbkern import compiler, tile
from nbkern.launch import entry

SHAPE = 5, 20
WARP = tile.Block(warps=1)
Matrix, Result = tile.Input(tile.float32), tile.Output(tile.float32)


@nbkern.kernel(WARP)
def mirror(x: Matrix, scaled: Result, total: tile.Output(tile.float32, ndim=1), alpha: tile.float32 = 2.0):
    row, column = tile.block_index(), tile.thread_index()
    scaled[row, column] = alpha * x[x.shape[0] - 1 - row, x.shape[1] - 1 - column]
    total.atomic_add(0, x[row - 1, column])


def values(seed=0):
    return np.random.default_rng(seed).integers(-99, 99, SHAPE).astype(np.float32)  # whose sums are exact


def assert_mirrored(scaled, total, x, alpha=2.0):
    np.testing.assert_array_equal(scaled, np.float32(alpha) * x[::-1, ::-1])
    np.testing.assert_array_equal(total, [x[:-1].sum()])


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The names of the kernels that are compiled, into an empty cache."""
    names, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        compiler,
        "compile_kernel",
        lambda kernel, *args: names.append(kernel.body.__name__) or compile_kernel(kernel, *args),
    )
    return names


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written(device, layout, on_host):
    x, scaled = Guarded.holding(values(), layout, on_host=on_host), Guarded(SHAPE, "float32", layout, on_host=on_host)
    total = Guarded.holding(np.zeros(1, np.float32))
    assert mirror[SHAPE[0]](x.array, scaled.array, total.array) is None
    assert place_of(total.array) == device
    assert_mirrored(scaled.read(), total.read(), values())
    x.assert_untouched()


@pytest.mark.parametrize("layout", ["contiguous", "misaligned"])
@pytest.mark.parametrize("on_host", [False, True])
def test_what_is_not_stored_keeps_its_value(device, layout, on_host):
    scaled = Guarded.holding(values(1), layout, on_host=on_host)
    mirror[2](values(), scaled.array, np.zeros(1, np.float32))
    np.testing.assert_array_equal(scaled.read(), np.vstack([2 * values()[::-1, ::-1][:2], values(1)[2:]]))


def test_no_blocks_and_empty_arrays_do_nothing(device):
    scaled, total = Guarded(SHAPE, "float32"), np.ones(1, np.float32)
    mirror[0](values(), scaled.array, total)
    mirror[3](values()[:0], scaled.array[:0], total)
    scaled.assert_untouched()
    assert total == 1


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS))
def test_a_repeated_launch_plans_nothing_and_takes_new_numbers(device, monkeypatch, name):
    kind = framework(name)
    for seed, alpha in enumerate([1, 0.1, -3, np.float64(7.5), 0.25]):
        x, scaled, total = map(kind.put, (values(seed), np.full(SHAPE, np.nan, np.float32), np.zeros(1, np.float32)))
        mirror[SHAPE[0]](x, scaled, total=total, alpha=alpha)
        assert_mirrored(kind.get(scaled), kind.get(total), values(seed), alpha)
        if seed > 1 and name != "numba":  # its arrays always go through their adapter, as any framework's first do
            monkeypatch.setattr(entry, "Call", None)


@pytest.mark.parametrize("name", everywhere("torch", "cupy", "nbkern"))
def test_a_launch_that_repacks_is_repeated_too(device, monkeypatch, name):
    kind, launch = framework(name), tutorial(1)["column_sums"][1]
    for seed in range(3):
        x, sums = kind.put(values(seed)).T, kind.put(np.full(SHAPE[0], np.nan, np.float32))
        assert seed or nbkern.explain(launch, x, sums).scratch
        launch(x, sums)
        np.testing.assert_array_equal(kind.get(sums), values(seed).sum(axis=1))
        if seed:
            monkeypatch.setattr(entry, "Call", None)


def test_an_input_that_overlaps_an_output_is_read_as_it_was(device):
    for is_same in (False, True, False):  # the repeated launch must notice
        x, other, total = map(nbkern.to_device, (values(), values(), np.zeros(1, np.float32)))
        scaled = x if is_same else other
        mirror[SHAPE[0]](x, scaled, total)
        assert_mirrored(nbkern.to_host(scaled), nbkern.to_host(total), values())
        assert ("an output overlaps it" in str(nbkern.explain(mirror[1], x, scaled, total))) == is_same


@pytest.mark.parametrize("place", [np.asarray, nbkern.to_device])
def test_outputs_may_interleave_but_not_overlap(device, place):
    x, wide = place(values()), place(np.zeros((SHAPE[0], SHAPE[1] + 1), np.float32))
    for _ in range(2):  # a repeated launch must notice too
        mirror[SHAPE[0]](x, wide[:, :-1], wide[1, -1:])
    before = nbkern.to_host(nbkern.to_device(wide))
    assert_mirrored(before[:, :-1], before[1, -1:] / 2, values())
    with pytest.raises(ValueError, match="scaled and total are both written"):
        mirror[SHAPE[0]](x, wide[:, :-1], wide[1, 4:5])  # aligned alike, so that it has the same key
    np.testing.assert_array_equal(nbkern.to_host(nbkern.to_device(wide)), before)


def test_explain_runs_nothing(device):
    scaled = Guarded(SHAPE, "float32")
    report = nbkern.explain(mirror[5], values(), scaled.array, np.zeros(1, np.float32))
    assert (report.device, [(it.kernel, it.blocks) for it in report.launches]) == (device, [("mirror", 5)])
    assert (report.result.shape, set(report.uploads)) == (SHAPE, {"x", "total"})
    scaled.assert_untouched()


def test_numbers_of_every_type_arrive(device):
    @nbkern.kernel(WARP)
    def echo(
        out: tile.Output(tile.int64, 1), a: tile.int8, b: tile.uint32, c: tile.int64, d: tile.bool_, e: tile.float64
    ):
        shared = cuda.shared.array(1, np.int64)
        shared[0] = c
        cuda.syncthreads()
        out[0], out[1], out[2], out[3], out[4] = a, b, shared[0], d, e * 2**40

    out = np.zeros(5, np.int64)
    echo[1](out, -5, np.uint32(2**32 - 1), -(2**62), True, 1 + 2.0**-40)
    assert out.tolist() == [-5, 2**32 - 1, -(2**62), 1, 2**40 + 1]


def test_the_cache_is_keyed_by_code_values_and_ptx_text(device, compiles, tmp_path):
    def make(instruction):
        path = tmp_path / "mine.ptx"
        path.write_text(f".func (.reg .s32 y) apply(.reg .s32 x)\n{{\n    {instruction}.s32 y, x, 10;\n}}\n")
        mine, number = tile.load_ptx(path), 3

        @tile.device_function
        def helper():
            return mine.apply(number)

        @nbkern.kernel(WARP)
        def keyed(out: tile.Output(tile.int32, 1)):
            out[0] = helper()

        def rebind(value):
            nonlocal number
            number = value

        return keyed, rebind

    def result(kernel, length=1):
        out = nbkern.to_device(np.zeros(length, np.int32))
        kernel[1](out)
        return nbkern.to_host(out)[0], len(compiles)

    kernel, rebind = make("add")
    assert [result(kernel), result(kernel, 7), result(make("add")[0])] == [(13, 1)] * 3
    assert nbkern.launch.cache.count() == 1
    rebind(4)
    assert [result(kernel), result(make("sub")[0])] == [(14, 2), (-7, 3)]


def test_an_edit_to_a_helpers_module_is_noticed(device):
    helpers = types.ModuleType("helpers")
    helpers.cuda = cuda
    exec("ONES = 1\n@cuda.jit(device=True)\ndef ones(): return ONES\ndef tens(): return 10", vars(helpers))

    @nbkern.kernel(WARP)
    def edited(out: tile.Output(tile.int32, 1)):
        out[0] = helpers.tens() + helpers.ones()

    for edit, expected in [("", 11), ("ONES = 2", 12), ("def tens(): return 20", 22)]:
        exec(edit, vars(helpers))
        out = np.zeros(1, np.int32)
        edited[1](out)
        assert out == expected


GAIN, CONFIG, TABLE = 2, {"gain": 3, "step": 0}, np.arange(4096, dtype=np.int32)


@dataclass(frozen=True)
class Gains:
    def total(self):
        return GAIN * CONFIG["gain"]


@pytest.mark.parametrize("ways", [[False], full([False, True])], ids=["plain", "and debug"])
def test_a_launch_uses_the_values_of_now(device, compiles, monkeypatch, ways):
    gains, table = Gains(), TABLE.copy()

    @nbkern.kernel(WARP)
    def reader(out: tile.Output(tile.int32, 1), at: tile.int32):
        out[0] = gains.total() * table[at]

    def assert_gives(expected, versions):
        for debug in ways * 2:  # a repeat takes the short way
            out = nbkern.to_device(np.zeros(1, np.int32))
            with nbkern.options(debug=debug):
                reader[1](out, 4001)
            assert nbkern.to_host(out) == expected * 4001
        assert len(compiles) == versions * len(ways)

    monkeypatch.setattr(nbkern.launch.cache, "_memory", type(nbkern.launch.cache._memory)())
    monkeypatch.setitem(globals(), "GAIN", 1)  # between the decorator and the first launch
    assert_gives(3, 1)
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert_gives(15, 2)
    monkeypatch.setitem(CONFIG, "gain", 7)
    assert_gives(35, 3)
    table[:] *= 10
    assert_gives(350, 4)
    table[:] //= 10
    monkeypatch.setitem(CONFIG, "step", 1)
    assert_gives(35, 4)


def test_debug_names_a_hang_and_the_next_launch_works(device):
    x, sums = np.ones((24, 32), np.float32), np.zeros(32, np.float32)
    with nbkern.options(debug=True):
        with pytest.raises(nbkern.Error, match=r"(?s)producer.*pipeline .ring.*06_finding_a_phase_bug\.py:\d+"):
            tutorial(6)["piped_sums"][1](x, sums, False)
        tutorial(6)["piped_sums"][1](x, sums, True)
    assert (sums == 24).all()


@pytest.mark.gpu
def test_a_side_stream_is_honoured_and_can_be_captured(device):
    x, scaled, total = map(nbkern.to_device, (values(), values(1), np.zeros(1, np.float32)))
    twice, unused = map(nbkern.to_device, (values(1), np.zeros(1, np.float32)))
    with new_stream() as stream:
        keep_busy(stream)
        mirror[SHAPE[0]](x, scaled, total, stream=stream)
        assert_mirrored(nbkern.to_host(scaled), nbkern.to_host(total), values())
        with capture(stream) as replay:
            mirror[SHAPE[0]](scaled, twice, unused, 3.0, stream=stream)
        np.testing.assert_array_equal(nbkern.to_host(twice), values(1))
        replay()
        np.testing.assert_array_equal(nbkern.to_host(twice), 6 * values())
