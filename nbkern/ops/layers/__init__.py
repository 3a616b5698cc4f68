"""Products with something fused: `gemm`, `linear`, `gated_linear`, `gemm_softmax` and `gemm_layernorm_gemm`.

Each takes `matmul`'s keywords `out`, `dtype`, `tf32`, `config` and `stream`.
"""

from __future__ import annotations

from typing import Any

from nbkern.launch.entry import Operation, is_number, run
from nbkern.ops.functions.marked import with_operands
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.planner import ProductKeywords
from nbkern.ops.layers import functions
from nbkern.ops.layers.complex_gemm import COMPLEX, plan_gemm, split_numbers
from nbkern.ops.layers.layernorm import LayerNormKeywords, plan_layernorm
from nbkern.ops.layers.softmax import plan_softmax
from nbkern.ops.layers.weights import plan_linear
from nbkern.ops.on_dask import DaskArrayError, lazy

_GEMM = Operation("gemm", ("a", "b"), with_operands(plan_gemm), ProductKeywords, takes_packed=("b",))
_LINEAR = Operation("linear", ("x", "weight"), with_operands(plan_linear), ProductKeywords, takes_packed=("weight",))
_PAIR = "gate_weight", "up_weight"
_GATED = Operation("gated_linear", ("x", *_PAIR), with_operands(plan_linear), ProductKeywords, takes_packed=_PAIR)
_SOFTMAX = Operation("gemm_softmax", ("a", "b"), with_operands(plan_softmax), ProductKeywords)
_LAYERNORM = Operation("gemm_layernorm_gemm", ("a", "b0", "b1"), with_operands(plan_layernorm), LayerNormKeywords)


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1.0,
    beta: Any = None,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """`activation(alpha * a @ b + beta * c + bias)`.

    Args:
        a, b: As for `matmul`. With `alpha=0` their values are ignored, even NaN.
        c: Broadcasts to the result. With `beta=0` it is not read.
        alpha, beta: Numbers or 0-d arrays. `beta` is 1 by default. Like `c` and `bias`, they may be complex if the
            product is.
        bias: (..., N).
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None. A complex product takes none.
    """
    is_unread = beta is not None and (is_number(beta) or isinstance(beta, COMPLEX)) and beta == 0
    if c is None and beta is not None and not is_unread:
        raise ValueError(f"beta is {beta!r}, but there is no c for it to multiply; pass c, or leave beta out.")
    operands = {"alpha": alpha, "beta": 1.0 if beta is None else beta, "c": None if is_unread else c, "bias": bias}
    split_numbers(operands)
    return run(_GEMM, (a, b), out, (dtype, tf32, config, functions.gemm(activation)), stream, None, operands)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    rms_weight: Any = None,
    rms_eps: float = 1e-6,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """`activation(x @ weight.T + bias) + residual`.

    Args:
        x: (..., inputs).
        weight: (outputs, inputs).
        bias: (outputs,).
        activation: As for `gemm`.
        residual: (..., outputs).
        rms_weight, rms_eps: With the first, `x` stands for `rms_norm(x, rms_weight, eps=rms_eps)`.
    """
    norm = None if rms_weight is None else {"rms_weight": rms_weight, "rms_eps": rms_eps}
    try:
        if bias is None and activation is None and residual is None:
            return run(_LINEAR, (x, weight), out, (dtype, tf32, config), stream, None, norm)
        operands = {"bias": bias, "residual": residual, **(norm or {})}
        return run(
            _LINEAR, (x, weight), out, (dtype, tf32, config, functions.linear(activation)), stream, None, operands
        )
    except DaskArrayError:
        pass
    return lazy().linear(x, weight, bias, activation, residual, rms_weight, out, dtype, tf32, config, stream)


def gated_linear(
    x: Any,
    gate_weight: Any,
    up_weight: Any,
    *,
    activation: str | None = "silu",
    rms_weight: Any = None,
    rms_eps: float = 1e-6,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`, reading `x` once. The arguments are as for `linear`."""
    norm = None if rms_weight is None else {"rms_weight": rms_weight, "rms_eps": rms_eps}
    settings = dtype, tf32, config, functions.gated(activation)
    return run(_GATED, (x, gate_weight, up_weight), out, settings, stream, None, norm)


def gemm_softmax(
    a: Any,
    b: Any,
    *,
    scale: Any = 1.0,
    bias: Any = None,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """`softmax(scale * a @ b + bias)`, along the last axis.

    Args:
        a, b: As for `matmul`, but `b` cannot be a vector.
        scale: A number or a 0-d array.
        bias: Broadcasts to the result. -inf excludes a column.
    """
    settings = dtype, tf32, config, functions.score
    return run(_SOFTMAX, (a, b), out, settings, stream, None, {"scale": scale, "bias": bias})


def gemm_layernorm_gemm(
    a: Any,
    b0: Any,
    gamma: Any,
    beta: Any,
    b1: Any,
    *,
    eps: Any = 1e-5,
    bias0: Any = None,
    bias1: Any = None,
    residual: Any = None,
    norm: str = "layer",
    return_hidden: bool = False,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """`norm(h) @ b1 + bias1`, with `h = a @ b0 + bias0 + residual` normalized along its last axis as PyTorch does.

    Args:
        a, b0, b1: (..., M, K), (..., K, H) and (..., H, N).
        gamma, beta: (H,), the gain and the shift. `beta` may be None.
        eps: Added to the variance, or to the mean square.
        bias0, bias1, residual: (H,), (N,) and (..., M, H).
        norm: "layer" or "rms", which takes `beta=None`.
        return_hidden: Whether to give `(result, h)`.
    """
    if not isinstance(norm, str) or norm not in ("layer", "rms"):
        raise ValueError(f"norm is {norm!r}; it must be 'layer' or 'rms'.")
    if norm == "rms" and beta is not None:
        raise ValueError("beta is given, but norm='rms' has no shift; pass None.")
    if is_number(eps) and not eps >= 0:
        raise ValueError(f"eps is {eps!r}; it must be 0 or more.")
    normalize = functions.rms_norm if norm == "rms" else functions.layer_norm
    fused = functions.hidden, normalize, None if bias1 is None else functions.add_bias
    operands = {"bias0": bias0, "residual": residual, "gamma": gamma, "eps": eps, "beta": beta, "bias1": bias1}
    return run(_LAYERNORM, (a, b0, b1), out, (dtype, tf32, config, return_hidden, *fused), stream, None, operands)
