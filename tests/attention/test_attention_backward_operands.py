"""The gradients of a `score_mod`'s operands, and tables by distance. The default tests share one function's kernels."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.arrays import Guarded
from support.attention import check_attention, offsets_of, on_every_path_if_full, random_mask, random_qkv, repacks
from support.attention_backward import check_backward
from support.cards import unfilled
from support.marks import full
from support.user_functions import relative

import nbkern

END = {"causal_align": "bottom_right"}


def with_relative(batch, heads, table_shape, dtype=np.float32, layout="padded"):
    """The keywords for `check_backward`, with all the operands learned."""
    rng = np.random.default_rng(2)
    shapes = {"table": table_shape, "slope": (heads,), "share": batch, "gain": ()}
    arrays = {name: np.asarray(rng.uniform(0.5, 1.5, shape)).astype(dtype) for name, shape in shapes.items()}
    reach, numbers = table_shape[-1] // 2, np.arange(arrays["table"].size).reshape(table_shape)
    numbers = np.broadcast_to(numbers, (*batch, heads, table_shape[-1])).reshape(-1, heads, table_shape[-1])
    indices = (
        lambda b, h, i, j: numbers[b, h, reach + np.clip(j - i, -reach, reach)],
        lambda b, h, i, j: h,
        lambda b, h, i, j: b,
        lambda b, h, i, j: 0,
    )

    def formula(score, batch, head, i, j, table, slope, share, gain):
        return gain * score + share * table - slope * abs(j - i) / 64

    there = arrays | {"table": Guarded.holding(arrays["table"], layout).array}
    learned = list(zip(arrays.values(), indices, strict=True))
    return {
        "score_mod": relative(**there),
        "formula": formula,
        "learned": learned,
        "return_grad_operands": list(arrays),
    }


def for_forward(score_mod, formula, learned, **_):
    def whole(score, *at):
        return formula(score, *at, *(array.astype(np.float64).ravel()[index(*at)] for array, index in learned))

    return {"score_mod": score_mod, "formula": whole}


@on_every_path_if_full
@pytest.mark.parametrize("layout", ["padded", full("stepped")])
def test_a_table_in_the_forward_pass(device, path, layout):
    mod = for_forward(**with_relative((2,), 4, (4, 21), layout=layout))
    report, *_ = check_attention(device, path, *random_qkv(2, 4, 19, 45, key_heads=2), **END, **mod)
    assert bool(repacks(report)) == (layout == "stepped"), report


@on_every_path_if_full
@pytest.mark.parametrize("table_shape", [(2, 21), full((2, 1, 401)), full((1,))], ids=str)
def test_every_role(device, path, table_shape):
    """Whole blocks lie beyond the short table's ends, and no pair reaches those of the long one."""
    qkv = random_qkv(2, 2, *((140, 150) if path == "sm90" else (20, 70)), key_heads=1)
    report, got = check_backward(device, path, *qkv, **END, **with_relative((2,), 2, table_shape))
    assert not report.config.sums_dq_atomically and all(it.dtype == np.float32 for it in got[3:])
    assert table_shape[-1] < 401 or not (got[3][..., :51].any() or got[3][..., -50:].any())


def test_sequences(device):
    offsets = offsets_of([20, 0, 5, 40]), offsets_of([33, 4, 0, 70])
    qkv = random_qkv((), 2, 70, 110, key_heads=1)
    check_backward(device, "sm90", *qkv, offsets=offsets, is_causal=True, **END, **with_relative((4,), 2, (4, 2, 9)))


@pytest.mark.full
def test_batch_axes_that_take_several_launches(device):
    q, k, v = (random_qkv(batch, 1, 6, 6, seed=at)[at] for at, batch in enumerate(((3, 2, 3), (3, 1, 3), (2, 1))))
    check_backward(device, "sm90", q, k, v, **with_relative((3, 2, 3), 1, (2, 1, 1, 5)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "dtype", "dim", "of_operands"),
    [
        ("sm90", bfloat16, 256, bfloat16),
        ("sm80", np.float32, 32, np.float64),
        ("portable", np.float32, 130, np.float16),
        ("portable", np.float64, 40, np.float64),
    ],
)
def test_beside_all_else(device, path, dtype, dim, of_operands):
    (q, k, v), mask = random_qkv(1, 2, 20, 71, dim, dtype), random_mask((2, 20, 71), np.float32)
    keywords = {"softcap": 1.5, "dropout_p": 0.3, "seed": 4, "sinks": np.float32([2.5, -1]), **END}
    keywords |= {"return_grad_sinks": True, "return_grad_mask": True, **with_relative((1,), 2, (2, 31), of_operands)}
    _, got = check_backward(device, path, q, k, v, mask, **keywords)
    assert all(it.dtype == of_operands for it in got[5:])


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "size"), [(np.float32, 1e-30), (np.float32, 1e30), (np.float64, 1e-290), (np.float64, 1e290)]
)
def test_the_sums_have_the_whole_range(device, dtype, size):
    """A power of two changes no bit but the exponents."""
    (q, k, v), mod = random_qkv(1, 1, 9, 9, 8, dtype), with_relative((1,), 1, (7,), dtype)
    factor, given = 2.0 ** round(np.log2(size)), {name: mod[name] for name in ("score_mod", "return_grad_operands")}
    with nbkern.options(arch="portable"):
        out, lse = nbkern.attention(q, k, v, score_mod=mod["score_mod"], return_lse=True)
        usual, scaled = (nbkern.attention_backward(q * by, q, k, v, out, lse, **given)[3:] for by in (1, factor))
    for one, other in zip(usual, scaled, strict=True):
        np.testing.assert_allclose(nbkern.to_host(other) / factor, nbkern.to_host(one), rtol=8 * np.finfo(dtype).eps)


@pytest.mark.full
def test_the_bits_repeat_in_any_order_of_the_blocks_and_nan_is_not_lost(device):
    (q, k, v), mod = random_qkv(2, 2, 40, 40), with_relative((2,), 2, (2, 21))
    given = {name: mod[name] for name in ("score_mod", "return_grad_operands")}
    out, lse = nbkern.attention(q, k, v, score_mod=mod["score_mod"], return_lse=True)

    def gradients(grad_out, **options):
        with nbkern.options(**options):
            return list(map(nbkern.to_host, nbkern.attention_backward(grad_out, q, k, v, out, lse, **given)[3:]))

    first, spoilt = gradients(q), q.copy()
    assert all(map(np.array_equal, first, gradients(q, sms=1)))
    spoilt[0, 1, 3] = np.inf
    slope = gradients(spoilt)[1]
    assert slope[0] == first[1][0] and np.isnan(slope[1])


def test_no_key_gives_zeros(device):
    (q, k, v), mod = random_qkv(1, 2, 3, 0), with_relative((1,), 2, (5,))["score_mod"]
    lse = np.full((1, 2, 3), -np.inf, np.float32)
    got = nbkern.attention_backward(q, q, k, v, q, lse, score_mod=mod, return_grad_operands=["table"], **END)[3]
    assert np.array_equal(nbkern.to_host(got), np.zeros(5))


def test_scratch_does_not_grow_with_the_scores(device):
    x, lse, mod = (
        unfilled((1, 1, 8192, 64), np.float16),
        unfilled((1, 1, 8192), np.float32),
        with_relative((1,), 1, (16383,)),
    )
    keywords = {name: mod[name] for name in ("score_mod", "return_grad_operands")}
    with nbkern.options(sms=1, memory_limit=x.shape[2] ** 2 // 4):
        report = nbkern.explain(nbkern.attention_backward, x, x, x, x, x, lse, **keywords)
    assert sum(report.scratch) < 300 * 16383


@pytest.mark.parametrize(
    ("names", "change", "error", "message"),
    [
        ("table", {}, TypeError, "tuple or list of distinct names"),
        (["table", "table"], {}, TypeError, "distinct names"),
        (["bias"], {}, ValueError, "'bias', so score_mod must be given, and have"),
        (["table"], None, ValueError, "score_mod must be given"),
        (["gain"], {}, TypeError, "'gain', so that must be an array of floats"),
        (["table"], {"table": np.ones(3, np.int32)}, TypeError, "array of floats"),
        ([], {"table": np.ones(4, np.float32)}, ValueError, r"table has shape \(4,\).*2n \+ 1"),
        ([], {"table": np.ones((3, 3), np.float32)}, ValueError, r"broadcast to \(1, 2\)"),
    ],
)
def test_refusals(device, names, change, error, message):
    q, operands = random_qkv(1, 2, 3, 3)[0], {"table": np.ones(3, np.float32), "slope": 1.0, "share": 1.0, "gain": 1.0}
    mod, lse = None if change is None else relative(**operands | change), np.zeros((1, 2, 3), np.float32)
    with pytest.raises(error, match=message):
        nbkern.attention_backward(q, q, q, q, q, lse, score_mod=mod, return_grad_operands=names)
