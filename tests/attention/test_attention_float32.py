"""float32 in slices on the tensor cores loses nothing to plain float32."""

import numpy as np
import pytest
from support.attention import check_attention, poison_unused, random_call, random_qkv, run_attention
from support.attention_backward import check_backward
from support.attention_reference import reference
from support.cards import CARDS, assert_clean, compiled_for, unfilled
from support.marks import full

import nbkern
from nbkern.plan.card import A100, H100

CAUSAL = {"is_causal": True, "causal_align": "top_left"}
by_both_instructions = pytest.mark.parametrize("arch", ["auto", full("sm80")])


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def assert_instruction(report, arch):
    ptx = next(it.ptx for it in report.launches if it.kernel.endswith("sm80"))
    assert ("wgmma.mma_async" in ptx) == (arch == "auto" and ".target sm_90a" in ptx)


@by_both_instructions
@pytest.mark.parametrize(("dim", "value_dim"), [(24, 24), full(37, 64), full(64, 5), full(128, 128), full(3, 100)])
def test_head_sizes(device, arch, dim, value_dim):
    q, k, v = random_qkv(1, 2, 70, 75, dim, np.float32, key_heads=1, value_dim=value_dim)
    assert poison_unused(q, k, v, **CAUSAL)
    for check in (check_attention, check_backward):
        assert_instruction(check(device, "sm80", q, k, v, arch=arch, **CAUSAL)[0], arch)


@pytest.mark.full
@by_both_instructions
@pytest.mark.parametrize("dim", [32, 128])
def test_tall_tiles(device, arch, dim):
    with nbkern.options(sms=1):
        report, *_ = check_attention(device, "sm80", *random_qkv(1, 1, 200, 140, dim, np.float32), arch=arch)
    assert report.config.rows == 128


@pytest.mark.parametrize("is_positive", [full(False), full(True)])
def test_the_error_is_no_more_than_the_portable_path_s(device, is_positive):
    """Positive terms show the tensor cores' truncation."""
    arrays = [np.abs(it) if is_positive else it for it in random_qkv(1, 1, 16, 96, 32, np.float32)]
    results = run_attention(device, "sm80", *arrays, arch="auto")[1], run_attention(device, "portable", *arrays)[1]
    ours, plain = (rms(it - reference(*arrays).out) for it in results)
    assert ours <= plain


@by_both_instructions
def test_infinities_and_the_largest_number(device, arch):
    """Whatever slices the other operand has, an infinity gives no NaN."""
    q, k, v = random_qkv(1, 1, 3, 40, 8, np.float32)
    q[..., 0], q[..., 1], k[..., 1] = (1, 0.999, 3e5 / 7), 0, np.finfo(np.float32).max
    k[..., 0] = 0
    expected = reference(q, k[..., 1:, :], v[..., 1:, :]).out
    k[..., 0, 0], v[..., 5, 0], v[..., 1] = -np.inf, np.inf, np.finfo(np.float32).max
    out = run_attention(device, "sm80", q, k, v, arch=arch)[1]
    assert (out[..., 0] == np.inf).all()
    np.testing.assert_allclose(out[..., 1], v[0, 0, 0, 1], rtol=1e-6)
    np.testing.assert_allclose(out[..., 2:], expected[..., 2:], atol=1e-6)


@by_both_instructions
def test_the_values_of_an_only_key_keep_their_bits(device, arch):
    q, k, v = random_qkv(1, 4, 1, 1, 24, np.float32)
    v *= np.float32(2.0) ** np.linspace(-140, 120, 24, dtype=np.int32).astype(np.float32)
    out = run_attention(device, "sm80", q, k, v, arch=arch)[1]
    assert (np.abs(out - v) <= np.where(np.abs(v) < 1e-33, 5e-41, 0)).all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("mask_dtype", "is_varlen", "softcap"), [(bool, False, None), (np.float32, False, 5.0), (None, True, None)]
)
def test_random_calls(device, mask_dtype, is_varlen, softcap):
    for seed in range(12 if device == "gpu" else 3):
        longest = 500 if device == "gpu" else 100
        rng = np.random.default_rng([seed, is_varlen])
        arrays, keywords = random_call(rng, np.float32, (33, 64), mask_dtype, is_varlen, True, softcap, longest)
        check_attention(device, "sm80", *arrays, arch="auto", **keywords)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS, ids=lambda it: it.target)
def test_only_cards_with_quick_tf32_take_it(card):
    def call():
        x = unfilled((4, 16, 4096, 32), np.float32)
        nbkern.attention(x, x, x)

    assert compiled_for(card, call)[0].path == ("sm80" if card.target in ("sm_80", "sm_90a", "sm_100") else "portable")


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("card", [A100, H100], ids=lambda it: it.target)
def test_it_fits_the_card(card, dim):
    def call():
        x, lse = unfilled((4, 16, 4096, dim), np.float32), unfilled((4, 16, 4096), np.float32)
        nbkern.attention(x, x, x, is_causal=True)
        nbkern.attention_backward(x, x, x, x, x, lse, is_causal=True)

    for image in compiled_for(card, call)[1]:
        assert_clean(image, card, spare_bytes=400)
