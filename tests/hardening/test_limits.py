"""The limits in docs/arrays.md. The operands are broadcast views, which take no memory."""

import inspect
import time
from functools import partial

import numpy as np
import pytest
from support import training
from support.attention import assert_attention, random_qkv
from support.dry_runs import phantom
from support.scaled import e4m3
from support.user_functions import blended

import nbkern
from nbkern.launch import cache
from nbkern.ops.outer_axes import MOST_REPEATS
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import int32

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


def matrix_calls(m, n, k):
    """Those that take no batch of `a` with one `b`, or fold it into the rows."""
    a, weight, picks, rows = huge(m, k), huge(n, k), huge(m, 1, dtype=np.int32), huge(m, dtype=np.float32)
    experts = picks, huge(m, 1), huge(2, n, k), huge(2, n, k), huge(2, k, n)
    return {
        "einsum": lambda: nbkern.einsum("mk,nk->mn", a, weight),
        "tensordot": lambda: nbkern.tensordot(a, weight.T, 1),
        "matmul_each": lambda: nbkern.matmul_each([huge(8, 8), a], [huge(8, 8), weight.T]),
        "gemm_topk": lambda: nbkern.gemm_topk(a, weight.T, 2),
        "linear_backward": lambda: nbkern.linear_backward(huge(m, n), a, weight),
        "mixture_of_experts": lambda: nbkern.mixture_of_experts(a, *experts),
        "linear_cross_entropy": lambda: training.summed_loss(a, weight, picks[:, 0]),
        "linear_cross_entropy_backward": lambda: training.loss_gradients(a, weight, picks[:, 0], rows, rows, rows),
        "hidden layer": lambda: training.around_gate(a, huge(m, n), weight, weight),
    }


def conv_calls(images=1, channels=8, length=4, taps=1, stride=1):
    calls = {}
    for rank in (1, 2, 3):
        x, weight = (
            huge(first, channels, *[1] * (rank - 1), last) for first, last in ((images, length), (channels, taps))
        )
        for name in (f"conv_transpose{rank}d", f"conv{rank}d"):
            calls[name] = partial(getattr(nbkern, name), x, weight, stride=stride)
    grad = huge(*x.shape[:-1], (length - taps) // stride + 1)
    return calls | {"conv_backward": partial(nbkern.conv_backward, grad, x, weight, stride=stride)}


def cache_calls(pages=2, page_size=8, in_table=2, batch=1, new=1):
    pool, x, angles = phantom(pages, 1, page_size, 8), phantom(batch, 1, new, 8), phantom(8, 4)
    pools = pool, phantom(*pool.shape)
    lengths, paged = phantom(batch, dtype=int32), {"page_table": phantom(batch, in_table, dtype=int32)}
    return {
        "paged attention": lambda: nbkern.attention(x, *pools, kv_lengths=lengths, **paged),
        "append_kv": lambda: nbkern.append_kv(*pools, x, x, lengths, **paged),
        "rope_and_append": lambda: nbkern.rope_and_append(*pools, x, x, x, angles, angles, lengths, **paged),
    }


def packing_calls(rows, terms, *batch):
    def array(dtype, *shape):
        return huge(*batch, *shape, dtype=dtype)

    floats, words, codes = (partial(array, it) for it in (np.float16, np.int32, np.uint8))
    of_columns, pack = (words(1, rows // 8), floats(1, rows)), nbkern.PackedWeight
    return {
        "pack_weight": partial(nbkern.pack_weight, floats(rows, terms), "int4"),
        "pack_weight, sparse": partial(nbkern.pack_weight, floats(rows, terms), "2:4"),
        "from_codes": partial(pack.from_codes, codes(rows, terms), floats(rows, 1), format="int4"),
        "from_gptq": partial(pack.from_gptq, words(terms // 8, rows), *of_columns, version=2),
        "from_awq": partial(pack.from_awq, words(terms, rows // 8), *of_columns),
        "from_compressed_tensors": partial(
            pack.from_compressed_tensors, words(rows, terms // 8), floats(rows, 1), [rows, terms]
        ),
        "from_mxfp4": partial(pack.from_mxfp4, codes(rows, terms // 32, 16), codes(rows, terms // 32)),
    }


def arithmetic_calls(*shape):
    x = phantom(*shape)
    return {
        "empty": lambda: nbkern.empty(shape),
        "zeros": lambda: nbkern.zeros(shape),
        "elementwise": lambda: blended(x=huge(*shape), y=1.0, share=0.5),
        "operator": lambda: x + 1,
        "astype": lambda: x.astype(np.float32),
        "fill": lambda: x.__setitem__(..., 1),
        "concatenate": lambda: np.concatenate([x, x]),
        "take": lambda: x[:1][phantom(shape[0], dtype=int32)],
        "sum": x.sum,
    }


def attention_calls(make, queries, keys, dim):
    q, k, lse = make(1, queries, dim), make(1, keys, dim), make(1, queries, dtype=np.float32)
    return {
        "attention": lambda: nbkern.attention(q, k, k),
        "dropout": lambda: nbkern.attention(q, k, k, dropout_p=0.1, seed=0),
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
    norms["norm_backward"] = lambda: training.rms_norm_gradients(x, x, huge(shape[-1]))
    return norms | {"rope": lambda: nbkern.rope(x, table, table), "sample": lambda: nbkern.sample(x, seed=0)}


def many(*shape, dtype=np.float16):
    return huge(2**15, 2**15, *shape, dtype=dtype)


LENGTH, COUNT, REPEATS, ROW = "1,073,217,536", "2,146,435,072", "4,096 is the most", "134,217,728"
PACKED, ELEMENTS = "67,076,096", "1,099,511,627,776"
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
    "M of a matrix": (LENGTH, matrix_calls(TOO_LONG, 8, 8)),
    "N of a matrix": (f"{LENGTH}|{ROW}", matrix_calls(8, TOO_LONG, 8)),
    "K of a matrix": (f"{LENGTH}|{ROW}", matrix_calls(8, 8, TOO_LONG)),
    "pixels": (LENGTH, conv_calls(images=2**16, length=2**16)),
    "filter": (LENGTH, conv_calls(channels=2**16, length=2**16, taps=2**16)),
    "subgrids": ("4,096", {"conv_transpose1d": conv_calls(length=5000, taps=7500, stride=5000)["conv_transpose1d"]}),
    "pages": (LENGTH, cache_calls(pages=TOO_LONG)),
    "a table's slots": (LENGTH, cache_calls(page_size=2**16, in_table=2**16)),
    "new keys": (LENGTH, cache_calls(batch=2**16, new=2**16, in_table=2**13)),
    "packed rows": (PACKED, packing_calls(TOO_LONG // 16 + 32, 32)),
    "packed terms": (PACKED, packing_calls(8, TOO_LONG // 16 + 32)),
    "packed weights": (ELEMENTS, packing_calls(2**25, 2**25)),
    "packed matrices": (REPEATS, packing_calls(8, 32, 2**10, 2**10)),
    "elements": (ELEMENTS, arithmetic_calls(2**21, 2**20)),
    "repeats": (REPEATS, product_calls(tangled(24), 8, 8, 8) | attention_calls(tangled(24), 1, 1, 8)),
}


class Planned(Exception):
    pass


@pytest.fixture
def stops_at_the_compiler(monkeypatch):
    def stop(*_):
        raise Planned

    monkeypatch.setattr(cache, "get_image", stop)


def test_every_operation_has_a_limit_here():
    public = {name: it for name in nbkern.__all__ if inspect.isfunction(it := getattr(nbkern, name))}
    wanted = {name for name, it in public.items() if "stream" in inspect.signature(it).parameters}
    wanted |= {"pack_weight", "elementwise", *(name for name in dir(nbkern.PackedWeight) if name.startswith("from_"))}
    assert not wanted - {name for _, calls in BEYOND.values() for name in calls}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("what", "name"), [(what, name) for what, (_, calls) in BEYOND.items() for name in calls])
def test_a_call_beyond_a_limit_is_refused_at_once(stops_at_the_compiler, what, name):
    limit, calls = BEYOND[what]
    start = time.thread_time()
    with nbkern.options(device="emulator"), pytest.raises(ValueError, match=limit):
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
