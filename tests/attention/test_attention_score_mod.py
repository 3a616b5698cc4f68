"""A user's function of each score. The default tests share one function, so that they share its kernels."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.arrays import LAYOUTS, Guarded
from support.attention import (
    assert_attention,
    check_attention,
    offsets_of,
    on_every_path,
    on_every_path_if_full,
    poison_unused,
    random_mask,
    random_qkv,
    repacks,
)
from support.kernels import computes_in_float64
from support.marks import full

import nbkern
from nbkern import PerBatch, PerHead, Scalar, attention
from nbkern.launch import cache, entry

EXAMPLE = Path(__file__).parents[2] / "examples" / "alibi.py"


@nbkern.score_mod
def biased(score, batch, head, i, j, slope: PerHead, first: PerBatch, gain: Scalar, last: Scalar = math.inf):
    """Each argument shows in the lse, if not in the result."""
    if j < first:
        return -math.inf
    if j > last:
        return math.nan
    return gain * score - slope * abs(i - j) + 0.25 * ((j + 3 * batch + 5 * head) % 8) + batch / 4


def with_biased(batch, heads, *, slope=None, first=None, gain=0.75, last=math.inf, place=nbkern.to_device):
    """The keywords for `check_attention`."""
    rng = np.random.default_rng(2)
    slope = rng.uniform(0.01, 0.2, heads).astype(np.float32) if slope is None else slope
    first = rng.integers(0, 9, batch, np.int32) if first is None else first
    slopes = np.broadcast_to(np.asarray(slope, np.float64), (*batch, heads)).reshape(-1, heads)
    firsts = np.broadcast_to(first, batch).reshape(-1)

    def formula(score, entry, head, i, j):
        ripple = 0.25 * ((j + 3 * entry + 5 * head) % 8) + entry / 4
        changed = float(gain) * score - slopes[entry, head] * abs(i - j) + ripple
        return np.where(j < firsts[entry], -np.inf, np.where(j > last, np.nan, changed))

    return {"score_mod": biased(slope=place(slope), first=place(first), gain=gain, last=last), "formula": formula}


@on_every_path
def test_every_argument_with_packed_heads_and_ragged_edges(device, path):
    qkv = random_qkv(2, 6, 19, 45, key_heads=2)
    report, *_ = check_attention(device, path, *qkv, causal_align="bottom_right", **with_biased((2,), 6, last=44))
    assert report.config.packed_heads == 3 and len(report.launches) == 1, report
    assert not computes_in_float64(report.launches[0].ptx)


@on_every_path_if_full
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(
    "keywords",
    [{"is_causal": True}, {"window": (40, 3), "layout": "bshd"}, {"kv_lengths": [150, 31], "scale": -0.1}],
    ids=str,
)
def test_positions_follow_the_alignment(device, path, align, keywords):
    qkv = random_qkv(2, 2, 50, 150)
    poison_unused(*qkv, causal_align=align, **keywords)
    check_attention(device, path, *qkv, causal_align=align, **keywords, **with_biased((2,), 2))


@on_every_path_if_full
def test_a_row_with_every_key_excluded_gives_zeros(device, path):
    mod = with_biased((2,), 1, first=np.int32([40, 7]))
    _, out, lse = check_attention(device, path, *random_qkv(2, 1, 40, 40), is_causal=True, **mod)
    assert not out[0].any() and not out[1, :, :7].any() and out[1, :, 7:].all() and (lse[0] == -np.inf).all()


@on_every_path_if_full
@pytest.mark.parametrize("kv_lengths", [None, [20, 0, 0, 131, 3]], ids=str)
def test_sequences(device, path, kv_lengths):
    offsets = offsets_of([20, 0, 5, 40, 3]), offsets_of([33, 4, 0, 140, 9])
    qkv = random_qkv((), 4, 75, 190, key_heads=2)  # some rows come after the last sequence
    mod = with_biased((5,), 4, place=lambda x: Guarded.holding(x).array)
    check_attention(device, path, *qkv, offsets=offsets, kv_lengths=kv_lengths, causal_align="bottom_right", **mod)


def test_one_array_of_offsets_needs_no_alignment(device):
    qkv, offsets, mod = random_qkv((), 2, 30, 30), offsets_of([11, 19]), with_biased((2,), 2)
    out = nbkern.attention_varlen(*(x.swapaxes(0, 1) for x in qkv), offsets, offsets, score_mod=mod["score_mod"])
    assert_attention(nbkern.to_host(out).swapaxes(0, 1), None, *qkv, offsets=(offsets, offsets), **mod)


def test_no_sequence_gives_zeros(device):
    q, mod = np.ones((3, 2, 64), np.float16), with_biased((0,), 2, place=np.asarray)["score_mod"]
    assert not nbkern.attention_varlen(q, q, q, [0], [0], score_mod=mod).any()


@on_every_path_if_full
@pytest.mark.parametrize(
    "batches", [((), (), ()), ((2, 3), (2, 3), (2, 3)), ((2, 1), (3,), ()), ((3, 2, 3), (3, 1, 3), (2, 1))], ids=str
)
def test_batch_counts_through_all_the_axes(device, path, batches):
    q, k, v = (random_qkv(batch, 2, 12, 12, seed=at)[at] for at, batch in enumerate(batches))
    batch = np.broadcast_shapes(*batches)
    slope = np.random.default_rng(3).random((*batch[-1:], 2), np.float32)
    report, *_ = check_attention(device, path, q, k, v, **with_biased(batch, 2, slope=slope))
    assert len(report.launches) == (2 if len(batch) == 3 else 1), report


@pytest.mark.full
@on_every_path
def test_split_keys(device, path):
    qkv, slope = random_qkv(1, 3, 2, 2100, key_heads=1), np.float32([0, 0.001, 0.5])
    report, *_ = check_attention(device, path, *qkv, causal_align="bottom_right", **with_biased((1,), 3, slope=slope))
    assert report.config.key_parts > 1, report


@pytest.mark.parametrize("layout", [it if it in ("stepped", "reversed") else full(it) for it in LAYOUTS])
def test_operands_in_any_layout(device, layout):
    mod = with_biased((2, 3), 2, place=lambda x: Guarded.holding(x, layout).array)
    report, *_ = check_attention(device, "sm90", *random_qkv((2, 3), 2, 12, 12), **mod)
    assert bool(repacks(report)) == (layout in ("misaligned", "byte_swapped")), report


def test_new_values_compile_nothing_and_are_seen_by_a_repeated_call(device, monkeypatch):
    qkv = random_qkv(2, 2, 12, 12)
    there = [nbkern.to_device(x) for x in qkv]

    def check(**operands):
        mod = with_biased((2,), 2, **operands)
        assert_attention(
            *map(nbkern.to_host, attention(*there, score_mod=mod["score_mod"], return_lse=True)), *qkv, **mod
        )

    check()
    monkeypatch.setattr(cache, "_load", lambda *_: pytest.fail("it needed another kernel"))
    check(gain=-0.5)
    check(first=np.int32([3, 0]), place=np.asarray)
    monkeypatch.setattr(entry, "Call", lambda *_: pytest.fail("it was not known as a repeat"))
    check(slope=np.float32([0.5, -0.25]))


@pytest.mark.full
@pytest.mark.parametrize(
    ("slope_dtype", "first_dtype"), [(np.float64, np.int64), (bfloat16, np.uint8), (np.int16, bool)], ids=str
)
def test_operands_of_any_real_dtype_keep_the_kernel_in_float32(device, slope_dtype, first_dtype):
    operands = {"slope": np.array([0.3, 1]).astype(slope_dtype), "first": np.array([5, 0]).astype(first_dtype)}
    mod = with_biased((2,), 2, **operands, gain=np.array(0.5, np.float16), place=np.asarray)
    report, *_ = check_attention(device, "sm90", *random_qkv(2, 2, 20, 20), **mod)
    assert not computes_in_float64(report.launches[-1].ptx)


@pytest.mark.full
@on_every_path
@pytest.mark.parametrize("mask_dtype", [bool, np.float16], ids=str)
def test_it_comes_after_the_cap_and_before_the_mask(device, path, mask_dtype):
    mask = random_mask((2, 40, 160), mask_dtype)
    mask[..., 140:] = False if mask_dtype is bool else -np.inf  # where the function gives NaN
    keywords = {"softcap": 1.5, "causal_align": "bottom_right", **with_biased((3,), 2, last=139)}
    check_attention(device, path, *random_qkv(3, 2, 40, 160), mask, **keywords)


@pytest.mark.full
def test_a_mask_hides_nan_at_a_key_that_other_queries_use(device):
    @nbkern.score_mod
    def by_distance(score, batch, head, i, j):
        return score - math.sqrt(i - j)

    mask = np.triu(np.full((128, 128), -np.inf, np.float32), 1)
    qkv = random_qkv(1, 1, 128, 128)
    check_attention(device, "sm90", *qkv, mask, score_mod=by_distance, formula=lambda s, b, h, i, j: s - np.sqrt(i - j))


@pytest.mark.full
@pytest.mark.parametrize(("path", "dim"), [("sm90", 64), ("sm90", 128), ("sm90", 256), ("sm80", 64), ("sm80", 128)])
def test_large_tiles(device, path, dim):
    qkv = random_qkv(2, 2, 380, 380, dim, bfloat16)
    with nbkern.options(sms=2):
        report, *_ = check_attention(device, path, *qkv, **with_biased((2,), 2, last=379))
    assert report.config.rows > 64, report


def _halving(head):
    return 2 ** -(head + 1)


@nbkern.score_mod
def of_integers(score, batch, head, i, j, shift: PerBatch, unused: Scalar | None = None):
    near = 0.5 if abs(i - j) < 4 else 0.1
    return score + _halving(head) * (j - i + shift) + near * math.log(1 + j) - (i - j) ** 2 / 300 + float(j) % 2.5


@pytest.mark.parametrize(
    ("path", "dtype"), [full("sm90", np.float16), full("portable", np.float32), full("portable", np.float64)]
)
def test_arithmetic_on_integers_is_done_in_the_scores_type(device, path, dtype):
    def formula(score, batch, head, i, j):
        near = np.where(abs(i - j) < 4, 0.5, 0.1)
        return score + 0.5 ** (head + 1) * (j - i + 3 + batch) + near * np.log(1 + j) - (i - j) ** 2 / 300 + j % 2.5

    qkv, mod = random_qkv(2, 2, 20, 20, 16, dtype), of_integers(shift=np.int64([3, 4]))
    report, *_ = check_attention(device, path, *qkv, score_mod=mod, formula=formula)
    assert computes_in_float64(report.launches[0].ptx) == (dtype == np.float64)


@pytest.mark.full
def test_an_edited_closure_is_noticed(device):
    qkv, step = random_qkv(1, 1, 12, 12), 0.5

    @nbkern.score_mod
    def rising(score, batch, head, i, j):
        return score + step * j

    for step in (0.5, -0.5):
        check_attention(device, "sm90", *qkv, score_mod=rising, formula=lambda s, b, h, i, j, by=step: s + by * j)


@pytest.mark.full
def test_a_mistake_is_reported_at_its_line(device):
    @nbkern.score_mod
    def wrong(score, batch, head, i, j):
        return score + i.upper()

    with pytest.raises(nbkern.Error, match=r"score_mod.py:\d+ in wrong: return score \+ i.upper") as caught:
        attention(*random_qkv(1, 1, 4, 4), score_mod=wrong)
    assert str(caught.value).count("\n") < 5


@pytest.mark.full
def test_the_example(device):
    made = runpy.run_path(str(EXAMPLE))
    qkv, slopes = [made[name] for name in "qkv"], made["slopes"]
    assert_attention(made["prompt"], None, *qkv, is_causal=True, formula=lambda s, b, h, i, j: s + slopes[h] * (j - i))
