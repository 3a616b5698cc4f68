"""Bad calls get an error that names the argument, and change nothing."""

import numpy as np
import pytest
from support.arrays import Guarded

import nbkern
from nbkern import attention, attention_varlen
from nbkern.launch import plans
from nbkern.plan.arithmetic import MAX_LENGTH

pytestmark = pytest.mark.usefixtures("nothing_is_loaded")


def zeros(*shape, dtype=np.float16):
    return np.broadcast_to(np.zeros((), dtype), shape)


DENSE = {"q": zeros(2, 4, 5, 8), "k": zeros(2, 2, 7, 8), "v": zeros(2, 2, 7, 8)}
VARLEN = {"q": zeros(5, 4, 8), "k": zeros(7, 2, 8), "v": zeros(7, 2, 8)}
VARLEN |= {"cu_seqlens_q": [0, 2, 5], "cu_seqlens_k": [0, 3, 7]}
SQUARE = {"q": zeros(2, 4, 7, 8)}
SHARED = np.int32([0, 2, 5])


@nbkern.score_mod
def tilted(score, batch, head, i, j, slope: nbkern.PerHead, shift: nbkern.PerBatch = 0, gain: nbkern.Scalar = 1):
    return gain * score + slope * (j - i + shift)


def with_mod(slope=1.0, **operands):
    return {"score_mod": tilted(slope=slope, **operands), "causal_align": "top_left"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(2, 4, 5, 8, dtype=np.int32)}, TypeError, "q has dtype int32; attention takes float16"),
        ({"v": zeros(2, 2, 7, 8, dtype=np.complex64)}, TypeError, "v has dtype complex64"),
        ({"k": zeros(2, 2, 7, 8, dtype=np.float32)}, TypeError, "q has dtype float16, k float32 and v float16"),
        ({"k": None}, TypeError, "k is a NoneType"),
        ({"q": zeros(8)}, ValueError, r"q has shape \(8,\); it must be \(..., heads, length, dim\)"),
        ({"v": zeros(7, 8), "layout": "bshd"}, ValueError, r"v has shape .* \(..., length, heads, dim\)"),
        ({"q": zeros(2, 4, 5, 9)}, ValueError, r"q's dim \(9\) and k's \(8\)"),
        ({"v": zeros(2, 2, 6, 8)}, ValueError, r"k's length \(7\) and v's \(6\)"),
        ({"v": zeros(2, 4, 7, 8)}, ValueError, "same number of heads, not 2 and 4"),
        ({"q": zeros(2, 3, 5, 8)}, ValueError, r"q's heads \(3\) must be a multiple of k's \(2\)"),
        ({"q": zeros(2, 1, 5, 8)}, ValueError, r"q's heads \(1\) must be a multiple"),
        ({"k": zeros(2, 0, 7, 8), "v": zeros(2, 0, 7, 8)}, ValueError, r"multiple of k's \(0\)"),
        ({"q": zeros(3, 4, 5, 8)}, ValueError, "batch axes must be equal or 1"),
        ({"q": zeros(2, 4, 5, 0), "k": zeros(2, 2, 7, 0)}, ValueError, "each dim must be 1 or more"),
        ({"v": zeros(2, 2, 7, 0)}, ValueError, "each dim must be 1 or more"),
        ({"q": zeros(2, 4, MAX_LENGTH // 8 + 1, 8)}, ValueError, "1,073,217,536 at most"),
        (dict.fromkeys("kv", zeros(2, 2, MAX_LENGTH + 1, 8)), ValueError, "1,073,217,536 at most"),
        ({"attn_mask": zeros(5, 7, dtype=np.int64)}, TypeError, "attn_mask has dtype int64.*attn_mask != 0"),
        ({"attn_mask": zeros(5, 7, dtype=np.uint8)}, TypeError, "attn_mask has dtype uint8"),
        ({"attn_mask": zeros(5, 7, dtype=np.float64)}, TypeError, "bool .* or float16 or float32"),
        ({"attn_mask": zeros(2, 7, dtype=bool)}, ValueError, r"\(2, 4, 5, 7\).*attn_mask\[:, None, None, :\]"),
        ({"attn_mask": zeros(2, 2, 5, 7)}, ValueError, r"attn_mask has shape \(2, 2, 5, 7\); it must broadcast"),
        ({"attn_mask": zeros(3, 2, 4, 5, 7)}, ValueError, "it must broadcast"),
        ({"is_causal": True}, ValueError, "causal_align is None.*L is 5 and S is 7.*top_left.*bottom_right"),
        ({"window": (10**6, None)}, ValueError, "causal_align is None"),
        ({**SQUARE, "is_causal": True, "kv_lengths": [7, 7]}, ValueError, "causal_align is None.*kv_lengths"),
        ({"causal_align": "lower_right"}, ValueError, "causal_align is 'lower_right'; it must be 'top_left' or"),
        ({"score_mod": tilted(slope=1)}, ValueError, "causal_align is None, and score_mod needs it.*L is 5"),
        ({"score_mod": lambda *_: 0}, TypeError, "score_mod is <function.*marked with @nbkern.score_mod"),
        ({"score_mod": tilted}, TypeError, r"operand slope \(PerHead\) is missing"),
        (with_mod(zeros(2)), ValueError, r"operand slope has shape \(2,\); as a PerHead it must be \(4,\)"),
        (with_mod(zeros(3, 4)), ValueError, r"operand slope has shape \(3, 4\).*or \(2, 4\)"),
        (with_mod(shift=zeros(4)), ValueError, r"operand shift has shape \(4,\); as a PerBatch it must be \(2,\)"),
        (with_mod(gain=zeros(1)), ValueError, r"operand gain has shape \(1,\); as a Scalar it must be a number"),
        (with_mod(gain=1e39), ValueError, "operand gain is 1e.39; it must be in the range of float32"),
        (with_mod(zeros(4, dtype=np.complex64)), TypeError, "operand slope has dtype complex64"),
        (with_mod("steep"), TypeError, "operand slope is a str"),
        ({"is_causal": 1}, ValueError, "is_causal is 1; it must be True or False"),
        ({"return_lse": "no"}, ValueError, "return_lse is 'no'"),
        ({"layout": "sbhd"}, ValueError, "layout is 'sbhd'; it must be 'bhsd' or 'bshd'"),
        ({"layout": ["bhsd"]}, ValueError, "layout is"),
        ({**SQUARE, "window": (-1, -1)}, ValueError, r"window is \(-1, -1\).*or None"),
        *(({**SQUARE, "window": it}, ValueError, r"\(left, right\)") for it in (3, (1,), (1.0, 2), (True, 2), "ab")),
        ({"scale": 100.0, "softcap": 2e-38}, ValueError, "scale / softcap finite in float32"),
        *(({"softcap": it}, ValueError, "softcap is .* or None") for it in (0, -1.0, np.inf, np.nan, 1e-50, True)),
        *(({"scale": it}, ValueError, "scale is .* or None") for it in (np.nan, -np.inf, 1e39, 10**400, "1", 1j)),
        ({"scale": np.ones(2)}, ValueError, "scale is array"),
        ({"kv_lengths": [1.0, 2.0]}, TypeError, "kv_lengths has dtype float64; it must be int32 or int64"),
        ({"kv_lengths": [True, False]}, TypeError, "kv_lengths has dtype bool"),
        ({"kv_lengths": [1, 2, 3]}, ValueError, r"kv_lengths has shape \(3,\).*\(2,\)"),
        ({"kv_lengths": [1, 2], "q": zeros(2, 2, 4, 5, 8)}, ValueError, r"each batch entry, \(2, 2\)"),
        ({"kv_lengths": [1, 8]}, ValueError, r"kv_lengths\[1\] is 8; it must be from 0 to 7"),
        ({"kv_lengths": np.array([-1, 7], ">i4")}, ValueError, r"kv_lengths\[0\] is -1"),
        ({"kv_lengths": 8}, ValueError, "kv_lengths is 8"),
        ({"out": np.zeros((2, 4, 5, 8), np.float32)}, TypeError, "out has dtype float32; the result has float16"),
        ({"out": np.zeros((2, 5, 4, 8), np.float16)}, ValueError, r"the result has \(2, 4, 5, 8\)"),
    ],
)
def test_attention(changes, error, message):
    out = Guarded((2, 4, 5, 8), np.float16)
    with pytest.raises(error, match=message):
        attention(**DENSE | ({} if "q" in changes else {"out": out.array}) | changes)
    out.assert_untouched()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(1, 5, 4, 8)}, ValueError, r"q has shape .* \(total, heads, dim\)"),
        ({"q": zeros(5, 3, 8)}, ValueError, r"q's heads \(3\)"),
        ({"cu_seqlens_q": [0.0, 2.0, 5.0]}, TypeError, "cu_seqlens_q has dtype float64"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be None if there is a page_table, and only then"),
        ({"cu_seqlens_k": [0, 7]}, ValueError, r"both must be \(sequences \+ 1,\)"),
        ({"cu_seqlens_q": [], "cu_seqlens_k": []}, ValueError, r"both must be \(sequences \+ 1,\)"),
        ({"cu_seqlens_q": [2, 3, 5]}, ValueError, "cu_seqlens_q starts at 2; it must be 0"),
        ({"cu_seqlens_k": [0, 4, 3]}, ValueError, r"cu_seqlens_k\[2\] is 3, after 4"),
        ({"cu_seqlens_k": [0, -1, 3]}, ValueError, r"cu_seqlens_k\[1\] is -1, after 0"),
        ({"cu_seqlens_q": [0, 2, 6]}, ValueError, "cu_seqlens_q ends at 6; it can end at 5 at most"),
        ({"cu_seqlens_k": [0, 2, 8]}, ValueError, "cu_seqlens_k ends at 8; it can end at 7 at most"),
        ({"kv_lengths": [3]}, ValueError, r"a count for each sequence, \(2,\)"),
        ({"kv_lengths": [4, 4]}, ValueError, r"kv_lengths\[0\] is 4; it must be from 0 to 3"),
        ({"is_causal": True}, ValueError, "causal_align is None.*distinct"),
        ({"score_mod": tilted(slope=1)}, ValueError, "score_mod needs it.*distinct"),
        (with_mod(shift=zeros(3)), ValueError, r"operand shift has shape \(3,\); as a PerBatch it must be \(2,\)"),
        (
            {"cu_seqlens_q": SHARED, "cu_seqlens_k": SHARED, "kv_lengths": [2, 3], "window": (1, 1)},
            ValueError,
            "causal_align is None.*kv_lengths",
        ),
        *(({"max_seqlen_k": it}, ValueError, "max_seqlen_k is .* or None") for it in (-1, 2.0, True)),
    ],
)
def test_attention_varlen(changes, error, message):
    with pytest.raises(error, match=message):
        attention_varlen(**VARLEN | changes)


def test_distinct_offsets_on_the_device_need_an_alignment():
    offsets = {name: nbkern.to_device(SHARED) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    with pytest.raises(ValueError, match="causal_align is None"):
        attention_varlen(**VARLEN | offsets, is_causal=True)


@pytest.mark.parametrize("kind", ["list", "numpy", "torch"])
def test_host_lengths_are_checked_on_every_call(monkeypatch, kind):
    monkeypatch.setattr(plans, "load", lambda *_: ())
    monkeypatch.setattr(plans, "_plans", plans.Memo(1))
    lengths = pytest.importorskip("torch").tensor([3, 7]) if kind == "torch" else [3, 7]
    lengths = np.array(lengths) if kind == "numpy" else lengths
    there = {name: nbkern.to_device(np.array(x)) for name, x in DENSE.items()}
    attention(**there, kv_lengths=lengths)
    lengths[1] = 8
    with pytest.raises(ValueError, match=r"kv_lengths\[1\] is 8"):
        attention(**there, kv_lengths=lengths)
