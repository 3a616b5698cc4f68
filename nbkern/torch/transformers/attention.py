"""The attention function that Transformers knows as "nbkern". As in eager attention, only the mask excludes keys."""

import math
from typing import Any

import torch
from torch import Tensor

from nbkern.torch.attending import attention, attention_varlen
from nbkern.torch.refusals import UnsupportedError
from nbkern.torch.transformers.eager import judge
from nbkern.torch.transformers.masks import Mask, Pattern

_EVERY_KEY = Pattern()


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    """From (batch, heads, length, dim) to (batch, length, heads, dim), with no attention weights."""
    settings = settings_of(module, query, attention_mask is not None, keywords)
    pattern, bias = _pattern(attention_mask, query, key), settings.get("position_bias")
    if bias is not None:
        pattern = pattern.without_offsets(query.shape[0], query.shape[2])
    kept, left, right, unwritten, is_band, offsets = pattern
    is_whole = is_band and kept is None and offsets is None
    if is_whole and (marked := keywords.get("cu_seq_lens_q")) is not None and len(marked) > 2:
        raise UnsupportedError(
            "cu_seq_lens_q marks packed sequences that no mask keeps apart. For Transformers to make one, pass "
            "position_ids and use_cache=False, and no attention_mask."
        )
    if unwritten:
        keys = key.shape[2] - unwritten
        key, value, bias = key[:, :, :keys], value[:, :, :keys], None if bias is None else bias[..., :keys]
    mask = _with_bias(kept, bias)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        mask = mask.float()
    q, k, v = (it.transpose(1, 2) for it in (query, key, value))
    is_causal, scale, softcap = right == 0, settings.get("scaling"), settings.get("softcap")
    window = None if left is None and not right else (left, right)
    keywords = {"is_causal": is_causal, "scale": scale, "window": window, "softcap": softcap}
    keywords |= {
        "sinks": settings.get("s_aux"),
        "dropout_p": settings.get("dropout", 0.0),
        "causal_align": "bottom_right",
    }
    if offsets is not None:
        packed = attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, offsets, **keywords)
        return packed.unflatten(0, q.shape[:2]), None
    return attention(q, k, v, mask, layout="bshd", **keywords), None


def settings_of(layer: Any, query: Tensor, has_mask: bool, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that the layer's eager attention would apply. Refuses a call in which it would do more."""
    if keywords.get("output_attentions"):
        raise UnsupportedError('output_attentions is set, and nbkern never stores the weights; use "eager" for them.')
    given = tuple([name for name, it in keywords.items() if it is not None and (name != "dropout" or it)])
    drops = "dropout" in given and getattr(layer, "training", False)
    refusal, applied, attributes = judge(type(layer), given, has_mask, drops)
    if attributes is None and not has_mask:  # with no eager attention to go by, a missing mask could mean either
        is_causal = keywords["is_causal"] if "is_causal" in given else getattr(layer, "is_causal", True)
        if is_causal or "sliding_window" in given:
            refusal = "has is_causal or sliding_window, but passes no mask, from which alone nbkern takes them"
    for name in attributes or ():
        found, meant = getattr(layer, name, None), keywords.get("s_aux") if name == "sinks" else None
        is_as_judged = found == query.shape[-1] if name == "head_dim" else found is meant
        if not is_as_judged:
            refusal = f"has an eager attention that uses the layer's {name}, which nbkern's does not"
    if refusal is not None:
        raise UnsupportedError(f"{type(layer).__name__} {refusal}.")
    return {name: keywords[name] for name in applied if name != "dropout" or drops or attributes is None}


def _pattern(mask: Tensor | None, query: Tensor, key: Tensor) -> Pattern:
    if mask is None:
        return _EVERY_KEY
    if isinstance(mask, Mask):
        fits_batch = mask.pattern.offsets is None or mask.sizes[0] == query.shape[0] == key.shape[0]
        if mask.is_intact() and fits_batch and mask.sizes[2] == query.shape[2] and mask.sizes[3] == key.shape[2]:
            return mask.pattern
        mask = mask.written_out()
    return Pattern(mask, is_band=False)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias
