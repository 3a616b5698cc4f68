"""What `FlopCounterMode` counts for each operation: PyTorch's own figure for the same function, unfused.

So a product that a backward pass makes again is not counted, but for attention's scores, and masks take nothing off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from nbkern.ops.functions.marked import with_key
from nbkern.torch import attention_ops, convolutions, experts, fusion, grouped, hidden, loss, serving  # noqa: F401
from nbkern.torch.functions import unpacked

Formula = Callable[..., int]


def _counts(*names: str) -> Callable[[Formula], Any]:
    return register_flop_formula([getattr(torch.ops.nbkern, name) for name in names], get_raw=True)


def _by_weights(x: Tensor, *weights: Tensor) -> int:
    """Each weight meets each row of `x` once."""
    return 2 * x.shape[:-1].numel() * sum(weight.numel() for weight in weights)


@_counts("matmul")
def _product(a: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return 2 * batch.numel() * a.shape[-2:].numel() * b.shape[1:][-1:].numel()


@_counts("fused_matmul")
def _fused_product(tensors: Sequence[Tensor], *_: Any, **__: Any) -> int:
    return _product(*tensors[:2])


@_counts("fused_matmul_backward")
def _fused_gradients(tensors: Sequence[Tensor], *others: Any, **_: Any) -> int:
    wanted, prologue = others[3:5]
    of_a = {0, *range(2, 2 + len(with_key(prologue).signature.operands) if prologue else 0)}
    return _product(*tensors[:2]) * (bool(of_a.intersection(wanted)) + (1 in wanted))


@_counts("linear", "hidden", "hidden_backward", "fp8_linear", "fp8_product", "linear_cross_entropy")
def _layer(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return _by_weights(x, weight)


@_counts("mlp", "gated_linear", "gated_hidden")
def _two_layers(x: Tensor, first: Tensor, second: Tensor, *_: Any, **__: Any) -> int:
    return _by_weights(x, first, second)


@_counts("after_hidden")
def _last_layer(x: Tensor, *others: Any, **_: Any) -> int:
    return _by_weights(x, others[2])


@_counts("linear_cross_entropy_backward")
def _loss_gradients(x: Tensor, weight: Tensor, *others: Any, **_: Any) -> int:
    return _by_weights(x, weight) * sum(others[-1][:2])


@_counts("grouped_matmul")
def _groups(a: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * a.shape[-1]


@_counts("grouped_outer")
def _outer_groups(a: Tensor, b: Tensor, _: Tensor, gather: Tensor | None, *__: Any, **___: Any) -> int:
    return 2 * (a if gather is None else gather).shape[0] * a.shape[1] * b.shape[1]


@_counts("mixture_of_experts", "experts_forward")
def _experts(x: Tensor, picks: Tensor, shares: Tensor, gate: Tensor, up: Any, down: Tensor, *_: Any, **__: Any) -> int:
    return 2 * picks.numel() * sum(it.shape[1:].numel() for it in (gate, up, down) if it is not None)


@_counts("experts_backward")
def _experts_gradients(*inputs: Any, **_: Any) -> int:
    (of_x, _of_shares, of_gate, of_up, of_down), _x, picks, _shares, gate, up, down = inputs[4:11]
    of_hidden = of_x or of_gate or of_up
    times = (gate, of_x + of_gate), (up, of_x + of_up), (down, of_hidden + of_down)
    return 2 * picks.numel() * sum(it.shape[1:].numel() * count for it, count in times if it is not None)


def _by_filters(x: Tensor, result: Tensor, weight: Tensor, settings: Sequence[Any]) -> int:
    """The weight meets each pixel of the result, or of `x` if it is transposed. Its first axis has their channels."""
    is_transposed = settings[-3]
    return 2 * (x if is_transposed else result).numel() * weight.shape[1:].numel()


@_counts("convolution")
def _convolution(x: Tensor, weight: Tensor, *settings: Any, out_val: Tensor) -> int:
    return _by_filters(x, out_val, weight, settings)


@_counts("convolution_backward")
def _convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, wants: Any, *settings: Any, **_: Any) -> int:
    return _by_filters(x, grad, weight, settings) * sum(wants[:2])


def _scores(out: Tensor, k: Tensor, others: Sequence[Any], page_table: Tensor | None = None) -> int:
    """Lengths that cannot be read, as while tracing, are taken to be equal."""
    lengths, query_offsets, key_offsets, layout = *others[3:6], others[13]
    rows, keys = out.shape[:-1].numel(), k.shape[-3 if layout == "bshd" and k.ndim > 2 else -2]
    if query_offsets is None:
        return rows * keys
    if query_offsets.is_meta or is_fake(query_offsets):
        sequences = max(1, query_offsets.shape[0] - 1)
        return rows * (keys // sequences if page_table is None else keys * page_table.shape[-1])
    lengths = lengths if key_offsets is None else key_offsets.diff()
    return out.shape[1] * sum(a * b for a, b in zip(query_offsets.diff().tolist(), lengths.tolist(), strict=True))


@_counts("attention")
def _attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: Sequence[Tensor]) -> int:
    return 2 * _scores(out_val[0], k, others) * (q.shape[-1] + v.shape[-1])


@_counts("served_attention")
def _served_attention(q: Tensor, k: Tensor, v: Tensor, page_table: Any, *others: Any, out_val: Tensor) -> int:
    return 2 * _scores(out_val, k, others, page_table) * (q.shape[-1] + v.shape[-1])


@_counts("attention_backward", "attention_bias_backward")
def _attention_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any, **_: Any) -> int:
    return 2 * _scores(grad, k, others[2:]) * (3 * q.shape[-1] + 2 * v.shape[-1])


@_counts("score_mod_attention")
def _modified_attention(tensors: Any, numbers: Any, kinds: str, _key: str, *settings: Any, out_val: Any) -> int:
    q, k, v, *arrays = unpacked(tensors, numbers, kinds)[:9]
    return 2 * _scores(out_val[0], k, (*arrays, *settings)) * (q.shape[-1] + v.shape[-1])


@_counts("score_mod_attention_backward")
def _modified_attention_gradients(tensors: Any, numbers: Any, kinds: str, count: int, *others: Any, **_: Any) -> int:
    values = unpacked(tensors, numbers, kinds)
    (q, k, v), out = values[:3], values[count - 2]
    return 2 * _scores(out, k, (*values[3:9], *others[2:])) * (3 * q.shape[-1] + 2 * v.shape[-1])
