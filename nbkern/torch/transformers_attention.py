"""The attention function and the mask function that Transformers knows as "nbkern".

A mask means what it means to Transformers' own implementations, and holds all of causality, padding and windows, since
models edit masks and pass them on. The kernels skip the blocks that it excludes.
"""

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from nbkern.torch.attending import attention
from nbkern.torch.refusals import UnsupportedError, refuse_dropout, refuse_gradient

_REFUSED = {
    "s_aux": "attention sinks",
    "cache": "paged caches",
    "block_table": "paged caches",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "head_mask": "masks of heads",
}
# These claim to support sdpa, but put a bias of their own in the place of a missing mask, and so lose causality.
_NEEDING_EVERY_MASK = ("transformers.models.doge.modeling_doge",)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, length, dim) to (batch, length, heads, dim), with no attention weights."""
    refuse_dropout("The model's attention dropout", dropout)
    refuse_gradient("position_bias", position_bias)
    _refuse_others(others, has_mask=attention_mask is not None)
    window = None
    if attention_mask is not None or _implementation_to_follow(type(module).__module__) == "eager":
        is_causal = False
    else:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    mask = _with_bias(attention_mask, position_bias)
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()
    result = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        mask,
        is_causal=bool(is_causal),
        causal_align="bottom_right",  # the queries are the last tokens of the cache
        scale=scaling,
        window=window,
        softcap=softcap,
        layout="bshd",
    )
    return result, None


def make_mask(*, q_length: int, kv_length: int, config: Any = None, **others: Any) -> Tensor | None:
    """(batch, 1, L, S), or None where `attend` needs only the layer's own causality."""
    family = "" if config is None else type(config.get_text_config()).__module__
    implementation = _implementation_to_follow(family.replace(".configuration_", ".modeling_"))
    if implementation is None:
        raise UnsupportedError(
            f"The {config.model_type} model computes its attention itself, and not through AttentionInterface, so "
            'attn_implementation="nbkern" cannot serve it.'
        )
    if implementation == "eager":
        return masking_utils.eager_mask(q_length=q_length, kv_length=kv_length, **others)
    if q_length != 1 and q_length != kv_length:
        others["allow_is_causal_skip"] = False  # for the prompt in a static cache, None would mean the top left
    return masking_utils.sdpa_mask(q_length=q_length, kv_length=kv_length, **others)


@torch.compiler.assume_constant_result
def _implementation_to_follow(module_name: str) -> str | None:
    """Whose masks the models of this module are written for, or None if they would never call `attend`."""
    return _inspect(module_name) if module_name.startswith("transformers.models.") else "sdpa"


@functools.cache
def _inspect(module_name: str) -> str | None:
    if (module := sys.modules.get(module_name)) is None:
        return "sdpa"
    if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return None
    if module_name in _NEEDING_EVERY_MASK:
        return "eager"
    own = [it for it in vars(module).values() if isinstance(it, type) and it.__module__ == module_name]
    return "sdpa" if any(getattr(it, "_supports_sdpa", False) for it in own) else "eager"


def _refuse_others(others: dict[str, Any], has_mask: bool) -> None:
    for name, feature in _REFUSED.items():
        if others.get(name) is not None:
            raise UnsupportedError(f"The model passes {name}, and nbkern's attention has no {feature}.")
    if others.get("output_attentions"):
        raise UnsupportedError('output_attentions is set, and nbkern never stores the weights; use "eager" for them.')
    offsets = others.get("cu_seq_lens_q")
    if offsets is not None and len(offsets) > 2 and not has_mask:
        raise UnsupportedError(
            "cu_seq_lens_q marks packed sequences that no mask keeps apart. For Transformers to make one, pass "
            "position_ids and use_cache=False, and no attention_mask."
        )


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias
