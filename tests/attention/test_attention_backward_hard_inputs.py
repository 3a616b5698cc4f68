"""The lse's gradient, and gradients at the ends of each type's range."""

import numpy as np
import pytest
from support.attention import offsets_of, poison_unused, random_mask, random_qkv, run_attention
from support.attention_backward import assert_gradients, check_backward, on_every_scheme, reference, run_backward
from support.attention_reference import kept
from support.checking import bfloat16, random_array
from support.marks import full

CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}
RAGGED_MASK = ("padded",) * 6 + ("ragged",)


def normal(shape, dtype, size=1.0, seed=5):
    return (size * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def test_the_reference_s_gradient_of_the_lse_agrees_with_finite_differences():
    q, k, v = random_qkv(1, 2, 5, 7, 3, np.float64, key_heads=1)
    grad_out, grad_lse, keywords = np.zeros_like(q), normal(q.shape[:-1], np.float64), {"softcap": 1.5, **CAUSAL}
    dq, dk, dv = reference(grad_out, q, k, v, grad_lse=grad_lse, **keywords)[2]
    steps = [normal(x.shape, np.float64, 1e-6, seed) for seed, x in enumerate((q, k))]
    above, below = (reference(grad_out, q + it * steps[0], k + it * steps[1], v, **keywords)[1] for it in (1, -1))
    assert ((above - below) / 2 * grad_lse).sum() == pytest.approx((dq * steps[0]).sum() + (dk * steps[1]).sum(), 1e-6)
    assert not dv.any()


@on_every_scheme
@pytest.mark.parametrize("layout", ["bhsd", full("bshd")])
def test_the_lse_s_gradient(device, path, deterministic, layout):
    q, k, v = random_qkv(2, 2, 70, 90, 16, key_heads=1)
    keywords = {"grad_lse": normal(q.shape[:-1], np.float32, 4), "deterministic": deterministic, **CAUSAL}
    check_backward(device, path, q, k, v, layout=layout, **keywords)


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "dim"), [("sm90", bfloat16, 256), ("portable", np.float32, 8), ("portable", np.float64, 8)]
)
def test_the_lse_s_gradient_alone(device, path, dtype, dim):
    q, k, v = random_qkv(1, 2, 40, 70, dim, dtype)
    grad_lse = normal(q.shape[:-1], np.promote_types(dtype, np.float32))
    _, (dq, _, dv) = check_backward(device, path, q, k, v, grad_out=np.zeros_like(q), grad_lse=grad_lse, softcap=2.0)
    assert dq.any() and not dv.any()


def check_with_idle_queries(device, path, q, k, v, mask=None, **keywords):
    """All that belongs to a query with no key holds NaN."""
    is_idle = ~kept(q, k, mask, **keywords).any(-1)
    assert is_idle.any() and not is_idle.all()
    grad_out, grad_lse = normal(q.shape, q.dtype), normal(is_idle.shape, np.float32)
    out, lse, expected, bounds = reference(grad_out, q, k, v, mask, grad_lse=grad_lse, **keywords)
    poison_unused(q, k, v, mask, **{name: it for name, it in keywords.items() if name != "deterministic"})
    q[is_idle] = grad_out[is_idle] = out[is_idle] = grad_lse[is_idle] = np.nan
    arrays = grad_out, q, k, v, out.astype(q.dtype), lse
    _, got = run_backward(device, path, arrays, mask, grad_lse=grad_lse, layouts=RAGGED_MASK, **keywords)
    assert_gradients(got, expected, bounds)
    assert not got[0][is_idle].any()


@on_every_scheme
@pytest.mark.parametrize(
    ("batch", "keywords"),
    [
        (1, CAUSAL),
        (1, {"window": (9, 3), "causal_align": "top_left"}),
        (2, {"kv_lengths": np.int32([0, 33]), **CAUSAL}),
        ((), {"offsets": (offsets_of([30, 50, 55]), offsets_of([20, 0, 50])), **CAUSAL}),
    ],
    ids=["before the keys", "after the keys", "kv_lengths", "sequences"],
)
def test_a_query_that_the_window_leaves_no_key_may_hold_nan(device, path, deterministic, batch, keywords):
    q, k, v = random_qkv(batch, 2, 140, 70, 16, key_heads=1)
    check_with_idle_queries(device, path, q, k, v, deterministic=deterministic, **keywords)


@on_every_scheme
@pytest.mark.parametrize("dtype", [np.float16, full(bool)])
def test_a_query_that_the_mask_leaves_no_key_may_hold_nan(device, path, deterministic, dtype):
    q, k, v = random_qkv(1, 2, 140, 150, 16, key_heads=1)
    mask = random_mask((2, 140, 150), dtype)
    mask[0, ::3] = mask[1, 60:135] = False if dtype is bool else -np.inf
    check_with_idle_queries(device, path, q, k, v, mask, deterministic=deterministic)


@pytest.mark.parametrize(
    ("path", "deterministic", "dim"),
    [
        ("sm90", False, 64),
        ("sm80", False, 64),
        full("sm90", True, 64),
        full("sm90", False, 128),
        full("sm90", False, 256),
        full("sm80", False, 256),
        full("portable", False, 16),
    ],
)
def test_a_score_s_gradient_beyond_float16(device, path, deterministic, dim):
    """Only the first queries of one head have one. All that they do not touch keeps its bits."""
    q, k, v = random_qkv(1, 2, 70, 70, dim)
    q[:, 0, :9], k[:, 0, :9], v[:, 0, :9] = np.sign(q[:, 0, :9]) / 256, k[:, 0, :9] / 256, v[:, 0, :9] * 1000
    v[:, 0, 9:] = v[:, 0, 9:] * 100
    grad_out, keywords = normal(q.shape, np.float16, 0.01), {"is_causal": True, "deterministic": deterministic}
    _, calm = check_backward(device, path, q, k, v, grad_out=grad_out, **keywords)
    grad_out[:, 0, :9] = normal((9, dim), np.float16, 2000)
    first = grad_out[0, 0, 1].astype(float) @ (v[0, 0, 0].astype(float) - v[0, 0, 1]) / 4
    assert abs(first) > 2 * 65504  # the gradient of the second query's two scores, whose weights are near a half
    _, got = check_backward(device, path, q, k, v, grad_out=grad_out, **keywords)
    for before, after in zip(calm, got, strict=True):
        assert np.array_equal(before[:, 1], after[:, 1]) and np.array_equal(before[:, 0, 9:], after[:, 0, 9:])


@on_every_scheme
@pytest.mark.parametrize("kind", ["sequences", "mask", full("shared by the batch")])
def test_the_lse_s_gradient_beyond_float16(device, path, deterministic, kind):
    q, k, v = random_qkv(() if kind == "sequences" else 2, 2, 40, 50, 16, key_heads=1)
    keywords = {"grad_lse": normal(q.shape[:-1], np.float32, 4e6), "deterministic": deterministic, "scale": 2.0**-10}
    if kind == "sequences":
        keywords["offsets"] = offsets_of([9, 0, 25]), offsets_of([3, 7, 40])
    elif kind == "mask":
        keywords["attn_mask"] = random_mask((40, 50), np.float16)
    else:
        q, k = q[:1], k[:1]
    check_backward(device, path, q, k, v, layouts=RAGGED_MASK, **keywords)


@pytest.mark.parametrize(
    ("path", "dtype"),
    [("sm90", bfloat16), full("sm80", bfloat16), full("sm80", np.float32), full("portable", np.float32)],
    ids=str,
)
def test_huge_values(device, path, dtype):
    """dk fits, but would not without its scale."""
    q, k, v = random_qkv(1, 1, 200, 3, 16, dtype)
    v = (v.astype(float) * 1e37).astype(dtype)
    _, (_, dk, _) = check_backward(device, path, q, k, v, scale=0.05)
    assert np.abs(dk.astype(float)).max() / 0.05 > np.finfo(np.float32).max


def with_huge_scores(dim, dtype, size):
    """Every other query's are about `size` ** 2. Each key comes one to three times, so that the largest are tied."""
    rng = np.random.default_rng(6)
    q, k, v = random_qkv(1, 2, 70, 140, dim, dtype, key_heads=1)
    q[..., ::2, :] = normal(q[..., ::2, :].shape, dtype, 1 / size)  # a tile's first lse is not coarse
    q[..., 1::2, :] = normal(q[..., 1::2, :].shape, dtype, size)
    return q, normal(k.shape, dtype, size, 8)[..., rng.permutation(np.arange(210) // 3)[:140], :], v


def assert_dv(got, expected, dtype):
    """The reference's own bound grows with the scores."""
    unit = 2.0**-7 if np.dtype(dtype).itemsize == 2 else 2e-6
    assert np.abs(got.astype(float) - expected).max() <= unit * np.abs(expected).max()


@pytest.mark.parametrize(
    ("path", "dtype", "dim", "size", "keywords"),
    [
        ("sm90", bfloat16, 24, 5e3, {}),
        ("sm90", bfloat16, 24, 1e15, CAUSAL),
        full("sm90", np.float16, 128, 5e3, CAUSAL),
        full("sm90", bfloat16, 128, 5e3, {"deterministic": True}),
        full("sm90", bfloat16, 192, 5e3, {"scale": -0.07}),
        full("sm90", bfloat16, 24, 5e3, {"softcap": 1e9}),
        full("sm80", bfloat16, 128, 5e3, CAUSAL),
        full("sm80", np.float16, 256, 5e3, {}),
        full("sm80", np.float32, 24, 5e3, CAUSAL),
        full("sm80", np.float32, 128, 5e3, {}),
        full("sm80", np.float32, 64, 5e3, {"arch": "auto", **CAUSAL}),
        full("sm80", np.float32, 128, 5e3, {"arch": "auto"}),
        full("portable", np.float32, 24, 5e3, CAUSAL),
    ],
    ids=str,
)
def test_a_huge_lse_is_totalled_again_on_request(device, path, dtype, dim, size, keywords):
    q, k, v = with_huge_scores(dim, dtype, size)
    grad_out = random_array(np.random.default_rng(2), q.shape, dtype)
    _, out, lse = run_attention(device, path, q, k, v, **{x: it for x, it in keywords.items() if x != "deterministic"})
    assert lse.max() > 4e7
    _, got = run_backward(device, path, (grad_out, q, k, v, out, lse), renormalize=True, **keywords)
    expected, bounds = reference(grad_out, q, k, v, **keywords)[2:]
    assert_gradients(got, expected, [2 * bound for bound in bounds])
    assert_dv(got[2], expected[2], dtype)


@on_every_scheme
@pytest.mark.parametrize("size", [5e3, 3e4])
def test_a_huge_lse_as_given_serves_where_one_key_has_all_the_weight(device, path, deterministic, size):
    q, k, v = (normal((1, 1, 40, 24), np.float16, it / 3, seed) for seed, it in enumerate((size, size, 3)))
    grad_out = normal(q.shape, q.dtype)
    _, out, lse = run_attention(device, path, q, k, v)
    _, (dq, dk, dv) = run_backward(device, path, (grad_out, q, k, v, out, lse), deterministic=deterministic)
    assert np.isfinite(dq).all() and np.isfinite(dk).all()
    assert_dv(dv, reference(grad_out, q, k, v)[2][2], q.dtype)


@on_every_scheme
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_large_lse_of_more_keys_is_used_as_given(device, path, deterministic, has_mask):
    q, k, v = random_qkv(1, 1, 30, 90, 16)
    q[..., 0], k[..., 0] = 40, 40  # every score is about 400
    grad_out, mask = normal(q.shape, q.dtype), normal((30, 90), np.float16) if has_mask else None
    out, lse, expected, bounds = reference(grad_out, q, k, v, mask)
    arrays = grad_out, q, k[..., :50, :], v[..., :50, :], out.astype(q.dtype), lse
    part = mask[:, :50] if has_mask else None
    _, got = run_backward(device, path, arrays, part, layouts=RAGGED_MASK, deterministic=deterministic)
    for at in (1, 2):
        assert (np.abs(got[at] - expected[at][..., :50, :]) <= bounds[at][..., :50, :]).all()
