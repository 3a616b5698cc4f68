"""Bad calls get an error that names the argument, and change nothing."""

import numpy as np
import pytest
from support.arrays import Guarded
from support.fusion_functions import OPERATIONS, matrices, perturbed, scaled_relu

import nbkern

SIZES = M, N, K = 24, 16, 40
HIDDEN = 136

pytestmark = pytest.mark.usefixtures("nothing_is_loaded")


def assert_refused(operation, changes, error, message):
    out = Guarded((M, N), np.float16)
    with pytest.raises(error, match=message):
        OPERATIONS[operation](SIZES).run(**{"out": out.array} | changes)
    out.assert_untouched()


WRONG_SHAPES = {
    "epilogue": {"shift": [(M,), (2, N)], "gain": [(N,), (M, 1)], "skip": [(N, M), (2, M, N)], "floor": [(N,)]},
    "reductions": {"out": [(M,)]},
    "prologue": {"mean": [(K,)], "gain": [(N,)], "noise": [(M, N)], "pull": [(M,)]},
    "gemm": {"c": [(N, M)], "bias": [(M,)], "b": [(N, K)]},
    "linear": {"weight": [(K, N), (2, N, K), (K,)], "bias": [(M,)], "residual": [(M, K)], "x": [()]},
    "gated_linear": {"gate_weight": [(K, N)], "up_weight": [(N + 8, K), (N, K + 8)]},
    "gemm_softmax": {"bias": [(M,)], "b": [(N, K)], "out": [(N, M)]},
    "gemm_layernorm_gemm": {
        **{name: [(N,)] for name in ("gamma", "beta", "bias0")},
        **{"b0": [(HIDDEN, K)], "b1": [(N, HIDDEN)], "bias1": [(HIDDEN,)], "residual": [(M, N)], "out": [(M, HIDDEN)]},
    },
}


@pytest.mark.parametrize(
    ("operation", "name", "shape"),
    [(it, name, shape) for it, wrong in WRONG_SHAPES.items() for name, shapes in wrong.items() for shape in shapes],
    ids=str,
)
def test_a_wrong_shape_is_refused_by_name(operation, name, shape):
    assert_refused(operation, {name: np.zeros(shape, np.float16)}, ValueError, rf"\b{name}\b")


@pytest.mark.parametrize(
    ("operation", "changes", "error", "message"),
    [
        ("epilogue", {"shift": np.zeros(N, np.complex64)}, TypeError, "shift.*complex64"),
        ("epilogue", {"skip": None}, TypeError, "skip"),
        ("epilogue", {"floor": "low"}, TypeError, "floor"),
        ("epilogue", {"floor": 1j}, TypeError, "floor"),
        ("prologue", {"noise": np.zeros((M, K), np.complex64)}, TypeError, "noise.*complex64"),
        ("gemm", {"alpha": "1"}, TypeError, "alpha"),
        *((it, {"activation": "swish"}, ValueError, "activation.*'silu'") for it in ("gemm", "linear", "gated_linear")),
        ("gemm_softmax", {"scale": "1"}, TypeError, "scale"),
        ("gemm_layernorm_gemm", {"gamma": None}, TypeError, "gamma"),
        ("gemm_layernorm_gemm", {"norm": "batch"}, ValueError, "norm.*'rms'"),
        ("gemm_layernorm_gemm", {"norm": "rms"}, ValueError, "beta"),
        ("gemm_layernorm_gemm", {"eps": -1.0}, ValueError, "eps"),
        ("gemm_layernorm_gemm", {"return_hidden": "yes"}, ValueError, "return_hidden is 'yes'"),
        *((it, {"tf32": 1}, ValueError, "tf32 is 1") for it in OPERATIONS),
        *((it, {"config": {"stages": 2}}, TypeError, "GemmConfig") for it in OPERATIONS),
        *((it, {"dtype": np.float32}, TypeError, "dtype is float32") for it in OPERATIONS),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_argument_is_refused_by_name(operation, changes, error, message):
    assert_refused(operation, changes, error, message)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64"])
def test_only_real_floating_point_products_are_fused(operation, dtype):
    call = OPERATIONS[operation](SIZES)
    factors = {"a", "b", "x", "weight", "gate_weight", "up_weight", "b0", "b1"} & set(call.operands)
    with pytest.raises(TypeError, match=dtype):
        call.run(**{name: call.operands[name].astype(dtype) for name in factors})


@pytest.mark.parametrize(
    ("fusion", "message"),
    [
        (lambda given: {"epilogue": scaled_relu}, "shift"),
        (lambda given: {"epilogue": scaled_relu(**{name: given[name] for name in ("shift", "skip", "floor")})}, "gain"),
        (lambda given: {"epilogue": scaled_relu(**given, bias=1.0)}, "bias"),
        (lambda given: {"epilogue": lambda acc: acc}, "nbkern.epilogue"),
        (lambda given: {"prologue": lambda x: x}, "nbkern.prologue"),
        (lambda given: {"prologue": scaled_relu(**given)}, "prologue"),
        (lambda given: {"epilogue": perturbed}, "epilogue"),
    ],
    ids=["unbound", "missing", "unknown", "plain epilogue", "plain prologue", "as a prologue", "as an epilogue"],
)
def test_a_function_that_is_badly_bound_is_refused(fusion, message):
    given = {name: x for name, x in OPERATIONS["epilogue"](SIZES).operands.items() if name not in ("a", "b")}
    with pytest.raises(TypeError, match=message):
        nbkern.matmul(*matrices(SIZES), **fusion(given))


def test_an_operand_with_no_role_is_refused():
    def vague(acc, shift):
        return acc + shift

    with pytest.raises(TypeError, match=r"shift.*PerColumn"):
        nbkern.epilogue(vague)


def test_a_prologue_has_one_result():
    def summed(x) -> tuple[nbkern.PerElement, nbkern.RowSum]:
        return x, x

    with pytest.raises(TypeError, match="prologue"):
        nbkern.matmul(*matrices(SIZES), prologue=nbkern.prologue(summed))
