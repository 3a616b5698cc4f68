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
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis.

    The arithmetic is float32, or float64 for a float64 `x`, and each result is rounded once. So with a residual, the
    norm is that of the unrounded sum.

    Args:
        x: (..., width), in float16, bfloat16, float32 or float64.
        weight: (width,), in any of those types.
        eps: A number, 0 or more.
        residual: An array with the dtype of `x` that broadcasts to it, and is added first.
        out: An array to fill with the norm. If it is the same view as `x` or `residual`, it is written in place. Any
            other overlap takes a copy.
        stream: As for `nbkern.matmul`.

    Returns:
        The norm, with the shape and dtype of `x`. With a residual, `(norm(x + residual), x + residual)`.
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
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis.

    It stays accurate where the mean is far larger than the spread, and a constant row gives the bias. `bias` is like
    `weight`, and the other arguments and the result are as for `nbkern.rms_norm`.
    """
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
    """Rotary position embedding of the first R elements of each head. The others are copied.

    A pair (a, b) becomes `(a * cos - b * sin, b * cos + a * sin)`, in float32 or, for a float64 `x`, in float64.

    Args:
        x: (..., heads, L, dim) or (L, dim), in float16, bfloat16, float32 or float64.
        cos, sin: (positions, R / 2), in any of those types.
        positions: Each token's row of the tables, int32 or int64, which broadcasts to (..., L). By default 0 to L - 1.
            One outside the tables is refused on the host. On the device, its cosines and sines read as zero.
        interleaved: Whether element 2i pairs with 2i + 1, as in GPT-J. Otherwise i pairs with i + R / 2, as in Llama.
        layout: "bhsd", or "bshd" for an `x` that is (..., L, heads, dim).
        out, stream: As for `nbkern.rms_norm`.

    Returns:
        An array with the shape and dtype of `x`.
    """
    return run(_ROPE, (x, cos, sin), out, (interleaved, layout, 1.0), stream, {"positions": positions})


def rope_back(x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: bool, layout: str) -> Any:
    """By the opposite angles, which gives `rope`'s gradient."""
    return run(_ROPE, (x, cos, sin), None, (interleaved, layout, -1.0), None, {"positions": positions})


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
    """Draws an index from the softmax of each row, after `temperature`, `top_k` and `top_p`, in that order.

    Each of those, and `seed` and `offset`, is a number or an array that broadcasts to the rows. A bad value is refused
    on the host. A draw depends only on its row's logits, its keywords and its index among the rows in C order, though a
    later version may draw otherwise. Among equal logits, the lower index comes first.

    A logit of -inf is never drawn beside a finite one. A row with NaN or +inf, or of -inf alone, gives its argmax as
    NumPy would.

    Args:
        logits: (..., vocabulary), in float16, bfloat16 or float32, or in float64, which is rounded to float32.
        seed, offset: Integers of 64 bits. Keep the seed, and count steps in the offset. While a graph is captured, one
            of them must be a device array, unless `temperature` is the number 0.
        temperature: Divides the logits. 0 gives the argmax, and on the device so does a negative one or NaN.
        top_k: Keeps so many of the largest. The vocabulary's size or more keeps all, and on the device so does 0 or
            less.
        top_p: Keeps the fewest of those whose renormalized mass reaches it, and 1 keeps all. On the device, more than 1
            keeps all, and 0 or less, or NaN, gives the argmax.
        out, stream: As for `nbkern.matmul`.

    Returns:
        An int32 for each row.
    """
    keywords = {"seed": seed, "offset": offset, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    operation = _FROZEN_SAMPLE if is_frozen(seed, offset, temperature) else _SAMPLE
    return run(operation, (logits,), out, (), stream, None, keywords)
