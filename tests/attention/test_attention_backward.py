"""The gradients against float64. The default cases share a few kernels, most of them Hopper's."""

import re

import numpy as np
import pytest
from support.arrays import LAYOUTS
from support.attention import (
    offsets_of,
    on_every_path_if_full,
    poison_unused,
    random_call,
    random_mask,
    random_qkv,
    repacks,
    run_attention,
)
from support.attention_backward import assert_gradients, check_backward, on_every_scheme, reference, run_backward
from support.checking import bfloat16, random_array
from support.marks import full

import nbkern
from nbkern.ops.attention.backward import broadcast

CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}


def purposes(report):
    return [launch.purpose for launch in report.launches]


def test_the_reference_agrees_with_finite_differences():
    q, k, v = random_qkv(2, 4, 5, 7, 3, np.float64, key_heads=2, value_dim=2)
    q, v = q[:1], v[0]  # the batch shares them
    rng, mask = np.random.default_rng(1), random_mask((5, 7), np.float64)
    grad_out = rng.standard_normal((2, 4, 5, 2))
    keywords = {"softcap": 1.5, "scale": 0.7, "window": (3, 1), "causal_align": "top_left"}
    gradients = reference(grad_out, q, k, v, mask, **keywords)[2]
    for index, gradient in enumerate(gradients):
        step, losses = 1e-6 * rng.standard_normal(gradient.shape), []
        for sign in (1, -1):
            moved = [x + sign * step if at == index else x for at, x in enumerate((q, k, v))]
            losses.append((reference(grad_out, *moved, mask, **keywords)[0] * grad_out).sum())
        assert (losses[0] - losses[1]) / 2 == pytest.approx((gradient * step).sum(), rel=1e-6)


@pytest.mark.parametrize("path", ["sm90", "sm80", full("portable")])
def test_grouped_heads_under_a_causal_mask(device, path):
    report, _ = check_backward(device, path, *random_qkv(1, 4, 70, 140, key_heads=2), **CAUSAL)
    assert not repacks(report)
    assert report.config.sums_dq_atomically == (path == "sm90")


def test_float64_takes_the_portable_path(device):
    check_backward(device, "portable", *random_qkv(1, 2, 9, 35, 5, np.float64, key_heads=1), arch="auto", **CAUSAL)


@on_every_scheme
@pytest.mark.parametrize(
    ("queries", "keys", "keywords"),
    [
        (1, 1, {}),
        (128, 256, {}),
        (257, 129, {}),
        (400, 400, {"is_causal": True}),
        (270, 140, CAUSAL),
        (140, 270, {"is_causal": True, "causal_align": "top_left"}),
        (390, 390, {"window": (70, 9)}),
        (150, 400, {"window": (0, None), "causal_align": "bottom_right"}),
        (130, 130, {"window": (0, 0)}),
    ],
    ids=str,
)
def test_lengths_and_windows(device, path, deterministic, queries, keys, keywords):
    q, k, v = random_qkv(1, 2 if path == "sm90" else 1, queries, keys, 16 if path == "portable" else 64)
    poison_unused(q, k, v, **keywords)
    check_backward(device, path, q, k, v, deterministic=deterministic, **keywords)


@on_every_scheme
def test_a_cache_s_unused_slots_may_hold_nan(device, path, deterministic):
    q, k, v = random_qkv(4, 2, 20, 270, 24, key_heads=1)
    keywords = {"kv_lengths": np.int64([0, 7, 128, 263]), "window": (100, None), **CAUSAL}
    assert poison_unused(q, k, v, **keywords) > 600
    _, (dq, dk, dv) = check_backward(device, path, q, k, v, deterministic=deterministic, **keywords)
    assert not (dq[0].any() or dk[np.isnan(k)].any() or dv[np.isnan(v)].any())


@on_every_scheme
@pytest.mark.parametrize("seed", [0, 1, full(2), full(3)])
def test_sequences_of_different_lengths(device, path, deterministic, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 31, 64, 128, 129, 150], (2, 5))
    offsets = offsets_of(lengths[0]), offsets_of(lengths[1], np.int64)
    keywords = {"offsets": offsets, **(CAUSAL if seed % 2 else {"kv_lengths": rng.integers(0, lengths[1] + 1)})}
    q, k, v = random_qkv((), 2, offsets[0][-1] + 5, offsets[1][-1] + 140, 16, key_heads=1)
    grad_out = random_array(rng, q.shape, q.dtype)
    poison_unused(q, k, v, **keywords)
    q[:, -5:] = grad_out[:, -5:] = np.nan  # after the last sequence
    check_backward(device, path, q, k, v, grad_out=grad_out, deterministic=deterministic, **keywords)


@pytest.mark.full
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_key_whose_sequence_has_no_query(device, deterministic):
    offsets = offsets_of([0, 0, 1023]), offsets_of([0, 1, 2045])
    _, (_, dk, dv) = check_backward(
        device, "sm90", *random_qkv((), 1, 1023, 2046), offsets=offsets, deterministic=deterministic
    )
    assert not (dk[:, 0].any() or dv[:, 0].any())


@on_every_scheme
def test_bad_offsets_on_the_device_stay_inside_the_operands(device, path, deterministic):
    """The emulator faults on any access outside them, and the guard bands show a store."""
    q, k, v = random_qkv((), 1, 140, 150, 16)
    arrays = q, q, k, v, q, np.zeros((1, 140), np.float32)
    for offsets in ([[0, 900, 30, 140], [0, -5, 2**30, 3]], [[130, 129, -1, 2**31 - 1], [149, 20, 160, 0]]):
        keywords = {"offsets": tuple(np.int32(offsets)), "kv_lengths": np.int32([999, -3, 70])}
        _, gradients = run_backward(device, path, arrays, deterministic=deterministic, **keywords)
        assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


@on_every_scheme
def test_one_query_and_one_far_key(device, path, deterministic):
    q, k, v = (np.full((1, 1, 1, 16), x, np.float16) for x in (3, -3, 0.7))
    _, (dq, dk, dv) = check_backward(device, path, q, k, v, grad_out=np.ones_like(q), deterministic=deterministic)
    assert not (dq.any() or dk.any())
    assert (dv == 1).all()


@on_every_path_if_full
@pytest.mark.parametrize("shape", [(2, 2, 140, 270), (2, 1, 1, 270), full((140, 270)), full((2, 140, 1))], ids=str)
@pytest.mark.parametrize("dtype", [np.float16, full(bool)])
def test_masks(device, path, dtype, shape):
    q, k, v = random_qkv(2, 2, 140, 270, 16, key_heads=1)
    mask = random_mask(shape, dtype)
    if shape[-1] > 1:  # whole blocks go, and others are untouched
        mask[..., 128:256], mask[..., :128, 256:] = (False, True) if dtype is bool else (-np.inf, 0)
        mask[..., 5] = mask[..., 200]
    keywords = {"kv_lengths": np.int32([270, 260]), **CAUSAL}
    poison_unused(q, k, v, mask, **keywords)
    check_backward(device, path, q, k, v, mask, layouts=("padded",) * 6 + ("ragged",), **keywords)


@on_every_path_if_full
@pytest.mark.parametrize("dtype", [np.float16, full(bool)])
def test_queries_with_no_key_have_no_gradient(device, path, dtype):
    keep = np.zeros((8, 8), bool)
    keep[:4, :4] = True
    mask = keep if dtype is bool else np.where(keep, 0, -np.inf).astype(dtype)
    q, k, v = random_qkv(1, 1, 8, 8, 16)
    _, gradients = check_backward(device, path, q, k, v, mask, layouts=("padded",) * 6 + ("ragged",))
    assert all(x[..., :4, :].any() and not x[..., 4:, :].any() for x in gradients)


@on_every_path_if_full
@pytest.mark.parametrize(
    ("dtype", "low"),
    [(np.float16, -65504), full(np.float32, -1e9), full(np.float32, np.finfo(np.float32).min), full(np.float32, 3e38)],
)
def test_a_finite_mask_that_swamps_whole_rows(device, path, dtype, low):
    """Their lse has lost the logarithm of their total, so the weights must be totalled again."""
    mask = np.zeros((70, 151), dtype)
    mask[:30], mask[:, :20] = low, low
    q, k, v = random_qkv(1, 2, 70, 151, 16)
    if dtype == np.float16:  # float32 keeps little of a score beside it, so let that be exact
        q, k = np.round(q), np.round(k)
    check_backward(device, path, q, k, v, mask, layouts=("padded",) * 6 + ("contiguous",))


@pytest.mark.full
@pytest.mark.parametrize("path", ["sm90", "sm80", "portable"])
@pytest.mark.parametrize("keywords", [{}, CAUSAL], ids=["whole", "causal"])
def test_swamped_rows_under_a_scaled_loss(device, path, keywords):
    """Their weights come out as 1, and so large a gradient of the scores would not fit float16."""
    mask = np.zeros((70, 151), np.float32)
    mask[:30] = np.finfo(np.float32).min
    q, k, v = random_qkv(1, 1, 70, 151)
    grad_out = (4000 * np.random.default_rng(3).standard_normal(q.shape)).astype(q.dtype)
    check_backward(
        device, path, q, k, v, mask, grad_out=grad_out, layouts=("padded",) * 6 + ("contiguous",), **keywords
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "mask_dtype", "keywords"),
    [
        ("sm90", np.float16, None, {"softcap": 1.5}),
        ("sm90", np.float16, None, {"scale": -0.2}),
        ("sm90", np.float16, None, {"scale": 0.0}),
        ("sm90", bfloat16, bool, {"softcap": 2.0, "deterministic": True}),
        ("sm90", bfloat16, bfloat16, {"softcap": 2.0}),
        ("sm80", bfloat16, bool, {"softcap": 1.5}),
        ("portable", np.float32, np.float32, {"softcap": 1.5, "scale": -0.3}),
    ],
    ids=str,
)
def test_scales_and_soft_caps(device, path, dtype, mask_dtype, keywords):
    q, k, v = random_qkv(1, 2, 140, 150, 24 if path == "portable" else 128, dtype)
    mask = mask_dtype and random_mask((140, 150), mask_dtype)
    check_backward(device, path, q, k, v, mask, **CAUSAL, **keywords)


@pytest.mark.parametrize(
    ("arch", "path", "dtype", "dims", "deterministic"),
    [
        ("sm90", "sm90", np.float16, (56, 8), False),
        full("sm90", "sm90", np.float16, (40, 8), False),
        full("sm90", "sm90", bfloat16, (112, 112), False),
        full("sm90", "sm90", bfloat16, (16, 80), False),
        full("sm90", "sm90", np.float16, (3, 61), False),
        full("sm90", "sm90", bfloat16, (128, 128), False),
        full("sm90", "sm90", bfloat16, (64, 96), False),
        full("sm90", "sm90", bfloat16, (80, 16), True),
        full("sm80", "sm80", bfloat16, (128, 72), False),
        full("sm90", "sm90", bfloat16, (256, 256), False),
        full("sm90", "sm90", bfloat16, (192, 128), False),
        full("sm90", "sm90", bfloat16, (8, 129), True),
        full("sm90", "sm90", bfloat16, (193, 40), False),
        full("sm80", "sm80", bfloat16, (256, 256), False),
        full("sm80", "sm80", bfloat16, (192, 128), False),
        full("sm90", "portable", np.float16, (260, 8), False),
        full("portable", "portable", np.float32, (8, 70), False),
        full("sm90", "sm80", np.float32, (8, 70), False),
    ],
    ids=str,
)
def test_head_sizes(device, arch, path, dtype, dims, deterministic):
    length = 40 if path == "portable" else 200
    q, k, v = random_qkv(1, 2, length, length + 9, dims[0], dtype, key_heads=1, value_dim=dims[1])
    check_backward(device, path, q, k, v, arch=arch, deterministic=deterministic, **CAUSAL)


@pytest.mark.parametrize(
    ("queries", "keys", "keywords"),
    [
        (200, 200, {"is_causal": True, "window": (70, None)}),
        (20, 150, {"kv_lengths": np.int32([101]), "window": (40, None), **CAUSAL}),
        full(1, 1, {}),
        full(128, 192, {}),
        full(257, 97, {}),
        full(270, 140, CAUSAL),
        full(130, 130, {"window": (0, 0), "scale": -0.1}),
        full(140, 270, {"is_causal": True, "causal_align": "top_left", "deterministic": True}),
    ],
    ids=str,
)
def test_wide_grouped_heads_with_a_soft_cap(device, queries, keys, keywords):
    q, k, v = random_qkv(1, 2, queries, keys, 256, bfloat16, key_heads=1)
    poison_unused(q, k, v, **{name: it for name, it in keywords.items() if name not in ("scale", "deterministic")})
    report, _ = check_backward(device, "sm90", q, k, v, softcap=2.0, **keywords)
    assert not re.search(r"\b(red|atom)\.", report.ptx)


@pytest.mark.full
@pytest.mark.parametrize("keywords", [{}, CAUSAL], ids=["whole", "causal"])
def test_wide_heads_in_sequences_of_different_lengths(device, keywords):
    offsets = offsets_of([0, 129, 31, 64, 1, 70]), offsets_of([5, 48, 150, 0, 49, 96], np.int64)
    q, k, v = random_qkv((), 2, 300, 420, 256, dtype=bfloat16, key_heads=1)
    grad_out = random_array(np.random.default_rng(4), q.shape, q.dtype)
    poison_unused(q, k, v, offsets=offsets, **keywords)
    q[:, -5:] = grad_out[:, -5:] = np.nan  # after the last sequence
    check_backward(device, "sm90", q, k, v, grad_out=grad_out, offsets=offsets, **keywords)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(2, 2, 140, 270), (2, 1, 1, 270)], ids=str)
@pytest.mark.parametrize(("dim", "dtype"), [(256, bool), (256, np.float16), (192, np.float16)])
def test_wide_heads_under_masks(device, dim, dtype, shape):
    q, k, v = random_qkv(2, 2, 140, 270, dim, key_heads=1)
    mask = random_mask(shape, dtype)
    mask[..., 90:192], mask[..., :128, 192:] = (False, True) if dtype is bool else (-np.inf, 0)
    mask[..., 5] = mask[..., 40] = mask[..., 100]
    keywords = {"kv_lengths": np.int32([270, 260]), **CAUSAL}
    poison_unused(q, k, v, mask, **keywords)
    check_backward(device, "sm90", q, k, v, mask, softcap=2.0, **keywords)


@pytest.mark.full
def test_wide_heads_under_a_mask_that_swamps_whole_rows(device):
    mask = np.zeros((140, 151), np.float32)
    mask[:70], mask[:, :20] = -1e9, -1e9
    check_backward(device, "sm90", *random_qkv(1, 1, 140, 151, 256), mask)


@pytest.mark.full
def test_a_block_takes_several_tasks_of_wide_heads(device):
    """The warpgroups' turns carry over from one to the next, also past those that have no step."""
    q, k, v = random_qkv(1, 70, 9, 130, 256, bfloat16)
    report, _ = check_backward(device, "sm90", q, k, v, window=(50, 0), causal_align="bottom_right")
    assert report.launches[-1].blocks < 70 * 3


@pytest.mark.full
@pytest.mark.parametrize("path", ["sm90", "portable"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, path, layout):
    check_backward(device, path, *random_qkv(2, 2, 9, 11, 16), random_mask((9, 11)), layouts=(layout,) * 7)


@pytest.mark.parametrize("batch", [(), (2, 1, 3)], ids=str)
def test_length_before_heads_and_any_batch_axes(device, batch):
    check_backward(device, "sm90", *random_qkv(batch, 4, 20, 30, key_heads=2), layout="bshd")


@pytest.mark.full
def test_expanded_arrays(device):
    """The gradient of a sum is one number, and keys that the batch shares get a gradient for each entry."""
    q, k, v = random_qkv(2, 2, 9, 11)
    k[1], v[1], shared = k[0], v[0], (0, *k.strides[1:])
    layouts = ((0,) * 4, "padded", shared, shared, "padded", "padded")
    report, _ = check_backward(device, "sm90", q, k, v, grad_out=np.ones_like(q), layouts=layouts)
    assert repacks(report) == ["repack grad_out"]


def with_batches(batches, dims=(8, 8), dtype=bfloat16, length=20):
    """q, k and v, each with its own batch axes."""
    sizes = (2, length, length + 9, dims[0], dtype)
    return [random_qkv(it, *sizes, key_heads=1, value_dim=dims[1], seed=at)[at] for at, it in enumerate(batches)]


@on_every_scheme
@pytest.mark.parametrize(
    "batches",
    [((3,), (1,), ()), ((), (2,), (2,)), ((2, 3), (2, 1), (2, 3)), full(((2, 1, 3), (2, 2, 1), (2, 1)))],
    ids=str,
)
@pytest.mark.parametrize("layout", ["bhsd", full("bshd")])
def test_a_broadcast_input_gets_the_sum_of_its_gradients(device, path, deterministic, batches, layout):
    check_backward(device, path, *with_batches(batches), layout=layout, deterministic=deterministic, **CAUSAL)


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "dims", "mask_dtype"),
    [
        ("sm90", np.float16, (3, 61), np.float16),
        ("sm90", bfloat16, (128, 128), None),
        ("sm90", bfloat16, (256, 256), None),
        ("sm80", bfloat16, (256, 256), None),
        ("portable", np.float32, (5, 70), None),
        ("portable", np.float64, (5, 3), None),
    ],
    ids=str,
)
def test_broadcast_inputs_of_any_width_and_type(device, path, dtype, dims, mask_dtype):
    q, k, v = with_batches(((2, 1), (2,), (2,)), dims, dtype, 20 if path == "portable" else 140)
    mask = mask_dtype and random_mask((2, 2, 1, 140, 149), mask_dtype)
    check_backward(device, path, q, k, v, mask, kv_lengths=np.int32([[29, 3], [0, 17]]))


@on_every_scheme
def test_the_entries_gradients_are_added_before_they_are_rounded(device, path, deterministic):
    """They are 257 and -256, and bfloat16 would round the first to 256."""
    q, k, v = np.zeros((2, 1, 2, 8), bfloat16), *np.ones((2, 1, 1, 8), bfloat16)
    grad_out = np.reshape([256, 1, -256, 0], (2, 1, 2, 1)).repeat(8, -1).astype(bfloat16)
    _, (_, _, dv) = check_backward(device, path, q, k, v, grad_out=grad_out, deterministic=deterministic)
    assert (dv == 1).all()


def test_a_sum_with_more_elements_than_a_launch_counts(device, monkeypatch):
    monkeypatch.setattr(broadcast, "MAX_LENGTH", 100)
    report, _ = check_backward(device, "sm90", *with_batches(((5,), (), ())))
    assert purposes(report).count("sum dk where its input is broadcast") == 3


def test_an_input_that_an_empty_batch_shares_gets_zeros(device):
    _, (_, dk, dv) = check_backward(device, "portable", *with_batches(((0,), (1,), ())))
    assert dk.size and not (dk.any() or dv.any())


def test_batch_axes_that_cannot_be_merged(device):
    q, k, v = random_qkv((2, 2, 2), 1, 9, 11)
    lengths = np.int32([[[3, 11]], [[0, 6]]])
    report, _ = check_backward(device, "sm90", q, k, v, kv_lengths=lengths)
    assert purposes(report).count("sum dk and dv") == 2


@on_every_scheme
def test_with_the_forward_pass_s_own_result(device, path, deterministic):
    q, k, v = random_qkv(1, 2, 70, 140)
    grad_out = random_array(np.random.default_rng(2), q.shape, q.dtype)
    _, out, lse = run_attention(device, path, q, k, v, **CAUSAL)
    _, got = run_backward(device, path, (grad_out, q, k, v, out, lse), deterministic=deterministic, **CAUSAL)
    expected, bounds = reference(grad_out, q, k, v, **CAUSAL)[2:]
    assert_gradients(got, expected, [2 * bound for bound in bounds])


def test_the_lse_of_more_keys_gives_a_part_of_the_gradients(device):
    """As when the keys are spread over several devices."""
    q, k, v = random_qkv(1, 1, 30, 90)
    grad_out = random_array(np.random.default_rng(2), q.shape, q.dtype)
    out, lse, expected, bounds = reference(grad_out, q, k, v)
    first, second = (
        run_backward(device, "sm90", (grad_out, q, k[..., part, :], v[..., part, :], out.astype(q.dtype), lse))[1]
        for part in (slice(50), slice(50, None))
    )
    got = [first[0].astype(float) + second[0], *(np.concatenate([first[at], second[at]], -2) for at in (1, 2))]
    assert_gradients(got, expected, [2 * bound for bound in bounds])


@pytest.mark.full
def test_a_deterministic_call_has_no_atomics(device):
    report, _ = check_backward(device, "sm90", *random_qkv(1, 1, 20, 20, dtype=bfloat16), deterministic=True)
    assert purposes(report) == ["sum grad_out * out", "sum dq", "sum dk and dv"]
    assert not re.search(r"\b(red|atom)\.", report.ptx)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_with_nothing_to_attend_to(device, queries, keys):
    _, gradients = check_backward(device, "portable", *random_qkv(2, 2, queries, keys, 8))
    assert not any(x.any() for x in gradients)


@pytest.mark.full
@on_every_scheme
@pytest.mark.parametrize(
    ("mask_dtype", "is_varlen", "has_lengths"),
    [(None, True, True), (bool, False, True), (np.float16, False, False)],
    ids=["sequences", "boolean mask", "float mask"],
)
def test_random_calls(device, path, deterministic, mask_dtype, is_varlen, has_lengths):
    count, longest = (6, 500) if device == "gpu" else {"sm90": (4, 300), "sm80": (2, 200), "portable": (1, 80)}[path]
    for seed in range(count):
        rng = np.random.default_rng([seed, mask_dtype is None, is_varlen, has_lengths])
        arrays, keywords = random_call(rng, np.float16, (1, 64), mask_dtype, is_varlen, has_lengths, None, longest)
        del keywords["return_lse"]
        keywords["scale"] = keywords["scale"] and abs(keywords["scale"])  # a negative one has kernels of its own
        check_backward(device, path, *arrays, deterministic=deterministic, **keywords)


def test_scratch_is_linear_in_the_length(device):
    def scratch(length):
        x, lse = np.empty((1, 2, length, 64), np.float16), np.empty((1, 2, length), np.float32)
        return sum(nbkern.explain(nbkern.attention_backward, x, x, x, x, x, lse, is_causal=True).scratch)

    assert scratch(8192) == 8 * scratch(1024)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"grad_out": np.zeros((2, 2, 3, 8), np.float32)}, TypeError, "grad_out has dtype float32"),
        ({"grad_out": np.zeros((2, 2, 3, 4), np.float16)}, ValueError, r"grad_out has shape .* \(2, 2, 3, 8\)"),
        ({"out": np.zeros((2, 3, 8), np.float16)}, ValueError, "out has shape"),
        ({"lse": np.zeros((2, 2, 3), np.float16)}, TypeError, "lse has dtype float16.* float32"),
        ({"lse": np.zeros((2, 3, 2), np.float32)}, ValueError, "lse has shape"),
        ({"grad_lse": np.zeros((2, 2, 3), np.float16)}, TypeError, "grad_lse has dtype float16.* float32"),
        ({"grad_lse": np.zeros((2, 3), np.float32)}, ValueError, "grad_lse has shape"),
        ({"renormalize": "yes"}, ValueError, "renormalize is 'yes'"),
        ({"deterministic": 1}, ValueError, "deterministic is 1"),
        ({"is_causal": True}, ValueError, "causal_align is None"),
        ({"kv_lengths": [1, 6]}, ValueError, r"kv_lengths\[1\] is 6"),
        ({"score_mod": abs}, TypeError, "score_mod"),
    ],
)
def test_refusals(device, change, error, words):
    q, k, v = random_qkv(2, 2, 3, 5, 8)
    arguments = {"grad_out": q, "q": q, "k": k, "v": v, "out": q, "lse": np.zeros((2, 2, 3), np.float32)}
    with pytest.raises(error, match=words):
        nbkern.attention_backward(**arguments | change)
