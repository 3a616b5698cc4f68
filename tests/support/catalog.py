"""Small calls that between them reach every operation and kernel, each with its check against float64.

A kind fixes what chooses kernels, so that its calls of any size share them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import numpy as np

import nbkern
from nbkern import GemmConfig
from nbkern.ops import arrays
from nbkern.ops.experts.training import experts_backward, experts_forward
from nbkern.ops.gemm.grouped.gathering import add_rows
from nbkern.ops.gemm.grouped.terms import grouped_outer
from support import attention_backward, conv, deformable, packed, rowwise, scaled, steps, topk, training
from support.attention import assert_attention, offsets_of, random_mask, random_qkv
from support.caches import in_pages, turned
from support.checking import assert_linear_gradients, assert_product, bfloat16, random_array
from support.contractions import assert_contraction, contracted
from support.experts import assert_experts, assert_gradients, kept_and_gradients, random_layer
from support.fusion import (
    AMPERE,
    COOPERATIVE,
    DOUBLE,
    HOPPER,
    HOPPER_DOUBLE,
    PING_PONG,
    PORTABLE,
    SLICED,
    SWAPPED,
    TF32,
    Way,
)
from support.fusion_functions import OPERATIONS
from support.mlp import mlp_call
from support.products import multiplied_each
from support.quantize import assert_quantized, spread_values
from support.replay import Recipe
from support.scaled import e4m3, e5m2
from support.user_functions import blended, with_function

_FEW_SMS = 4  # so that each block takes several tiles
_OWN_FUNCTIONS = {
    "epilogue": ("epilogue", "scaled_relu", ("shift", "gain", "skip", "floor")),
    "reductions": ("epilogue", "with_statistics", ("shift", "gain", "skip", "floor")),
    "prologue": ("prologue", "perturbed", ("mean", "gain", "noise", "pull")),
}


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    check: Callable  # takes the results, as NumPy arrays

    @property
    def repeats_its_bits(self):
        """The others add with atomics."""
        function, keywords = self.recipe.function, self.recipe.keywords
        return keywords.get("deterministic", function is not nbkern.deformable_attention_backward)


def _case(function, keywords, check, layouts=None, **options):
    return Case(Recipe("", function, keywords, {"sms": _FEW_SMS} | options, layouts or {}), check)


def _seed(rng):
    return int(rng.integers(2**31))


def _near(rng, sizes):
    """The first may be odd. The others stay multiples of 16, so that rows on the host are aligned too."""
    first, *others = (int(size * rng.uniform(0.75, 1.25)) for size in sizes)
    return max(first, 1), *(size // 16 * 16 + 16 for size in others)


def _product(rng, way, batch=(), layouts=None, **options):
    m, n, k = _near(rng, way.sizes)
    a, b = random_array(rng, (*batch, m, k), way.dtype), random_array(rng, (k, n), way.dtype)
    keywords = {"a": a, "b": b, "config": way.config, "tf32": way.tf32}
    check = partial(assert_product, a=a, b=b, tf32=way.tf32)
    return _case(nbkern.matmul, keywords, check, layouts, arch=way.path, **options)


def _each(rng, dtype):
    drawn = (_near(rng, sizes) for sizes in ((140, 72, 40), (20, 140, 100)))
    a, b, c, d = (random_array(rng, shape, dtype) for m, n, k in drawn for shape in ((m, k), (k, n)))

    def check(first, second):
        assert_product(first, a, b)
        assert_product(second, c, d)

    return _case(multiplied_each, {"a": a, "b": b, "c": c, "d": d}, check, {"d": "stepped"})


def _einsum(rng, subscripts, layouts=None):
    lengths = dict(zip("mnk", _near(rng, (70, 64, 32)), strict=True)) | {"h": 2, "s": 3, "d": 64, "e": 8}
    terms = subscripts.partition("->")[0].split(",")
    operands = [random_array(rng, [lengths[letter] for letter in term], bfloat16) for term in terms]
    check = partial(assert_contraction, subscripts=subscripts, operands=operands, roundings=len(operands) - 2)
    keywords = dict(zip("abc", operands, strict=False)) | {"subscripts": subscripts, "config": HOPPER.config}
    return _case(contracted, keywords, check, layouts, arch="sm90")


def _tensordot(rng):
    m, n, k = _near(rng, (70, 64, 32))
    a, b = (random_array(rng, shape, bfloat16) for shape in ((m, 3, k), (k, 3, n)))
    check = partial(assert_contraction, subscripts="msk,ksn->mn", operands=(a, b))
    keywords = {"a": a, "b": b, "axes": ((1, 2), (1, 0)), "config": HOPPER.config}
    return _case(nbkern.tensordot, keywords, check, arch="sm90")


def _fused(rng, name, way, **options):
    call = OPERATIONS[name](_near(rng, way.sizes), way.dtype, seed=_seed(rng))
    function = partial(with_function, "matmul", *_OWN_FUNCTIONS[name]) if name in _OWN_FUNCTIONS else call.function
    keywords = call.operands | {"config": way.config}
    return _case(function, keywords, lambda *results: call.assert_gives(results), arch=way.path, **options)


def _linear_backward(rng, way):
    rows, outputs, inputs = _near(rng, way.sizes)
    arrays = [random_array(rng, it, way.dtype) for it in ((rows, outputs), (rows, inputs), (outputs, inputs))]
    keywords = dict(zip(("grad_out", "x", "weight"), arrays, strict=True), config=way.config)
    return _case(nbkern.linear_backward, keywords, partial(assert_linear_gradients, arrays=arrays), arch=way.path)


def _mlp(rng, path, widths):
    """Less 0 or 8, each width takes the same kernel."""
    call = mlp_call(_near(rng, (1300,)), [width - 8 * int(rng.integers(2)) for width in widths], seed=_seed(rng))
    return _case(nbkern.mlp, call.operands, call.assert_gives, arch=path)


def _convolution(rng, path, layer, dtype=np.float16, config=conv.HOPPER, is_backward=False):
    layer = replace(layer, size=tuple(size + int(rng.integers(3)) for size in layer.size))
    x, weight, grad = layer.drawn(dtype, _seed(rng))
    operands, formula = (
        ((grad, x, weight), layer.gradients) if is_backward else ((x, weight), lambda *it: [layer.forward(*it)])
    )

    def check(*results):
        for got, *bounds in zip(results, formula(*operands), formula(*map(abs, operands)), strict=True):
            conv.assert_close(got, *bounds, max(weight.size, grad.size))

    keywords = {"x": x, "weight": weight, "config": config, **layer.keywords} | (
        {"grad_out": grad} if is_backward else {}
    )
    layouts = {"x": conv.channels_last(x.shape, dtype)} if layer.groups > 1 and not is_backward else None
    return _case(nbkern.conv_backward if is_backward else layer.function, keywords, check, layouts, arch=path)


def _attention(rng, path, sizes=(230, 240), dim=64, dtype=np.float16, heads=(2, 1), extra=None, **keywords):
    """`extra` is "mask", "biases", "score_mod", "learned" or "varlen". With `deterministic`, it goes backward."""
    (queries, keys), is_varlen = _near(rng, sizes), extra == "varlen"
    q, k, v = random_qkv((), heads[0], queries, keys, dim, dtype, key_heads=heads[1], seed=_seed(rng))
    operation = "attention" + "_varlen" * is_varlen + "_backward" * ("deterministic" in keywords)
    given, function, meant = {}, getattr(nbkern, operation), {}
    if "dropout_p" in keywords:  # in an array, so that a graph may hold it
        keywords["seed"] = np.array([_seed(rng)])
    if extra == "mask":
        given["attn_mask"] = meant["attn_mask"] = random_mask((queries, keys), seed=_seed(rng))
    elif extra == "biases":
        meant["attn_mask"] = random_mask((queries, keys), dtype, _seed(rng))
        meant |= {
            "sinks": random_array(rng, heads[:1], np.float32),
            "return_grad_mask": True,
            "return_grad_sinks": True,
        }
        given |= meant
    elif extra == "score_mod":
        given["slope"] = slope = rng.uniform(0, 0.02, heads[0]).astype(np.float32)
        function = partial(with_function, operation, "score_mod", "sloped", ["slope"])
        meant["formula"] = lambda scores, batch, head, i, j: scores + slope[head] * (j - i)
    elif extra == "learned":
        table, slope = (random_array(rng, shape, np.float32) for shape in ((41,), heads[:1]))
        given |= {"table": table, "slope": slope, "share": 1.0, "gain": 1.0, "return_grad_operands": ("table", "slope")}
        function = partial(with_function, operation, "score_mod", "relative", ["table", "slope", "share", "gain"])
        meant["learned"] = (table, lambda b, h, i, j: np.clip(j - i + 20, 0, 40)), (slope, lambda b, h, i, j: h)
        meant["formula"] = lambda scores, b, h, i, j, table, slope: scores + table - slope * abs(j - i) / 64
    elif is_varlen:
        meant["offsets"] = [offsets_of(rng.multinomial(total, (0.6, 0, 0.1, 0.3))) for total in (queries, keys)]
        given = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), meant["offsets"], strict=True))

    def swap(x):
        return x.swapaxes(0, 1) if is_varlen else x

    given |= {"q": swap(q), "k": swap(k), "v": swap(v), "causal_align": "bottom_right", **keywords}
    meant |= {"causal_align": "bottom_right", **keywords}
    meant.pop("renormalize", None)
    if "deterministic" not in keywords:

        def check(out, lse):
            assert_attention(swap(out), lse, q, k, v, **meant)

        return _case(function, given | {"return_lse": True}, check, arch=path)

    grad_out = random_array(rng, q.shape, dtype)
    out, lse, expected, bounds = attention_backward.reference(grad_out, q, k, v, **meant)
    given |= {"grad_out": swap(grad_out), "out": swap(out.astype(dtype)), "lse": lse}

    def check_gradients(*gradients):
        attention_backward.assert_gradients(map(swap, gradients), expected, bounds)

    return _case(function, given, check_gradients, arch=path)


def _cached(rng, path, dim=64, cache_dtype=bfloat16, keys=1200, queries=1):
    """One long sequence and two short ones, on pages. The table has room for many more, so they are balanced."""
    q, k, v = random_qkv(3, 2, queries, keys, dim, bfloat16, key_heads=1, value_dim=min(dim, 512), seed=_seed(rng))
    k, v, lengths = k.astype(cache_dtype), v.astype(cache_dtype), rng.integers(0, (30, keys, 30), dtype=np.int32)
    *pools, table = in_pages(rng, k, v, lengths, 16)
    table = np.pad(table, ((0, 0), (0, 5000)), constant_values=-1)
    meant = {"kv_lengths": lengths, "sinks": rng.standard_normal(2).astype(np.float32)}
    given = {"q": q, "k": pools[0], "v": pools[1], "page_table": table, "return_lse": True, **meant}
    return _case(nbkern.attention, given, lambda *got: assert_attention(*got, q, k, v, **meant), arch=path)


def _append(rng):
    length = int(rng.integers(3, 30))
    k, v = (random_array(rng, (1, 2, length, 16), bfloat16) for _ in range(2))
    *pools, table = in_pages(rng, k, v, [length], 8)

    def check(*got):
        np.testing.assert_array_equal(np.array(got, np.float32), np.nan_to_num(np.array(pools, np.float32)))

    given = {"k": k, "v": v, "kv_lengths": np.array([length]), "page_table": table, "shape": pools[0].shape}
    return _case(steps.appended_to_zeros, given, check)


def _rope_and_append(rng):
    length = int(rng.integers(3, 30))
    q, k = (random_array(rng, (length, heads, 16), np.float32) for heads in (4, 2))
    cos, sin = rng.uniform(-1, 1, (2, length, 8)).astype(np.float32)

    def check(*got):
        for made, x in zip(got, (q, k), strict=True):
            np.testing.assert_allclose(made, turned(x, cos, sin), atol=1e-5)

    return _case(steps.turned_into_zeros, {"q": q, "k": k, "cos": cos, "sin": sin}, check)


def _norm_gradients(rng, centers, sizes):
    grad, x, passing = random_array(rng, (3, *_near(rng, sizes)), np.float32)
    weight = random_array(rng, x.shape[1:], np.float32)

    def check(grad_x, grad_weight, grad_bias):
        def centered(it):
            return it - centers * it.mean(1, np.float64, keepdims=True)

        scale = (np.square(centered(x)).mean(1, keepdims=True) + 1e-6) ** -0.5
        normal, pull = centered(x) * scale, centered(grad * weight)
        meant = (pull - normal * (pull * normal).mean(1, keepdims=True)) * scale + centers * passing
        np.testing.assert_allclose(grad_x, meant, atol=1e-4)
        np.testing.assert_allclose(grad_weight, (grad * normal).sum(0), atol=1e-3)
        np.testing.assert_allclose(grad_bias, grad.sum(0, np.float64) if centers else [], atol=1e-3)

    given = {"grad": grad, "x": x, "weight": weight}
    if centers:
        return _case(training.layer_norm_gradients, given | {"passing": passing}, check)
    return _case(training.rms_norm_gradients, given, check)


def _roughly(*meant):
    """Within a few of bfloat16's roundings of each result's largest element."""

    def check(*results):
        for got, right in zip(results, meant, strict=True):
            np.testing.assert_allclose(np.float64(got), right, atol=2**-6 * np.abs(right).max(), equal_nan=False)

    return check


def _hidden_layer(rng, function):
    rows, width, inputs = _near(rng, (70, 64, 40))
    shapes = {"x": (rows, inputs), "grad": (rows, width), "gate_weight": (width, inputs), "up_weight": (width, inputs)}
    given = {name: (rng.standard_normal(shape) / 2).astype(bfloat16) for name, shape in shapes.items()}
    return _case(function, given, _roughly(*training.hidden_reference(function, *map(np.float64, given.values()))))


def _logits(rng):
    """With their operands, and each row's largest and the inverse of its sum of exponentials."""
    x, weight = (
        (random_array(rng, (rows, 64), np.float32) / 4).astype(bfloat16) for rows in (int(rng.integers(40, 90)), 200)
    )
    logits = x.astype(np.float64) @ weight.astype(np.float64).T
    return x, weight, logits, logits.max(1), 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)


def _loss_of_shard(rng):
    x, weight, logits, tops, inverses = _logits(rng)
    targets = rng.integers(600, size=len(x))
    expected = np.pad(logits, ((0, 0), (200, 200)))[range(len(x)), targets]
    given = {"x": x, "weight": weight, "targets": targets}
    return _case(training.statistics_of_shard, given, _roughly(expected, tops, inverses))


def _loss(rng, is_backward):
    x, weight, logits, tops, inverses = _logits(rng)
    targets = rng.integers(200, size=len(x))
    slopes = np.exp(logits - tops[:, None]) * inverses[:, None] - np.eye(200)[targets]
    given, meant = (
        {"x": x, "weight": weight, "targets": targets},
        [(tops - np.log(inverses) - logits[range(len(x)), targets]).sum()],
    )
    if is_backward:
        given |= {
            "tops": tops.astype(np.float32),
            "inverses": inverses.astype(np.float32),
            "grad": np.ones(len(x), np.float32),
        }
        meant = slopes @ weight.astype(np.float64), slopes.T @ x.astype(np.float64)
        return _case(training.loss_gradients, given, lambda *got: _roughly(*meant)(*got[:2]))
    return _case(training.summed_loss, given, _roughly(*meant, tops, inverses))


def _experts(rng, dtype, function=nbkern.mixture_of_experts):
    arrays = random_layer(int(rng.integers(20, 40)), 2, 4, (64, 96, 72), dtype, _seed(rng))
    names = "x", "experts", "shares", "gate_weight", "up_weight", "down_weight"
    return _case(function, dict(zip(names, arrays, strict=True)), lambda y, *_: assert_experts(y, *arrays))


def _experts_backward(rng):
    layer = _experts(rng, bfloat16).recipe.keywords
    grad = random_array(rng, (len(layer["x"]), 72), bfloat16)
    kept, expected = kept_and_gradients(grad, *layer.values())
    given = {"grad": grad, **dict(zip(("hidden", "by_pick", "order"), kept, strict=True)), **layer}
    return _case(experts_backward, given, lambda *got: assert_gradients(got, expected, bfloat16))


def _deformable(rng, way, ragged=False):
    sizes = {"queries": int(rng.integers(20, 90)), "local": 0.7, "seed": _seed(rng)}
    if ragged:
        whole = deformable.Ragged(tuple(map(int, rng.choice(7, len(deformable.LEVELS), replace=False))), **sizes)
        problem, judge, keywords = whole.problem, whole.assert_results, {"points_per_level": whole.counts}
    else:
        problem, keywords = deformable.random_problem(**sizes), {}
        judge = partial(deformable.assert_results, problem=problem)
    keywords |= {"value": problem.value, "spatial_shapes": problem.levels, **way.keywords}
    keywords |= {"sampling_locations": problem.locations, "attention_weights": problem.weights}
    function = nbkern.deformable_attention
    if not way.algorithm:
        function, keywords["grad_out"] = nbkern.deformable_attention_backward, problem.grad_out

    def check(*results):
        judge(results)

    return _case(function, keywords, check, dict.fromkeys(keywords, "contiguous"), arch=way.arch)


def _quantize(rng, dtype, block, sizes=(200, 320)):
    x = spread_values(_near(rng, sizes), bfloat16, _seed(rng))
    check = partial(assert_quantized, x=x, dtype=dtype, block=block)
    return _case(nbkern.quantize, {"x": x, "dtype": dtype, "block": block}, check)


def _elementwise(rng, layout):
    x, y = rng.standard_normal((2, *_near(rng, (40, 100))), np.float32)

    def check(mixed, is_larger):
        np.testing.assert_allclose(mixed, 0.25 * x.astype(np.float64) + 0.75 * y[0], atol=1e-6)
        np.testing.assert_array_equal(is_larger, x > y[0])

    return _case(blended, {"x": x, "y": y[0], "share": 0.25}, check, {"x": layout})


def _reduction(rng, name, axis, sizes):
    x = rng.integers(-99, 99, _near(rng, sizes)).astype(np.float32)  # whose sums are exact
    check = partial(np.testing.assert_array_equal, desired=getattr(x, name)(axis), strict=True)
    return _case(arrays.reduce, {"name": name, "x": x, "axis": axis}, check)


def _packed(rng, path, rows=5, format="int4", is_reordered=False, multiple=1):
    count, terms = _near(rng, (100, 300))
    codes = packed.random_codes((count, terms - terms % multiple), format, 64, has_zeros=True, seed=_seed(rng))
    codes = codes.reordered(rng) if is_reordered else codes
    x = random_array(rng, (rows, codes.codes.shape[1]), np.float16)
    check = partial(assert_product, a=x, b=codes.seen_by(path, x.dtype).T)
    return _case(nbkern.linear, {"x": x, "weight": codes}, check, arch=path)


def _normalized(rng):
    codes = packed.random_codes((_near(rng, (100,))[0], 512), seed=_seed(rng))
    x, gain = (random_array(rng, shape, np.float16) for shape in ((3, 512), (512,)))
    sums = np.float64(x) / np.sqrt(np.square(x, dtype=np.float64).mean(1, keepdims=True)) * gain @ codes.weights.T
    given = {"x": x, "gate_weight": codes, "up_weight": codes, "rms_weight": gain, "activation": "relu"}
    return _case(nbkern.gated_linear, given, _roughly(np.maximum(sums, 0) * sums), arch="sm90")


def _sparse(rng, path):
    weight = packed.random_sparse(_near(rng, (100, 300)), seed=_seed(rng))
    x = random_array(rng, (40, weight.codes.shape[1]), np.float16)
    return _case(nbkern.linear, {"x": x, "weight": weight}, partial(assert_product, a=x, b=weight.codes.T), arch=path)


def _compression(rng):
    weight = packed.random_sparse(_near(rng, (9, 200)), seed=_seed(rng)).codes
    return _case(packed.compressed, {"weight": weight}, partial(np.testing.assert_array_equal, desired=weight))


def _packed_experts(rng):
    codes, x = packed.random_codes((3, 70, 96), "mxfp4", seed=_seed(rng)), random_array(rng, (30, 96), bfloat16)
    sizes, gather = rng.multinomial(30, [1 / 3] * 3), rng.integers(30, size=30)

    def check(got):
        assert_product(got[:, None], x[gather, None], codes.weights.repeat(sizes, 0).mT)

    return _case(packed.through_experts, {"a": x, "b": codes, "group_sizes": sizes, "gather": gather}, check)


def _packing(rng, function):
    codes = packed.random_codes(_near(rng, (9, 200)), seed=_seed(rng))
    given = {"codes": codes.codes, "scales": codes.scales}
    keywords = {packed.there_and_back: {"weight": codes.weights.astype(np.float32)}, packed.from_arrays: given}

    def check(*results):
        expected = given.values() if function is packed.codes_of else [codes.weights]
        for got, right in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, right, rtol=0, atol=0.01 * (function is packed.there_and_back))

    return _case(function, keywords.get(function, {"weight": codes}), check)


def _checkpoint(rng, reader):
    codes = packed.random_checkpoint(rng, reader, (8 * int(rng.integers(1, 4)), 256))
    given = {"reader": reader, **packed.as_checkpoint(codes, reader)}
    return _case(packed.loaded, given, partial(np.testing.assert_array_equal, desired=codes.weights))


def _arithmetic(rng, function):
    x, y = rng.integers(-9, 9, (2, *_near(rng, (20, 40)))).astype(np.float32)  # so that all is exact

    def check(*results):
        for got, right in zip(results, function(x, y, library=np), strict=True):
            np.testing.assert_array_equal(got, right, strict=True)

    return _case(partial(steps.on_device, function), {"x": x, "y": y}, check)


def _take(rng):
    x = random_array(rng, _near(rng, (40, 100)), np.float16)
    indices = rng.integers(-len(x), len(x), 50)
    return _case(arrays.take, {"x": x, "indices": indices}, partial(np.testing.assert_array_equal, desired=x[indices]))


def _norm(rng, function, sizes, names):
    rows, width = _near(rng, sizes)
    shapes = {"x": (rows, width), "weight": (width,), "bias": (width,), "residual": (rows, width)}
    given = {name: random_array(rng, shapes[name], bfloat16) for name in ("x", *names)}
    return _case(function, given, lambda *results: rowwise.assert_normalized(function, results, **given))


def _rope(rng, **keywords):
    tokens, (cos, sin) = int(rng.integers(20, 40)), rowwise.tables(50, 24)
    x, positions = random_array(rng, (2, 6, tokens, 64), bfloat16), rng.integers(0, 50, (2, tokens))
    given = {"x": x, "cos": cos, "sin": sin, "positions": positions, **keywords}
    return _case(nbkern.rope, given, partial(rowwise.assert_turned, **given))


def _sample(rng):
    logits = random_array(rng, _near(rng, (3, 3000)), bfloat16)
    given = {"logits": logits, "top_k": rng.integers(1, 30, len(logits)), "top_p": 0.8}
    return _case(nbkern.sample, given | {"seed": np.array([_seed(rng)])}, partial(rowwise.assert_possible, **given))


def _topk(rng, path, dtype, sizes, k=3, **keywords):
    a, b = topk.small_integers(_near(rng, sizes), dtype, seed=_seed(rng))
    check = partial(topk.assert_exact, scores=a.astype(np.float64) @ b, **keywords)
    return _case(nbkern.gemm_topk, {"a": a, "b": b, "k": k, **keywords}, check, arch=path)


def _scale_keywords(a, b):
    return {"a": a.values, "b": b.values, **a.keywords("a", lambda x: x), **b.keywords("b", lambda x: x)}


def _config(path, dtype):
    is_wide = path == "sm90" and np.dtype(dtype).itemsize == 1
    return GemmConfig(tile=(128, 128) if is_wide else (64, 64), cluster=(1, 1), schedule="tiles", swap=False)


def _scaled(rng, path, dtype, scales, b_layout="transposed"):
    a, b = scaled.draw_scaled(_near(rng, (141, 136, 400)), (dtype, dtype), scales, seed=_seed(rng))

    def check(got):
        scaled.assert_near(got, a.wide() @ b.wide(), np.abs(a.wide()) @ np.abs(b.wide()) * scaled.slack_of(a, b))

    keywords = _scale_keywords(a, b) | {"config": _config(path, dtype)}
    return _case(nbkern.scaled_matmul, keywords, check, {"b": b_layout}, arch=path)


def _grouped(rng, path, dtype=bfloat16, scales=(None, None), routes=False):
    rows, n, k = _near(rng, (200, 100, 150))
    a, b = scaled.draw_grouped(rows, 4, n, k, (dtype, dtype), scales, _seed(rng))
    sizes = rng.multinomial(rows - 5, (0.6, 0, 0.1, 0.3)).astype(np.int32)
    indices = scaled.draw_indices(rows, rows, _seed(rng)) if routes else {}

    def check(got):
        expected, magnitude = scaled.grouped_reference(a, b, sizes, indices.get("gather"))
        got = got[indices["scatter"]] if routes else got
        scaled.assert_near(got[: len(expected)], expected, magnitude * scaled.slack_of(a, b))
        assert not got[len(expected) :].any()

    keywords = _scale_keywords(a, b) | {"group_sizes": sizes, "config": _config(path, dtype), **indices}
    return _case(nbkern.grouped_matmul, keywords, check, {"b": "transposed"}, arch=path)


def _grouped_outer(rng, path):
    rows, *widths = _near(rng, (200, 100, 150))
    a, b = (random_array(rng, (rows, it), bfloat16) for it in widths)
    sizes, indices = rng.multinomial(rows - 5, (0.6, 0, 0.1, 0.3)), scaled.draw_indices(rows, rows, _seed(rng))
    keywords = {"a": a, "b": b, "group_sizes": sizes, "config": _config(path, bfloat16), **indices}
    return _case(grouped_outer, keywords, partial(scaled.assert_outer, a=a, b=b, sizes=sizes, **indices), arch=path)


def _add_rows(rng):
    terms = rng.integers(-9, 9, _near(rng, (70, 200))).astype(np.float32)
    indices, sums = rng.integers(21, size=len(terms)), np.zeros((21, terms.shape[1]))
    np.add.at(sums, indices, terms)
    keywords = {"terms": terms, "indices": indices, "rows": 21, "dtype": np.float32}
    return _case(add_rows, keywords, partial(np.testing.assert_array_equal, desired=sums))


def _way(path, dtype, sizes, config=None):
    return Way("", path, config, dtype, sizes)


_SPLIT = replace(HOPPER, sizes=(40, 32, 900), config=replace(HOPPER.config, schedule="split_k"))
_IN_CLUSTERS = replace(_SPLIT, config=GemmConfig(tile=(64, 64), schedule="cluster_split_k", splits=3, swap=False))
_IN_PANELS = _way("sm90", np.float16, (24, 16, 6000), GemmConfig(tile=(64, 64), schedule="tiles", swap=False))
_CUT_FIRST = _way("sm90", np.float32, (700, 32, 48), GemmConfig(tile=(128, 128), cluster=(1, 1), swap=False))
_LAYER = conv.Layer(2, 64, 64, (9, 7))
_SMALL = {"sizes": (70, 64), "dim": 32, "dtype": np.float32}
_LINES, _BLOCKS = ("rows", "columns"), ((1, 128), (128, 128))

KINDS = {
    "matmul": partial(_product, way=HOPPER, batch=(2,)),
    "matmul, repacked": partial(_product, way=HOPPER, layouts={"a": "ragged", "b": "reversed"}),
    "matmul, cooperative in clusters": partial(_product, way=COOPERATIVE),
    "matmul, ping-pong in clusters": partial(_product, way=PING_PONG, layouts={"b": "transposed"}),
    "matmul, swapped": partial(_product, way=SWAPPED),
    "matmul, split K": partial(_product, way=_SPLIT),
    "matmul, split K in clusters": partial(_product, way=_IN_CLUSTERS, sms=8),
    "matmul, in panels": partial(_product, way=_IN_PANELS, layouts={"a": "host", "b": "host"}, memory_limit=100_000),
    "matmul, tf32": partial(_product, way=TF32, layouts={"b": "transposed"}),
    "matmul, float32 in slices": partial(_product, way=SLICED),
    "matmul, float32 with a pass": partial(_product, way=_CUT_FIRST, layouts={"b": "ragged"}),
    "matmul, int8": partial(_product, way=replace(HOPPER, dtype=np.int8)),
    "matmul, sm80": partial(_product, way=AMPERE),
    "matmul, float64": partial(_product, way=DOUBLE),
    "matmul, float64 on Hopper": partial(_product, way=HOPPER_DOUBLE),
    "matmul, complex128": partial(_product, way=replace(HOPPER_DOUBLE, dtype=np.complex128)),
    "matmul, portable": partial(_product, way=PORTABLE),
    "matmul, complex": partial(_product, way=replace(PORTABLE, dtype=np.complex64, sizes=(40, 40, 20))),
    "matmul, dots": partial(_product, way=_way("portable", np.float32, (1, 30, 100))),
    "matmul_each": partial(_each, dtype=bfloat16),
    "matmul_each, portable": partial(_each, dtype=np.float32),
    "einsum": partial(_einsum, subscripts="mhk,nhk->hmn"),
    "einsum, nested": partial(_einsum, subscripts="hmsd,hdne->mnse", layouts={"b": "contiguous"}),
    "einsum, every kind of step": partial(_einsum, subscripts="msk,knh,n->mnh"),
    "tensordot": _tensordot,
    **{name: partial(_fused, name=name, way=HOPPER) for name in OPERATIONS},
    "gemm_softmax, by distances": partial(_fused, name="gemm_softmax", way=_way("sm90", bfloat16, (140, 2300, 40))),
    "gemm_softmax, by scores": partial(_fused, name="gemm_softmax", way=replace(HOPPER, sizes=(70, 136, 700))),
    "linear_backward": partial(_linear_backward, way=HOPPER),
    "hidden layer": partial(_hidden_layer, function=training.around_hidden),
    "hidden layer, gated": partial(_hidden_layer, function=training.around_gate),
    "epilogue, split K": partial(_fused, name="epilogue", way=_SPLIT),
    "epilogue, sm80": partial(_fused, name="epilogue", way=AMPERE),
    "reductions, portable": partial(_fused, name="reductions", way=PORTABLE),
    "gemm_topk": partial(_topk, path="sm90", dtype=np.float16, sizes=(40, 800, 20)),
    "gemm_topk, a router": partial(_topk, path="sm90", dtype=np.float16, sizes=(100, 20, 20), softmax=True),
    "gemm_topk, a shortlist": partial(_topk, path="sm90", dtype=np.float16, sizes=(6, 300, 20), k=24),
    "gemm_topk, portable": partial(_topk, path="portable", dtype=np.float32, sizes=(20, 800, 8), largest=False),
    "mlp": partial(_mlp, path="sm90", widths=(56, 136, 56)),
    "mlp, streamed weights": partial(_mlp, path="sm90", widths=(200, 264, 56)),
    "mlp, sm80": partial(_mlp, path="sm80", widths=(56, 72, 56)),
    "conv1d": partial(_convolution, path="sm80", layer=conv.Layer(2, 24, 40, (50,), 5, 2)),
    "conv2d": partial(_convolution, path="sm90", layer=_LAYER),
    "conv2d, few channels": partial(_convolution, path="sm90", layer=conv.Layer(2, 3, 64, (19, 17), 7, 2, 3)),
    "conv2d, float32 in slices": partial(
        _convolution, path="sm90", layer=_LAYER, dtype=np.float32, config=SLICED.config
    ),
    "conv3d": partial(_convolution, path="sm90", layer=conv.Layer(1, 40, 24, (3, 4, 5), 2)),
    "conv_transpose1d": partial(
        _convolution, path="portable", layer=conv.Layer(2, 24, 20, (30,), 4, 2, transposed=True)
    ),
    "conv_transpose2d": partial(_convolution, path="sm90", layer=replace(_LAYER, stride=2, transposed=True)),
    "conv_transpose3d": partial(
        _convolution,
        path="portable",
        layer=conv.Layer(1, 4, 6, (2, 2, 2), 3, 3, 0, groups=2, transposed=True),
        config=None,
    ),
    "conv2d, small groups": partial(
        _convolution, path="sm90", layer=conv.Layer(2, 32, 32, (9, 11), groups=8), config=None
    ),
    "conv_transpose2d, overlapping patches": partial(
        _convolution, path="sm90", layer=conv.Layer(2, 64, 24, (5, 4), 3, 2, 1, transposed=True), config=None
    ),
    "conv_backward": partial(_convolution, path="sm90", layer=_LAYER, is_backward=True),
    "conv_backward, depthwise": partial(
        _convolution, path="portable", layer=conv.Layer(2, 8, 8, (9, 11), groups=8), config=None, is_backward=True
    ),
    "attention": partial(_attention, path="sm90", is_causal=True),
    "attention, masked": partial(_attention, path="sm90", dim=128, dtype=bfloat16, extra="mask"),
    "attention, score_mod": partial(_attention, path="sm90", extra="score_mod", window=(90, 20)),
    "attention, varlen": partial(_attention, path="sm90", extra="varlen", is_causal=True),
    "attention, dropout": partial(_attention, path="sm90", is_causal=True, dropout_p=0.2),
    "attention, decoding": partial(_attention, path="sm90", sizes=(2, 3000), heads=(4, 1)),
    "attention, sm80": partial(_attention, path="sm80", sizes=(100, 150), is_causal=True),
    "attention, float32": partial(_attention, path="sm80", **_SMALL),
    "attention, portable": partial(_attention, path="portable", **_SMALL),
    "attention, paged": partial(_cached, path="sm90"),
    "attention, FP8 cache": partial(_cached, path="sm90", cache_dtype=e4m3, keys=300, queries=9),
    "attention, decoding on FP8": partial(_cached, path="sm80", cache_dtype=e4m3, keys=200),
    "attention, wide": partial(_cached, path="sm90", dim=576, keys=100),
    "append_kv": _append,
    "norm_backward": partial(_norm_gradients, centers=False, sizes=(120, 24)),
    "norm_backward, centered": partial(_norm_gradients, centers=True, sizes=(9, 1400)),
    "linear_cross_entropy": partial(_loss, is_backward=False),
    "linear_cross_entropy, a shard of classes": _loss_of_shard,
    "linear_cross_entropy, backward": partial(_loss, is_backward=True),
    "rope_and_append": _rope_and_append,
    "backward": partial(_attention, path="sm90", is_causal=True, deterministic=False),
    "backward, varlen": partial(_attention, path="sm90", extra="varlen", is_causal=True, deterministic=False),
    "backward, deterministic": partial(_attention, path="sm90", dim=128, extra="mask", deterministic=True),
    "backward, dropout": partial(_attention, path="sm90", extra="varlen", dropout_p=0.2, deterministic=False),
    "backward, mask and sinks": partial(_attention, path="sm90", sizes=(90, 100), extra="biases", deterministic=False),
    "backward, score_mod": partial(_attention, path="sm90", extra="score_mod", is_causal=True, deterministic=False),
    "backward, operands": partial(_attention, path="sm90", sizes=(90, 100), extra="learned", deterministic=True),
    "backward, shared tiles": partial(_attention, path="sm90", sizes=(60, 60), heads=(12, 1), deterministic=True),
    "backward, wide": partial(_attention, path="sm90", sizes=(100, 100), dim=256, deterministic=False),
    "backward, renormalized": partial(_attention, path="sm90", dtype=bfloat16, deterministic=False, renormalize=True),
    "backward, sm80": partial(_attention, path="sm80", sizes=(100, 100), deterministic=False),
    "backward, float32": partial(_attention, path="sm80", deterministic=False, **_SMALL),
    "backward, portable": partial(_attention, path="portable", deterministic=False, **_SMALL),
    "deformable, gather": partial(_deformable, way=deformable.GATHER),
    "deformable, tma": partial(_deformable, way=deformable.TMA),
    "deformable, backward": partial(_deformable, way=deformable.BACKWARD),
    "deformable, portable backward": partial(_deformable, way=deformable.PORTABLE_BACKWARD),
    "deformable, ragged gather": partial(_deformable, way=deformable.GATHER, ragged=True),
    "deformable, ragged tma": partial(_deformable, way=deformable.TMA, ragged=True),
    "deformable, ragged backward": partial(_deformable, way=deformable.BACKWARD, ragged=True),
    "quantize, rows": partial(_quantize, dtype=np.int8, block=(1, 128)),
    "quantize, squares": partial(_quantize, dtype=e4m3, block=(128, 128)),
    "quantize, whole": partial(_quantize, dtype=e5m2, block=None),
    "rms_norm": partial(_norm, function=nbkern.rms_norm, sizes=(70, 100), names=["weight"]),
    "layer_norm": partial(_norm, function=nbkern.layer_norm, sizes=(5, 3000), names=["weight", "bias", "residual"]),
    "rms_norm, wide rows": partial(_norm, function=nbkern.rms_norm, sizes=(12, 24_000), names=[]),
    "layer_norm, outgrown": partial(_norm, function=nbkern.layer_norm, sizes=(2, 90_000), names=["weight"]),
    "rope": _rope,
    "rope, interleaved": partial(_rope, interleaved=True),
    "sample": _sample,
    "scaled": partial(_scaled, path="sm90", dtype=e4m3, scales=_LINES, b_layout="padded"),
    "scaled, blocks": partial(_scaled, path="sm90", dtype=e4m3, scales=_BLOCKS),
    "scaled, blocks of one side": partial(_scaled, path="sm90", dtype=e4m3, scales=(_BLOCKS[0], "columns")),
    "scaled, sm80": partial(_scaled, path="sm80", dtype=np.int8, scales=_LINES),
    "grouped": partial(_grouped, path="sm90"),
    "grouped, routed": partial(_grouped, path="sm90", dtype=e4m3, scales=_BLOCKS, routes=True),
    "grouped, sm80": partial(_grouped, path="sm80", routes=True),
    "grouped, portable": partial(_grouped, path="portable", dtype=np.float32),
    "grouped terms": partial(_grouped_outer, path="sm90"),
    "grouped terms, sm80": partial(_grouped_outer, path="sm80"),
    "add_rows": _add_rows,
    "experts": partial(_experts, dtype=np.float16),
    "experts, kept for gradients": partial(_experts, dtype=bfloat16, function=experts_forward),
    "experts, gradients": _experts_backward,
    "packed": partial(_packed, path="sm90", rows=20),
    "packed, few rows": partial(_packed, path="sm90", multiple=8),
    "packed, normalized and gated": _normalized,
    "packed, many rows": partial(_packed, path="sm90", rows=150, format="int8"),
    "packed, sm80, reordered": partial(_packed, path="sm80", is_reordered=True),
    "packed, portable": partial(_packed, path="portable"),
    "packed, experts": _packed_experts,
    "sparse": partial(_sparse, path="sm90"),
    "sparse, sm80": partial(_sparse, path="sm80"),
    "pack_weight, sparse": _compression,
    "pack_weight": partial(_packing, function=packed.there_and_back),
    "from_codes": partial(_packing, function=packed.from_arrays),
    **{f"from_{reader}": partial(_checkpoint, reader=reader) for reader in packed.READERS},
    "unpack": partial(_packing, function=packed.unpacked),
    "to_codes": partial(_packing, function=packed.codes_of),
    "elementwise": partial(_elementwise, layout="padded"),
    "elementwise, crosswise": partial(_elementwise, layout="transposed"),
    "take": _take,
    "operators": partial(_arithmetic, function=steps.operators),
    "assignments": partial(_arithmetic, function=steps.assignments),
    "a captured step": partial(_arithmetic, function=steps.replayed),
    "reduce, rows": partial(_reduction, name="sum", axis=1, sizes=(30, 1500)),
    "reduce, columns in parts": partial(_reduction, name="argmax", axis=0, sizes=(600, 100)),
}
if find_spec("dask"):
    KINDS["Dask's totals"] = partial(_arithmetic, function=steps.totals)


def draw(name, seed=0):
    case = KINDS[name](np.random.default_rng([seed, *name.encode()]))
    return replace(case, recipe=replace(case.recipe, name=name))
