"""`rms_norm`, `layer_norm`, `rope` and `sample`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nbkern.launch.entry import Operation, run
from nbkern.ops.rowwise.norms import plan_layer_norm, plan_rms_norm
from nbkern.ops.rowwise.rotation import check_host_positions, plan_rope
from nbkern.ops.rowwise.sampling import check_host_keywords, is_frozen, plan_sample

_RMS_NORM = Operation("rms_norm", ("x",), plan_rms_norm)
_LAYER_NORM = Operation("layer_norm", ("x",), plan_layer_norm)
_ROPE = Operation("rope", ("x", "cos", "sin"), plan_rope, check_values=check_host_positions)
_SAMPLE = Operation("sample", ("logits",), plan_sample, check_values=check_host_keywords)
_FROZEN_SAMPLE = replace(
    _SAMPLE,
    capture_refusal="seed and offset are Python numbers, so every replay of the graph that is being captured would "
    "repeat this draw. Pass one of them as a device array, and change it between replays.",
)


def rms_norm(
    x: Any, weight: Any = None, *, eps: float = 1e-6, residual: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, in `x`'s dtype.

    Args:
        x: (..., width), of float16, bfloat16, float32 or float64.
        weight: (width,), of any of those types.
        eps: A number, 0 or more.
        residual: An array of `x`'s dtype that broadcasts to it, and is added first.
        out: An array of `x`'s shape and dtype, to fill with the norm. It may be strided, or overlap an input.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.

    Returns:
        The norm or, with a residual, `(norm(x + residual), x + residual)`.
    """
    return run(_RMS_NORM, (x,), out, (), stream, {"weight": weight, "residual": residual}, {"eps": eps})


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis. The rest is as for `rms_norm`."""
    further = {"weight": weight, "bias": bias, "residual": residual}
    return run(_LAYER_NORM, (x,), out, (), stream, further, {"eps": eps})


def rope(
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    *,
    interleaved: bool = False,
    layout: str = "bhsd",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Turns pairs among the first R elements of each head, by the angles of the token's position.

    Args:
        x: (..., heads, L, dim), or with `layout="bshd"` (..., L, heads, dim); float16, bfloat16, float32 or float64.
        cos: (positions, R / 2), of any of those types. So is `sin`.
        positions: (..., L), int32 or int64: each token's row of the tables. By default 0 to L - 1.
        interleaved: Whether element 2i turns with 2i + 1. Otherwise i turns with i + R / 2.
        out: An array of `x`'s shape and dtype. It may be strided, or overlap an input.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.
    """
    return run(_ROPE, (x, cos, sin), out, (interleaved, layout), stream, {"positions": positions})


def sample(
    logits: Any,
    *,
    seed: Any,
    offset: Any = 0,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Draws an int32 index from the softmax of each row. It depends only on that row's logits, keywords and index.

    Each keyword but `out` and `stream` is a number, or an array that broadcasts to the rows.

    Args:
        logits: (..., vocabulary), of float16, bfloat16, float32 or float64.
        seed: An integer of 64 bits. So is `offset`, which counts the steps that share a seed. While a graph is
            captured, one of them must be a device array.
        temperature: Divides the logits. 0 gives the argmax.
        top_k: Keeps so many of the largest. Ties go to the lower index.
        top_p: Then keeps the fewest of those whose renormalized mass reaches it.
        out: An int32 array of the rows' shape.
        stream: A framework's stream, an object with `__cuda_stream__` or a handle. By default, the operands' own.
    """
    keywords = {"seed": seed, "offset": offset, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    operation = _FROZEN_SAMPLE if is_frozen(seed, offset, temperature) else _SAMPLE
    return run(operation, (logits,), out, (), stream, None, keywords)
