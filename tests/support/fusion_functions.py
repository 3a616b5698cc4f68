"""A user's epilogues and prologues, each with its formula written again in NumPy."""

import numpy as np

import nbkern
from support.fusion import Call, Draw, gated_call, gemm_call, layernorm_call, linear_call, softmax_call
from support.fusion_reference import mapped, product, product_after, wide
from support.user_functions import perturbed, scaled_relu, with_statistics


def per_row(x):
    return wide(x)[..., :, None]


def per_column(x):
    return wide(x)[..., None, :]


def epilogue_call(function, reference, a, b, **operands):
    """`reference` gets the bounded product and the operands, and gives the bounded results."""

    def call(a, b, **keywords):
        bound = {name: keywords.pop(name) for name in operands}
        return nbkern.matmul(a, b, epilogue=function(**bound), **keywords)

    def expected(a, b, tf32, **bound):
        return reference(product(a, b, tf32), **bound)

    return Call(call, expected, {"a": a, "b": b, **operands})


def matrices(sizes, dtype=np.float16, seed=0):
    (m, n, k), draw = sizes, Draw(dtype, seed)
    return draw(m, k), draw.weights(k, n, terms=k)


def expected_scaled_relu(acc, shift, gain, skip, floor):
    return mapped(lambda x: np.maximum(x + per_column(shift), wide(floor)) * per_row(gain) + wide(skip), acc)


def _expected_statistics(acc, shift, gain, skip, floor):
    before, after = mapped(lambda x: x + per_column(shift), acc), expected_scaled_relu(acc, shift, gain, skip, floor)

    def plus(term, x):
        return mapped(lambda value: value + term, x)

    by_row = plus(1, after).sum(-1), plus(-20, before).max(-1)
    return after, by_row[0], before, by_row[1], plus(1, before).sum(-2), plus(-20, after).max(-2)


def _with_every_role(function, reference):
    def make(sizes, dtype=np.float16, batch=(), seed=0):
        (m, n, k), draw = sizes, Draw(dtype, seed)
        operands = {"shift": draw(n, dtype=np.float32), "gain": draw(*batch, m), "skip": draw(*batch, m, n)}
        a, b = draw(*batch, m, k), draw.weights(k, n, terms=k)
        return epilogue_call(function, reference, a, b, **operands, floor=-0.3)

    return make


relu_call = _with_every_role(scaled_relu, expected_scaled_relu)
statistics_call = _with_every_role(with_statistics, _expected_statistics)


def prologue_call(sizes, dtype=np.float16, batch=(), seed=0):
    def call(a, b, mean, gain, noise, pull, **keywords):
        return nbkern.matmul(a, b, prologue=perturbed(mean=mean, gain=gain, noise=noise, pull=pull), **keywords)

    def expected(a, b, mean, gain, noise, pull, tf32):
        return product_after(lambda x: (x - per_row(mean)) * per_column(gain) + wide(noise) + pull / x, a, b, tf32)

    (m, n, k), draw = sizes, Draw(dtype, seed)
    a = draw(*batch, m, k, dtype=np.float64)
    operands = {"mean": draw(*batch, m, dtype=np.float32), "gain": draw(k), "noise": draw(*batch, m, k), "pull": 0.3}
    return Call(call, expected, {"a": (a + np.sign(a) / 2).astype(dtype), "b": draw.weights(k, n, terms=k), **operands})


OPERATIONS = {
    "epilogue": relu_call,
    "reductions": statistics_call,
    "prologue": prologue_call,
    "gemm": gemm_call,
    "linear": linear_call,
    "gated_linear": gated_call,
    "gemm_softmax": softmax_call,
    "gemm_layernorm_gemm": layernorm_call,
}
