"""`options(tune=True)`, on a clock that the tests set. Most are dry runs, which compile nothing."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from support.attention import assert_attention, random_qkv
from support.checking import assert_product, random_array
from support.dry_runs import TABLES, DryRuns, phantom
from support.memory import bytes_in_use
from support.tuning import Clock, keep_winners_in

import nbkern
from nbkern.launch import cache
from nbkern.launch.memo import Memo
from nbkern.plan.card import A100, H100
from nbkern.runtime.emulated import EmulatedDevice

SMALL_L2 = dataclasses.replace(H100, l2_bytes=2**16)
ONE_TILE = nbkern.GemmConfig(tile=(64, 64), swap=False)


@pytest.fixture(autouse=True)
def restart(monkeypatch, tmp_path):
    """Call it to forget all that a new process would not know."""

    def restart():
        for table in TABLES:
            monkeypatch.setattr(f"nbkern.launch.{table}", Memo(1024))
        keep_winners_in(tmp_path / "tuned", monkeypatch)

    restart()
    return restart


@pytest.fixture
def dry(monkeypatch):
    with nbkern.options(device="emulator", tune=True):
        yield DryRuns(monkeypatch)


@pytest.fixture
def clock(dry, monkeypatch):
    return Clock(monkeypatch)


def product(rows=464, **keywords):
    return partial(nbkern.matmul, phantom(rows, 4584), phantom(4584, 2208), phantom(rows, 2208), **keywords)


def launches(dry, call, **options):
    with nbkern.options(**options):
        *events, results = dry.events_of(call)
    assert not isinstance(results, str), results
    return [(packed.image.name, packed.blocks) for packed, *_ in events]


def explained(dry, call, **options):
    with nbkern.options(**options):
        return nbkern.explain(call)


def test_the_winner_runs_from_then_on_but_only_with_the_option(dry, clock):
    usual = launches(dry, product(), tune=False)
    assert not clock.contests
    tuned = launches(dry, product())
    assert tuned != usual and [len(it) for it in clock.contests] == [8]
    long_ways = dry.long_ways
    assert launches(dry, product()) == tuned and launches(dry, product(), tune=False) == usual
    assert len(clock.contests) == 1 and dry.long_ways == long_ways


@pytest.mark.parametrize(
    ("seconds", "is_changed"),
    [
        (lambda turn: 0.96, True),
        (lambda turn: 0.98, False),
        (lambda turn: 1.5 if turn % 4 == 0 else 0.9, True),
        (lambda turn: 1.01 if turn % 2 else 0.5, False),
    ],
)
def test_the_heuristic_s_choice_stays_unless_another_is_clearly_faster(dry, clock, seconds, is_changed):
    clock.seconds = lambda place, count, turn: seconds(turn) if place == 1 else 1.0
    launches(dry, product())
    assert (explained(dry, product()).config != explained(dry, product(), tune=False).config) == is_changed


def test_each_class_of_sizes_is_timed_once_even_where_a_trace_binds_the_sizes(dry, clock):
    for rows in [*range(449, 513), *range(513, 577)]:
        launches(dry, product(rows))
    assert len(clock.contests) == 2 and dry.long_ways < 16


def test_a_winner_outlives_the_process_on_its_own_card(dry, clock, restart):
    tuned = launches(dry, product())
    restart()
    assert launches(dry, product()) == tuned and len(clock.contests) == 1
    for count, card in enumerate((dataclasses.replace(H100, name="H200"), A100), 2):
        launches(dry, product(), card=card)
        assert len(clock.contests) == count


@pytest.mark.parametrize("fault", ["another place", "cut short", "empty", "other sources", "cleared"])
def test_a_winner_that_is_damaged_stale_or_cleared_is_timed_again(dry, clock, restart, monkeypatch, tmp_path, fault):
    launches(dry, product())
    (file,) = (it for it in (tmp_path / "tuned").rglob("*") if it.is_file())
    entry = file.read_bytes()
    file.write_bytes({"another place": entry[:-1] + b"\1", "cut short": entry[:9], "empty": b""}.get(fault, entry))
    if fault == "other sources":
        monkeypatch.setattr(cache, "_SOURCES", "other")
    if fault == "cleared":
        monkeypatch.setenv("NBKERN_CACHE_DIR", str(tmp_path / "kernels"))
        assert cache.clear() == 0
    for _ in range(2):
        restart()
        launches(dry, product())
        assert len(clock.contests) == 2


def test_with_no_folder_to_write_to_the_process_still_times_once(dry, clock, tmp_path):
    (tmp_path / "tuned").write_text("a file")
    assert launches(dry, product(464)) == launches(dry, product(456)) and len(clock.contests) == 1


def test_explain_times_nothing_and_says_what_is_tuned(dry, clock):
    usual, before = explained(dry, product(), tune=False), explained(dry, product())
    assert "tune" not in str(usual) and "not been timed yet" in str(before) and before.config == usual.config
    assert not clock.contests
    tuned, after = launches(dry, product()), explained(dry, product())
    assert "This choice is tuned" in str(after) and [(it.kernel, it.blocks) for it in after.launches] == tuned


@pytest.mark.parametrize("how", ["nbkern's", "a framework's"])
def test_a_capture_times_nothing_and_leaves_the_call_to_be_tuned_later(dry, clock, monkeypatch, how):
    def captured():
        if how == "nbkern's":
            return launches(dry, lambda: nbkern.capture(product())())
        with monkeypatch.context() as patch:
            patch.setattr(EmulatedDevice, "is_capturing", lambda *_: True)
            return launches(dry, product())

    monkeypatch.setattr("nbkern.runtime.recording.Recording.keep", lambda *_: None)
    monkeypatch.setattr("nbkern.runtime.allocation.Allocation.__del__", lambda _: None)
    usual = launches(dry, product(), tune=False)
    assert captured() == usual and not clock.contests
    assert launches(dry, product()) == captured() != usual and len(clock.contests) == 1


def test_precompile_finds_every_kernel_that_tuning_then_needs(dry, clock, monkeypatch):
    asked = []
    monkeypatch.setattr(cache, "key_if_missing", lambda spec, *_: asked.append(spec))
    dry.events_of(lambda: nbkern.precompile(product(), [()]))
    foreseen, asked[:] = set(asked), []
    assert not clock.contests
    launches(dry, product())
    assert set(asked) == foreseen and len(foreseen) > 2


def test_a_config_holds_and_one_that_leaves_no_choice_is_not_timed(dry, clock):
    launches(dry, product(config=ONE_TILE))
    config = explained(dry, product(config=ONE_TILE)).config
    assert len(clock.contests) == 1 and (config.tile[:2], config.swap) == ((64, 64), False)
    launches(dry, product(config=config))
    assert len(clock.contests) == 1


def test_neither_timing_nor_a_known_winner_passes_the_memory_limit(dry, clock):
    call, usual = product(640), explained(dry, product(640), tune=False)
    assert launches(dry, call, memory_limit=H100.l2_bytes) == launches(dry, call, tune=False) and not clock.contests
    clock.seconds = lambda place, *_: 1 / len(clock.contests[0][place].args[0])  # the more launches the better
    tuned = launches(dry, call, memory_limit=2**30)
    needed = sum(explained(dry, call).scratch)
    assert needed > sum(usual.scratch) and launches(dry, call, memory_limit=needed) == tuned
    assert launches(dry, call, memory_limit=needed - 1) == launches(dry, call, tune=False)
    assert explained(dry, call, memory_limit=needed - 1).config == usual.config


def test_a_full_gpu_keeps_the_heuristic_s_choice_for_this_process_only(dry, clock, restart, monkeypatch):
    def allocate(device, size, stream):
        if size > H100.l2_bytes:
            raise MemoryError
        return 4096

    with monkeypatch.context() as patch:
        patch.setattr(EmulatedDevice, "allocate", allocate)
        assert launches(dry, product()) == launches(dry, product(), tune=False) and not clock.contests
    restart()
    assert launches(dry, product()) != launches(dry, product(), tune=False)


def test_it_means_nothing_on_the_emulator(dry):
    assert launches(dry, product()) == launches(dry, product(), tune=False)
    assert "tune" not in str(explained(dry, product()))


def test_only_a_bool_is_taken():
    with pytest.raises(ValueError, match="tune is 1; it must be True or False"):
        nbkern.options(tune=1)


@pytest.fixture
def running_clock(device_type, monkeypatch):
    with nbkern.options(tune=True, card=SMALL_L2):
        yield Clock(monkeypatch, device_type, runs_them=True)


@pytest.mark.parametrize("where", ["device", pytest.param("host", marks=pytest.mark.full)])
def test_the_candidates_run_and_a_sum_in_place_is_still_made_once(device, running_clock, where):
    rng, put = np.random.default_rng(0), nbkern.to_device if where == "device" else np.copy
    x, weight, skip = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64, 1024), (64, 1024), (64, 64)))
    arrays, out = (put(x), put(weight)), put(skip)
    before = bytes_in_use(device)
    nbkern.linear(*arrays, residual=out, out=out, config=ONE_TILE)
    assert len(running_clock.contests[0]) > 1 and (device == "gpu" or bytes_in_use(device) == before)
    np.testing.assert_array_equal(nbkern.to_host(out), x.astype(np.float64) @ weight.T + skip)


@pytest.mark.full
@pytest.mark.parametrize("place", range(1, 4))
def test_each_of_attention_s_candidates_is_right(device, running_clock, place):
    running_clock.seconds = lambda at, *_: 1.0 - 0.5 * (at == place)
    arrays = random_qkv(1, 2, 150, 700, key_heads=1)
    with nbkern.options(tune=False):
        usual = nbkern.explain(nbkern.attention, *arrays, return_lse=True)
    assert_attention(*nbkern.attention(*arrays, return_lse=True), *arrays)
    assert nbkern.explain(nbkern.attention, *arrays, return_lse=True).config != usual.config


@pytest.mark.gpu
def test_a_product_and_attention_are_timed_on_the_card(device, device_type, monkeypatch):
    times, time = [], device_type.time
    monkeypatch.setattr(device_type, "time", lambda *arguments: times.append(time(*arguments)) or times[-1])
    rng, qkv = np.random.default_rng(0), random_qkv(1, 8, 4, 3000, key_heads=2)
    a, b = (random_array(rng, shape, np.float16) for shape in ((464, 4584), (4584, 1104)))
    operands, heads = list(map(nbkern.to_device, (a, b))), list(map(nbkern.to_device, qkv))
    with nbkern.options(tune=True):
        for _ in range(2):
            assert_product(nbkern.to_host(nbkern.matmul(*operands)), a, b)
            assert_attention(*map(nbkern.to_host, nbkern.attention(*heads, return_lse=True)), *qkv)
        assert "This choice is tuned" in str(nbkern.explain(nbkern.matmul, *operands))
    assert len(times) == 4 and all(seconds > 0 for its in times for seconds in its)
