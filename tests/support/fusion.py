"""Runs a fused product between guard bands and judges it against float64."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import pytest

import nbkern
from nbkern import GemmConfig
from nbkern.emulator import approximation
from support import fusion_reference
from support.arrays import Guarded, place_of
from support.checking import bfloat16, random_array
from support.fusion_reference import assert_within
from support.marks import full


def parts(results):
    return results if isinstance(results, tuple) else (results,)


@dataclass(frozen=True)
class Call:
    """`function` and `reference` take the operands by keyword. The first operand gives the result its type."""

    function: Callable
    reference: Callable
    operands: dict

    def but(self, **operands):
        return replace(self, operands=self.operands | operands)

    @property
    def arrays(self):
        return {name: x for name, x in self.operands.items() if isinstance(x, np.ndarray)}

    def moved(self, put):
        return self.but(**{name: put(x) for name, x in self.arrays.items()})

    def run(self, **keywords):
        return self.function(**self.operands | keywords)

    def explain(self, **keywords):
        return nbkern.explain(self.function, **self.operands | keywords)

    def expected(self, dtype=None, tf32=False):
        """Each result's bounds and type."""
        with np.errstate(invalid="ignore"):
            results = parts(self.reference(**self.operands, tf32=tf32))
        dtype = dtype or next(iter(self.operands.values())).dtype
        return [(result, result.sum_dtype if result.is_reduced else dtype) for result in results]

    def assert_gives(self, results, **keywords):
        for at, (got, (expected, dtype)) in enumerate(zip(parts(results), self.expected(**keywords), strict=True)):
            assert got.dtype == dtype, f"result {at}"
            assert_within(got, expected, f"result {at}")


def _tiles(rows, columns, **fields):
    return GemmConfig(**{"tile": (rows, columns), "schedule": "tiles", "swap": False} | fields)


@dataclass(frozen=True)
class Way:
    """A kernel to ask for, and sizes (M, N, K) at which, on four SMs, its blocks take several ragged tiles."""

    name: str
    path: str
    config: GemmConfig | None = None
    dtype: type = np.float16
    sizes: tuple = (141, 136, 200)
    tf32: bool = field(default=False, kw_only=True)

    def scheduled(self, schedule):
        return replace(self, config=replace(self.config, schedule=schedule, cluster=self.config.cluster or (1, 1)))

    @property
    def unconfigured(self):
        return replace(self, config=None)


HOPPER = Way("sm90", "sm90", _tiles(64, 64, ping_pong=True))
COOPERATIVE = Way("cooperative", "sm90", _tiles(128, 256, cluster=(2, 1), ping_pong=False), bfloat16, (390, 520, 300))
PING_PONG = Way("ping-pong", "sm90", _tiles(128, 128, cluster=(1, 2), ping_pong=True), sizes=(390, 392, 200))
NARROW = Way("narrow", "sm90", _tiles(64, 32))
SWAPPED = Way("swapped", "sm90", _tiles(64, 16, swap=True), sizes=(21, 400, 300))
AMPERE = Way("sm80", "sm80", _tiles(64, 64))
PORTABLE = Way("portable", "portable", _tiles(64, 64), np.float32, (70, 132, 44))
TF32 = Way("tf32", "sm90", _tiles(64, 64, ping_pong=True), np.float32, tf32=True)
SLICED = Way("sliced", "sm90", _tiles(64, 64, tile=(64, 64, 32), stages=4, cluster=(1, 1)), np.float32)
DOUBLE = Way("float64", "sm80", _tiles(64, 64), np.float64, (77, 136, 50))
HOPPER_DOUBLE = replace(DOUBLE, name="float64 on Hopper", path="sm90")  # which takes no reduction
EACH_PATH = HOPPER, AMPERE, PORTABLE
EVERY_WAY = *EACH_PATH, COOPERATIVE, PING_PONG, NARROW, SWAPPED, TF32, SLICED, DOUBLE


def ways(chosen, always=(HOPPER,)):
    """Those that are not `always` run need --full."""
    values = [way if way in always else full(way) for way in chosen]
    return pytest.mark.parametrize("way", values, ids=lambda way: way.name)


def check(device, way, call, *, layouts=None, dtype=None):
    """Returns `explain`'s report and the tuple of results. `layouts` are by operand, and "padded" by default."""
    layouts = layouts or {}
    inputs = {name: Guarded.holding(x, layouts.get(name, "padded")) for name, x in call.arrays.items()}
    first, first_dtype = call.expected(dtype, way.tf32)[0]
    out = Guarded(first.value.shape, first_dtype, layouts.get("out", "padded"))
    placed = call.but(**{name: x.array for name, x in inputs.items()}, out=out.array, config=way.config, tf32=way.tf32)
    with nbkern.options(arch=way.path):
        report, results = placed.explain(), parts(placed.run())
    assert {report.device, *map(place_of, results)} == {device}
    assert results[0] is out.array
    if way.config and way.config.tile and all(x.size for x in call.arrays.values()):
        assert report.path == way.path
        assert (report.config.tile[:2], report.config.swap) == (way.config.tile[:2], way.config.swap)
    got = (out.read(), *map(nbkern.to_host, results[1:]))
    call.assert_gives(got, dtype=dtype, tf32=way.tf32)
    for x in inputs.values():
        x.assert_untouched()
    return report, got


def assert_same_bits(device, way, call):
    """In any order of events on the emulator, and on a GPU each time."""
    results, erring = set(), approximation.erring
    for seed in range(3):  # the seed would change the approximate instructions' errors too
        with nbkern.options(seed=seed), mock.patch.object(approximation, "erring", lambda *it: erring(*it[:-1], 0)):
            results.add(tuple(got.tobytes() for got in check(device, way, call)[1]))
    assert len(results) == 1


def tensor_core_launches(report):
    return sum("mma.sync" in launch.ptx or "mma_async" in launch.ptx for launch in report.launches)


class Draw:
    """Random operands of one type, with which a product's elements are near 1."""

    def __init__(self, dtype, seed=0):
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def __call__(self, *shape, spread=1.0, dtype=None):
        return np.asarray(spread * random_array(self.rng, shape, np.float64)).astype(dtype or self.dtype)

    def weights(self, *shape, terms):
        return self(*shape, spread=max(terms, 1) ** -0.5)


def built_in(name, **operands):
    return Call(getattr(nbkern, name), getattr(fusion_reference, name), operands)


def gemm_call(sizes, dtype=np.float16, batch=(), seed=0):
    (m, n, k), draw = sizes, Draw(dtype, seed)
    a, b, c = draw(*batch, m, k), draw.weights(k, n, terms=k), draw(*batch, m, n)
    return built_in("gemm", a=a, b=b, c=c, alpha=-0.75, beta=1.5, bias=draw(n), activation="relu")


def linear_call(sizes, dtype=np.float16, batch=(), seed=0):
    (m, n, k), draw = sizes, Draw(dtype, seed)
    x, weight, residual = draw(*batch, m, k), draw.weights(n, k, terms=k), draw(*batch, m, n)
    return built_in("linear", x=x, weight=weight, bias=draw(n), activation="gelu_tanh", residual=residual)


def gated_call(sizes, dtype=np.float16, batch=(), seed=0):
    (m, n, k), draw = sizes, Draw(dtype, seed)
    x, gate, up = draw(*batch, m, k), draw.weights(n, k, terms=k), draw.weights(n, k, terms=k)
    return built_in("gated_linear", x=x, gate_weight=gate, up_weight=up)


def softmax_call(sizes, dtype=np.float16, batch=(), seed=0):
    (m, n, k), draw = sizes, Draw(dtype, seed)
    return built_in("gemm_softmax", a=draw(*batch, m, k), b=draw.weights(k, n, terms=k), scale=1.5, bias=draw(n))


def layernorm_call(sizes, dtype=np.float16, batch=(), seed=0, hidden=136):
    (m, n, k), draw = sizes, Draw(dtype, seed)
    first = {"a": draw(*batch, m, k), "b0": draw.weights(k, hidden, terms=k)}
    second = {"gamma": draw(hidden), "beta": draw(hidden), "b1": draw.weights(hidden, n, terms=hidden)}
    return built_in("gemm_layernorm_gemm", **first, **second)
