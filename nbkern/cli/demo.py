"""`nbkern demo`: each operation on NumPy arrays, small enough for the emulator, checked against float64."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import nbkern
from nbkern.plan.dtypes import bfloat16, float16


@dataclass(frozen=True)
class _Example:
    title: str
    function: Callable[..., Any]
    operands: tuple[np.ndarray, ...]
    reference: Callable[..., np.ndarray]
    tolerance: float  # on the largest error, relative to the largest result


def _examples() -> Iterator[_Example]:
    random = np.random.default_rng(0)
    m, n, k = 200, 264, 136  # none is a whole number of tiles
    for dtype, epsilon in ((float16, 2**-10), (bfloat16, 2**-7)):
        a, b = (random.standard_normal(shape).astype(dtype.numpy) for shape in ((m, k), (k, n)))
        yield _Example(f"matmul, {dtype} {a.shape} @ {b.shape}", nbkern.matmul, (a, b), np.matmul, epsilon)
    qkv = tuple(random.standard_normal((3, 2, 150, 64)).astype(np.float16))
    causal = functools.partial(nbkern.attention, is_causal=True)
    yield _Example(f"attention, causal, float16 {qkv[0].shape}", causal, qkv, _causal_attention, 2**-10)


def _causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    weights = np.tril(np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])))
    return weights / weights.sum(-1, keepdims=True) @ v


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
    error = np.inf
    if result.shape == expected.shape:
        error = np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()
    right = bool(error <= example.tolerance)
    report = nbkern.explain(example.function, *example.operands)
    print(example.title)
    print(f"  ran on {report.device_name} by the {report.path} path, in {seconds:.2f} s")
    print(f"  {'right' if right else 'WRONG'}: error {error:.1e}, with {example.tolerance:.1e} allowed", flush=True)
    return right
