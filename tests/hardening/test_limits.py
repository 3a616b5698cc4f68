"""The limits in docs/arrays.md. The operands are broadcast views, which take no memory."""

import time

import numpy as np
import pytest
from support.attention import assert_attention, random_qkv
from support.scaled import e4m3

import nbkern
from nbkern.launch import cache
from nbkern.ops.outer_axes import MOST_REPEATS
from nbkern.plan.arithmetic import MAX_LENGTH

TOO_LONG, LONG = MAX_LENGTH + 1, 2**29


def huge(*shape, dtype=np.float16):
    return np.broadcast_to(np.zeros((), dtype), shape)


def tangled(axes):
    """Makes arrays with so many batch axes of 2, of which every other is broadcast, so that none can be merged."""

    def make(*shape, dtype=np.float16):
        distinct = np.zeros((*(1 + axis % 2 for axis in range(axes)), *shape), dtype)
        return np.broadcast_to(distinct, (2,) * axes + shape)

    return make


def product_calls(left, m, n, k):
    a, weight = left(m, k), huge(n, k)
    return {
        "matmul": lambda: nbkern.matmul(a, weight.T),
        "gemm": lambda: nbkern.gemm(a, weight.T, bias=huge(n)),
        "linear": lambda: nbkern.linear(a, weight, huge(n)),
        "gated_linear": lambda: nbkern.gated_linear(a, weight, weight),
        "gemm_softmax": lambda: nbkern.gemm_softmax(a, weight.T),
        "gemm_layernorm_gemm": lambda: nbkern.gemm_layernorm_gemm(a, weight.T, huge(n), huge(n), huge(n, 8)),
        "mlp": lambda: nbkern.mlp(a, weight, huge(n, n)),
        "scaled_matmul": lambda: nbkern.scaled_matmul(left(m, k, dtype=e4m3), huge(k, n, dtype=e4m3), 1.0, 1.0),
    }


def attention_calls(make, queries, keys, dim):
    q, k, lse = make(1, queries, dim), make(1, keys, dim), make(1, queries, dtype=np.float32)
    return {
        "attention": lambda: nbkern.attention(q, k, k),
        "attention_backward": lambda: nbkern.attention_backward(q, q, k, k, q, lse),
    }


def varlen_calls(sequences, heads):
    x, lse, offsets = huge(8, heads, 8), huge(heads, 8, dtype=np.float32), huge(sequences + 1, dtype=np.int32)
    return {
        "attention_varlen": lambda: nbkern.attention_varlen(x, x, x, offsets, offsets),
        "attention_varlen_backward": lambda: nbkern.attention_varlen_backward(x, x, x, x, x, lse, offsets, offsets),
    }


def deformable_calls(batch=1, queries=1, heads=1, channels=8, levels=1):
    samples, shapes = (batch, queries, heads, levels, 1), np.broadcast_to(1, (levels, 2))
    operands = huge(batch, levels, heads, channels), shapes, huge(*samples, 2), huge(*samples)
    grad_out = huge(batch, queries, heads * channels)
    return {
        "deformable_attention": lambda: nbkern.deformable_attention(*operands),
        "deformable_attention_backward": lambda: nbkern.deformable_attention_backward(grad_out, *operands),
    }


def grouped_calls(rows=8, groups=1, n=8):
    sizes = huge(groups, dtype=np.int32)
    return {"grouped_matmul": lambda: nbkern.grouped_matmul(huge(rows, 8), huge(groups, 8, n), sizes)}


def quantize_calls(*shape):
    return {"quantize": lambda: nbkern.quantize(huge(*shape), e4m3)}


def row_calls(*shape):
    x, table = huge(*shape), huge(shape[-2], 1)
    norms = {name: lambda name=name: getattr(nbkern, name)(x) for name in ("rms_norm", "layer_norm")}
    return norms | {"rope": lambda: nbkern.rope(x, table, table), "sample": lambda: nbkern.sample(x, seed=0)}


def many(*shape, dtype=np.float16):
    return huge(2**15, 2**15, *shape, dtype=dtype)


LENGTH, COUNT, REPEATS, ROW = "1,073,217,536", "2,146,435,072", "4,096 is the most", "134,217,728"
BEYOND = {
    "M": (LENGTH, product_calls(huge, TOO_LONG, 8, 8) | grouped_calls(rows=TOO_LONG) | quantize_calls(TOO_LONG)),
    "N": (LENGTH, product_calls(huge, 8, TOO_LONG, 8) | grouped_calls(n=TOO_LONG)),
    "K": (LENGTH, product_calls(huge, 8, 8, TOO_LONG)),
    "batch": (LENGTH, product_calls(many, 8, 8, 8) | attention_calls(many, 1, 1, 8) | grouped_calls(groups=TOO_LONG)),
    "width": (LENGTH, row_calls(1, TOO_LONG)),
    "rows": (LENGTH, row_calls(LONG, LONG, 8)),
    "queries": (LENGTH, attention_calls(huge, TOO_LONG, 8, 8) | deformable_calls(queries=TOO_LONG)),
    "keys": (LENGTH, attention_calls(huge, 8, TOO_LONG, 8)),
    "dim": (LENGTH, attention_calls(huge, 8, 8, TOO_LONG)),
    "sequences": (LENGTH, varlen_calls(LONG, 2)),
    "attention's tiles": (LENGTH, attention_calls(huge, LONG, 8, LONG)),
    "tiles": (COUNT, product_calls(huge, LONG, LONG, 8) | grouped_calls(LONG, n=LONG) | quantize_calls(LONG, LONG)),
    "samples": (COUNT, deformable_calls(batch=2**22, queries=2**22)),
    "channels": (ROW, deformable_calls(heads=2, channels=2**26 + 1)),
    "levels": (ROW, deformable_calls(levels=2**26 + 1)),
    "repeats": (REPEATS, product_calls(tangled(24), 8, 8, 8) | attention_calls(tangled(24), 1, 1, 8)),
}


class Planned(Exception):
    pass


@pytest.fixture
def stops_at_the_compiler(monkeypatch):
    def stop(*_):
        raise Planned

    monkeypatch.setattr(cache, "get_image", stop)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("what", "name"), [(what, name) for what, (_, calls) in BEYOND.items() for name in calls])
def test_a_call_beyond_a_limit_is_refused_at_once(device, stops_at_the_compiler, what, name):
    limit, calls = BEYOND[what]
    start = time.thread_time()
    with pytest.raises(ValueError, match=limit):
        calls[name]()
    assert time.thread_time() - start < 1


@pytest.mark.parametrize(
    ("kept", "call"), [(3, lambda x: nbkern.matmul(x, x)), (2, lambda x: nbkern.attention(x, x, x))]
)
def test_the_most_repeats_are_planned_and_more_are_not(device, stops_at_the_compiler, kept, call):
    matrix = (8, 8) if kept == 3 else (1, 1, 8)
    axes = kept + MOST_REPEATS.bit_length() - 1
    with pytest.raises(Planned):
        nbkern.explain(call, tangled(axes)(*matrix))
    with pytest.raises(ValueError, match="8,192 times"):
        nbkern.explain(call, tangled(axes + 1)(*matrix))


@pytest.mark.parametrize("name", [*product_calls(huge, 1, 1, 1), *attention_calls(huge, 1, 1, 1), "quantize"])
def test_as_many_axes_as_numpy_allows_are_planned(device, stops_at_the_compiler, name):
    def deep(*shape, dtype=np.float16):
        return huge(*(1,) * (62 - (shape[0] == 1)), *shape, dtype=dtype)

    calls = product_calls(deep, 8, 8, 8) | attention_calls(deep, 8, 8, 8) | quantize_calls(*(1,) * 63, 8)
    with pytest.raises(Planned):
        nbkern.explain(calls[name])


def test_attention_with_as_many_axes_as_numpy_allows(device):
    qkv = random_qkv(2, 1, 12, 12)
    out = nbkern.attention(*(x.reshape(2, *(1,) * 60, *x.shape[1:]) for x in qkv))
    assert out.ndim == 64
    assert_attention(out.reshape(qkv[0].shape), None, *qkv)
