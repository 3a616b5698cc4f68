"""`nbkern demo`: the operations on NumPy arrays, small enough for the emulator, checked against float64."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import nbkern
from nbkern.cli import formulas
from nbkern.plan.dtypes import bfloat16, float16

_GROUPS = [70, 0, 30]


@dataclass(frozen=True)
class _Example:
    title: str
    function: Callable[..., Any]
    operands: tuple[np.ndarray, ...]
    reference: Callable[..., Any]
    tolerance: float  # on the largest error, relative to the largest result
    explain: Callable[..., Any] | None = None  # where the call that matters is not the function's first


def _examples() -> Iterator[_Example]:
    random = np.random.default_rng(0)
    m, n, k = 200, 264, 136  # none is a whole number of tiles
    for dtype, epsilon in ((float16, 2**-10), (bfloat16, 2**-7)):
        a, b = (random.standard_normal(shape).astype(dtype.numpy) for shape in ((m, k), (k, n)))
        yield _Example(f"matmul, {dtype} {a.shape} @ {b.shape}", nbkern.matmul, (a, b), np.matmul, epsilon)
    yield from _fusions(random)
    yield from _contractions(random)
    yield from _convolutions(random)
    yield from _narrow_products(random)
    yield from _attentions(random)
    yield from _generation(random)
    yield from _samplings(random)
    yield from _arithmetic(random)
    yield from _rows(random)


def _fusions(random: np.random.Generator) -> Iterator[_Example]:
    @nbkern.epilogue
    def leaky(acc: float, shift: nbkern.PerColumn) -> float:
        return max(acc + shift, 0.1 * (acc + shift))

    def own_epilogue(a: np.ndarray, b: np.ndarray, shift: np.ndarray) -> np.ndarray:
        return nbkern.matmul(a, b, epilogue=leaky(shift=shift))

    size = 72
    a, shift = random.standard_normal((100, size)).astype(np.float16), random.standard_normal(size).astype(np.float32)
    b, other = (random.standard_normal((2, size, size)) / size**0.5).astype(np.float16)
    gemm, linear = (functools.partial(it, activation="tanh") for it in (nbkern.gemm, nbkern.linear))
    rows: dict[str, Any] = {
        "matmul with an epilogue in Python": (own_epilogue, (a, b, shift), formulas.leaky_product),
        "gemm with c and tanh": (gemm, (a, b, a), lambda a, b, c: np.tanh(a @ b + c)),
        "linear with a bias and tanh": (linear, (a, b, shift), lambda x, weight, bias: np.tanh(x @ weight.T + bias)),
        "linear_backward": (nbkern.linear_backward, (a[::-1], a, b), lambda g, x, w: (g @ w, g.T @ x, g.sum(0))),
        "gated_linear": (nbkern.gated_linear, (a, b, other), formulas.gated_product),
        "mlp": (nbkern.mlp, (a, b, other), lambda x, first, second: np.maximum(x @ first.T, 0) @ second.T),
        "gemm_softmax": (nbkern.gemm_softmax, (a, b), lambda a, b: np.exp(a @ b) / np.exp(a @ b).sum(1, keepdims=True)),
        "gemm_topk": (functools.partial(nbkern.gemm_topk, k=3), (a, b), formulas.three_best),
        "gemm_layernorm_gemm": (
            nbkern.gemm_layernorm_gemm,
            (a, b, 1 + shift, shift, other),
            formulas.normalised_products,
        ),
    }
    for name, (function, operands, reference) in rows.items():
        yield _Example(f"{name}, float16 {a.shape} @ {b.shape}", function, operands, reference, 2**-9)


def _contractions(random: np.random.Generator) -> Iterator[_Example]:
    q, k = operands = tuple(random.standard_normal((2, 72, 2, 64)).astype(np.float16))
    for name, first, keywords in (("einsum", ["qhd,khd->hqk"], {}), ("tensordot", [], {"axes": ([1, 2], [1, 2])})):
        ours, theirs = (functools.partial(getattr(it, name), *first, **keywords) for it in (nbkern, np))
        yield _Example(f"{name}, float16 {q.shape} with {k.shape}", ours, operands, theirs, 2**-10)
    matrices = q[:, 0], k[:40, 1], k[:, 0].T, q[:64, 1, :24]
    title = "matmul_each, float16 {} @ {} and {} @ {}".format(*(matrices[at].shape for at in (0, 2, 1, 3)))
    yield _Example(title, _two_products, matrices, lambda a, c, b, d: (a @ b, c @ d), 2**-10)


def _two_products(*matrices: np.ndarray) -> tuple[Any, ...]:
    return tuple(nbkern.matmul_each(matrices[:2], matrices[2:]))


def _convolutions(random: np.random.Generator) -> Iterator[_Example]:
    grad, x = random.standard_normal((2, 1, 64, 10, 10)).astype(np.float16)
    weight, bias = (random.standard_normal(shape).astype(np.float16) for shape in ((64, 64, 3, 3), 64))
    rows: dict[str, Any] = {
        "conv2d": ((x, weight, bias), lambda x, weight, bias: formulas.convolved(x, weight) + bias[:, None, None]),
        "conv_transpose2d": ((x, weight), formulas.convolved_back),
        "conv_backward": ((grad, x, weight), formulas.convolution_gradients),
    }
    for name, (operands, reference) in rows.items():
        function = functools.partial(getattr(nbkern, name), padding=1)
        yield _Example(f"{name}, float16 {x.shape} with {weight.shape}", function, operands, reference, 2**-10)


def _narrow_products(random: np.random.Generator) -> Iterator[_Example]:
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((100, 256), (3, 256, 72)))
    title = f"quantize and scaled_matmul, FP8 in blocks {a.shape} @ {b.shape[1:]}"
    yield _Example(title, _fp8_product, (a, b[0]), np.matmul, 2**-3, _scaled_alone)  # FP8 keeps four bits
    grouped = functools.partial(nbkern.grouped_matmul, group_sizes=_GROUPS)
    title = f"grouped_matmul, float16 {a.shape} in groups of {_GROUPS} @ {b.shape}"
    yield _Example(title, grouped, (a, b), lambda a, b: np.einsum("rk,rkn->rn", a, b.repeat(_GROUPS, 0)), 2**-10)
    weight = b[0].T
    title = f"pack_weight and linear, int4 in groups of 32 {a.shape} with {weight.shape}"
    yield _Example(title, _int4_layer, (a, weight), lambda x, weight: x @ weight.T, 2**-2, _packed_alone)


def _int4_layer(x: np.ndarray, weight: np.ndarray, last: Callable[..., Any] = nbkern.linear) -> Any:
    return last(x, nbkern.pack_weight(weight, "int4", group=32))


def _packed_alone(x: np.ndarray, weight: np.ndarray) -> Any:
    return _int4_layer(x, weight, functools.partial(nbkern.explain, nbkern.linear))


def _fp8_product(a: np.ndarray, b: np.ndarray, last: Callable[..., Any] = nbkern.scaled_matmul) -> Any:
    a, scale_a = nbkern.quantize(a, "float8_e4m3fn", block=(1, 128))
    b, scale_b = nbkern.quantize(b.T, "float8_e4m3fn", block=(128, 128))
    return last(a, b.T, scale_a, scale_b.T, block_a=(1, 128), block_b=(128, 128))


def _scaled_alone(a: np.ndarray, b: np.ndarray) -> Any:
    return _fp8_product(a, b, functools.partial(nbkern.explain, nbkern.scaled_matmul))


def _attentions(random: np.random.Generator) -> Iterator[_Example]:
    arrays = random.standard_normal((4, 2, formulas.OFFSETS[-1], 64)).astype(np.float16)  # grad_out, q, k and v
    offsets = np.array(formulas.OFFSETS, np.int32)
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    for suffix, operands, keywords in (("", arrays, {}), ("_varlen", arrays.swapaxes(1, 2), packed)):
        names = f"attention{suffix}", f"attention{suffix}_backward"
        forward, backward = (functools.partial(getattr(nbkern, it), is_causal=True, **keywords) for it in names)
        forward_formula, backward_formula = (
            functools.partial(formulas.for_each_sequence, it) if keywords else it
            for it in (formulas.causal_attention, formulas.causal_gradients)
        )
        title, qkv = f"causal, float16 {operands.shape[1:]}", tuple(operands[1:])
        yield _Example(f"{names[0]}, {title}", forward, qkv, forward_formula, 2**-10)
        out, lse = forward(*qkv, return_lse=True)
        backward = functools.partial(backward, out=out, lse=lse)
        yield _Example(f"{names[1]}, {title}", backward, tuple(operands), backward_formula, 2**-9)


def _generation(random: np.random.Generator) -> Iterator[_Example]:
    def paged(q: np.ndarray, k: np.ndarray, v: np.ndarray, last: Callable[..., Any] = nbkern.attention) -> Any:
        pools, pages = np.empty((2, 8, 2, 16, 64), np.float16), {"page_table": [5, 0, 3], "kv_lengths": k.shape[1]}
        nbkern.append_kv(pools[0], pools[1], k, v, **pages)
        return last(q, *pools, is_causal=True, causal_align="bottom_right", **pages)

    qkv = tuple(random.standard_normal((3, 2, 40, 64)).astype(np.float16))
    explained = functools.partial(paged, last=functools.partial(nbkern.explain, nbkern.attention))
    title = f"append_kv and attention, float16 {qkv[0].shape} on pages of 16"
    yield _Example(title, paged, qkv, formulas.causal_attention, 2**-10, explained)

    def mixed(x: np.ndarray, *others: np.ndarray) -> Any:
        return nbkern.mixture_of_experts(x, formulas.PICKS, *others)

    x, shares = (random.standard_normal((len(formulas.PICKS), it)).astype(bfloat16.numpy) for it in (64, 2))
    weights = (random.standard_normal((3, 4, 64, 64)) / 8).astype(x.dtype)
    title = f"mixture_of_experts, bfloat16 {x.shape} through 2 of {weights.shape[1]}"
    yield _Example(title, mixed, (x, shares, *weights), formulas.mixed_experts, 2**-6)


def _samplings(random: np.random.Generator) -> Iterator[_Example]:
    def forward(value: np.ndarray, *samples: np.ndarray) -> Any:
        return nbkern.deformable_attention(value, levels, *samples)

    def backward(grad_out: np.ndarray, value: np.ndarray, *samples: np.ndarray) -> Any:
        return nbkern.deformable_attention_backward(grad_out, value, levels, *samples)

    levels = formulas.LEVELS
    value = random.standard_normal((2, sum(height * width for height, width in levels), 2, 32)).astype(np.float16)
    locations = random.uniform(-0.1, 1.1, (2, 50, 2, len(levels), 4, 2)).astype(np.float32)  # some are off the map
    operands = (value, locations, random.random(locations.shape[:-1], np.float32))
    title = f"float16 {value.shape} in {len(levels)} levels"
    yield _Example(f"deformable_attention, {title}", forward, operands, formulas.weighted_samples, 2**-10)
    with_gradient = (random.standard_normal((2, 50, 2 * 32)).astype(np.float16), *operands)
    yield _Example(
        f"deformable_attention_backward, {title}", backward, with_gradient, formulas.sampling_gradients, 2**-10
    )


def _arithmetic(random: np.random.Generator) -> Iterator[_Example]:
    def blend(x: Any, y: Any) -> Any:
        return 0.25 * x + 0.75 * np.tanh(y)

    def centred(x: Any) -> Any:
        return x - x.mean(axis=1, keepdims=True)

    def centred_on_device(x: np.ndarray) -> np.ndarray:
        return nbkern.to_host(centred(nbkern.to_device(x)))

    x = random.standard_normal((100, 72), np.float32)
    yield _Example(f"elementwise, float32 {x.shape}", nbkern.elementwise(blend), (x, x[0]), blend, 2**-21)
    yield _Example(f"a DeviceArray less its rows' means, float32 {x.shape}", centred_on_device, (x,), centred, 2**-21)


def _rows(random: np.random.Generator) -> Iterator[_Example]:
    x, weight, bias = (random.standard_normal(shape).astype(np.float16) for shape in ((3, 20, 96), 96, 96))
    angles = np.arange(20)[:, None] * 1e4 ** -np.linspace(0, 1, 48)
    tables, title = (np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)), f"float16 {x.shape}"
    yield _Example(f"rms_norm, {title}", nbkern.rms_norm, (x, weight), formulas.rms_norm, 2**-10)
    yield _Example(f"layer_norm, {title}", nbkern.layer_norm, (x, weight, bias), formulas.layer_norm, 2**-10)
    yield _Example(f"rope, {title}", nbkern.rope, (x, *tables), formulas.rope, 2**-10)
    logits = random.standard_normal((4, 5000)).astype(np.float32)
    narrowest = functools.partial(nbkern.sample, seed=0, top_k=50, top_p=1e-3)  # which leaves one token
    yield _Example(f"sample with a tiny top_p, float32 {logits.shape}", narrowest, (logits,), lambda x: x.argmax(1), 0)


def demo() -> int:
    print("A kernel is compiled at its first call, which takes a few seconds, and is then cached.", flush=True)
    wrong = sum(not _run(example) for example in _examples())
    print(
        f"Results that differ from NumPy's in float64: {wrong}." if wrong else "All results match NumPy's in float64."
    )
    return 1 if wrong else 0


def _run(example: _Example) -> bool:
    start = time.perf_counter()
    result = example.function(*example.operands)
    seconds = time.perf_counter() - start
    expected = example.reference(*(operand.astype(np.float64) for operand in example.operands))
    pairs = zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
    error = np.max([_error(*pair) for pair in pairs])
    right = bool(error <= example.tolerance)
    report = (example.explain or functools.partial(nbkern.explain, example.function))(*example.operands)
    print(example.title)
    print(f"  ran on {report.device_name} by the {report.path} path, in {seconds:.2f} s")
    print(f"  {'right' if right else 'WRONG'}: error {error:.1e}, with {example.tolerance:.1e} allowed", flush=True)
    return right


def _error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return np.inf
    return np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()
