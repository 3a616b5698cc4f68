"""Products with something fused: `gemm`, `linear`, `gated_linear`, `gemm_softmax` and `gemm_layernorm_gemm`."""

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

    The product may be complex, which only `a`, `b`, `dtype` and `out` decide. `alpha`, `beta`, `c` and `bias` may then
    be complex too, and there is no activation. They take one more pass over the result, with scratch if `out` is `c`.

    Args:
        a, b: As for `nbkern.matmul`, in floats. As in BLAS, `alpha=0` ignores their values, even NaN.
        c: Broadcasts to the result. With `beta=0` it is not read.
        alpha, beta: Numbers or 0-d arrays. `beta` is 1 by default.
        bias: (..., N). It may be float32 beside 16-bit matrices.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        (..., M, N), in the type of the product.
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
    """`activation(x @ weight.T + bias) + residual`, for real floats.

    Args:
        x: (..., inputs).
        weight: (outputs, inputs), an array or an `nbkern.PackedWeight`.
        bias: (outputs,). It may be float32 beside 16-bit matrices.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
        residual: (..., outputs).
        rms_weight, rms_eps: With `rms_weight`, `x` stands for `rms_norm(x, rms_weight, eps=rms_eps)`. The kernel for
            few rows does that in the same launch, for up to 4 rows and 16,384 elements.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        (..., outputs).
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
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`, as in SwiGLU.

    With dense 16-bit weights and more than 32 rows, it is one product on the tensor cores, which reads `x` once. So it
    is in the kernel for few rows, if both weights have the same format and kind of scales. Otherwise it is two
    products.

    Args:
        x: (..., inputs).
        gate_weight, up_weight: (outputs, inputs), arrays or `nbkern.PackedWeight` objects.
        activation, rms_weight, rms_eps, out, dtype, tf32, config, stream: As for `nbkern.linear`.

    Returns:
        (..., outputs).
    """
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
    """`softmax(scale * a @ b + bias)`, along the last axis. No score is rounded before a maximum is subtracted.

    Args:
        a, b: As for `nbkern.matmul`, in real floats. `b` cannot be a vector.
        scale: A number or a 0-d array.
        bias: Broadcasts to the result. -inf excludes a column.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        (..., M, N), whose rows add up to 1.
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
    """`norm(h) @ b1 + bias1`, where `h = a @ b0 + bias0 + residual` is normalized along its last axis.

    A large mean in `h` does not cancel, and beside float16 operands `h` keeps float32's range. A row whose sum of
    squares overflows float32 is normalized to zeros, as the formula in float32 would do.

    Args:
        a, b0, b1: (..., M, K), (..., K, H) and (..., H, N), in real floats.
        gamma, beta: (H,), the gain and the shift. `beta` may be None.
        eps: Added to the variance, or to the mean square.
        bias0, bias1, residual: (H,), (N,) and (..., M, H).
        norm: "layer", or "rms", which takes `beta=None`.
        return_hidden: Whether to return `h` too, in the matrices' common type.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        (..., M, N), or `(result, h)`.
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
