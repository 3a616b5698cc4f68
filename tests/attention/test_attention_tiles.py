"""Each of Hopper's tilings, the order of its tasks, and the cut of the queries."""

import numpy as np
import pytest
from support.attention import check_attention, offsets_of, poison_unused, random_qkv
from support.checking import bfloat16
from support.dry_runs import TABLES, DryRuns, phantom
from support.marks import full

import nbkern
from nbkern.launch.memo import Memo
from nbkern.ops.attention import costs, schedule, tilings
from nbkern.plan.card import H100
from nbkern.plan.dtypes import float32


@pytest.fixture
def patch(monkeypatch):
    """No plan that is made under it is used outside, nor the reverse."""
    for table in TABLES:
        monkeypatch.setattr(f"nbkern.launch.{table}", Memo(1024))
    return monkeypatch


# Each with its widest head, which has the fewest registers to spare, and with one that ends within a panel.
TILINGS = [(it, dim) for widest, its in tilings._PLAIN.items() for it in its for dim in (widest, widest - 16)]


@pytest.mark.full
@pytest.mark.parametrize(("tiling", "dim"), TILINGS, ids=lambda it: str(it[:3] if isinstance(it, tuple) else it))
def test_each_tiling(device, patch, tiling, dim):
    patch.setattr(tilings, "_PLAIN", {dim: (tiling,)})
    ends = {"causal_align": "bottom_right"}
    calls = [
        (random_qkv(2, 4, 150, 290, dim, bfloat16, key_heads=2), {"is_causal": True, "kv_lengths": [290, 171], **ends}),
        (
            random_qkv((), 1, 300, 330, dim, bfloat16),
            {"offsets": (offsets_of([270, 0, 30]), offsets_of([201, 9, 100]))},
        ),
        (random_qkv(1, 2, 70, 400, dim, bfloat16), {"window": (130, 3), **ends}),
    ]
    for qkv, keywords in calls:
        poison_unused(*qkv, **keywords)
        with nbkern.options(sms=1):
            report, *_ = check_attention(device, "sm90", *qkv, **keywords)
        assert (report.config.rows, report.config.keys) == tiling[:2], report


@pytest.mark.full
@pytest.mark.parametrize(("tiling", "dim"), TILINGS[::2], ids=lambda it: str(it[:3] if isinstance(it, tuple) else it))
def test_each_tiling_drops_the_same_weights(device, patch, tiling, dim):
    patch.setattr(tilings, "_PLAIN", {dim: (tiling,)})
    with nbkern.options(sms=1):
        report, *_ = check_attention(device, "sm90", *random_qkv(1, 1, 270, 200, dim, bfloat16), dropout_p=0.3, seed=2)
    assert (report.config.rows, report.config.keys) == tiling[:2], report


@pytest.mark.parametrize(("heads", "length", "sms"), [(13, 130, 2), full(23, 70, 3), full(9, 400, 1), full(40, 9, 2)])
def test_causal_heads_go_in_pairs_and_then_sorted(device, patch, heads, length, sms):
    pairs, head_pairs = [], schedule._head_pairs
    patch.setattr(schedule, "_head_pairs", lambda *sizes: pairs.append(head_pairs(*sizes[:3], 1)) or pairs[-1])
    with nbkern.options(sms=sms):
        check_attention(device, "sm90", *random_qkv(1, heads, length, length), is_causal=True)
    assert 0 < 2 * pairs[-1] < heads


@pytest.mark.parametrize("layout", ["bhsd", full("bshd")])
def test_the_last_queries_have_their_own_launch(device, patch, layout):
    patch.setattr(costs, "_leading_queries", lambda *_: 48)
    qkv = random_qkv(2, 2, 70, 90, key_heads=1)
    report, *_ = check_attention(
        device, "sm90", *qkv, layout=layout, layouts=("padded", "reversed", "padded", "padded")
    )
    assert [launch.purpose for launch in report.launches] == ["repack k", "attend", "attend"], report


@pytest.mark.gpu
def test_a_last_wave_is_spread_over_the_card(device):
    with nbkern.options(sms=16):
        report, *_ = check_attention(device, "sm90", *random_qkv(1, 1, 17 * 128, 12_000, 256, bfloat16))
    assert [launch.purpose for launch in report.launches] == ["attend", "attend", "merge the parts"], report


def test_a_bound_call_cuts_the_queries_as_a_first_call_would(monkeypatch):
    with nbkern.options(device="emulator", card=H100):
        dry, launches = DryRuns(monkeypatch), set()
        for length in (*range(6200, 6300, 7), 4224, 8448, 9000):
            q, k = phantom(1, 4, length, 256), phantom(1, 1, length, 256)
            events = dry.events_of(call := lambda q=q, k=k: nbkern.attention(q, k, k, return_lse=True))
            assert events == dry.events_when_new(call), length
            launches.add(len(events))
    assert len(launches) > 1


@pytest.mark.parametrize(("value_dim", "layout"), [(64, "padded"), full(7, "padded"), full(64, "reversed")])
def test_many_parts_are_merged(device, value_dim, layout):
    qkv = random_qkv(1, 1, 3, 2900, value_dim=value_dim, dtype=np.float16)
    with nbkern.options(sms=7):
        report, *_ = check_attention(device, "sm90", *qkv, layouts=("padded",) * 3 + (layout,))
    assert report.config.key_parts > 4, report


def test_work_stays_whole_where_the_memory_limit_has_no_room_for_parts(monkeypatch):
    with nbkern.options(device="emulator", card=H100):
        dry, lse = DryRuns(monkeypatch), phantom(1, 8, 1024, dtype=float32)
        q, k, long = phantom(1, 8, 1024, 128), phantom(1, 1, 1024, 128), phantom(1, 1, 30_000, 128)
        calls = {
            3_000_000: lambda: nbkern.attention(q, long, long),
            8_000_000: lambda: nbkern.attention_backward(q, q, k, k, q, lse, is_causal=True),
        }
        for limit, call in calls.items():
            with nbkern.options(memory_limit=limit):
                limited = dry.events_of(call)
            assert 0 < len(limited) < len(dry.events_of(call))
