"""The attention function that Transformers knows as "paged|nbkern", for continuous batching."""

from typing import Any

import torch
from torch import Tensor

from nbkern.torch.autocast import narrowed
from nbkern.torch.refusals import UnsupportedError
from nbkern.torch.serving import served_attention_op
from nbkern.torch.transformers.attention import settings_of

_OF_THE_BATCH = {
    *("cache", "read_index", "write_index", "block_table"),
    *("max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args"),
}
_NO_WINDOW = 1  # in the cache's list


def attend_to_pages(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    """From (1, heads, all sequences' tokens, dim) to (1, tokens, heads, dim). The new keys join the cache."""
    cache: Any = keywords.get("cache")
    settings = settings_of(
        module, query, True, {name: it for name, it in keywords.items() if name not in _OF_THE_BATCH}
    )
    _check(cache, attention_mask, settings, keywords)
    layer, starts = module.layer_idx, keywords["cu_seq_lens_q"]
    (group, place), window = cache.layer_index_to_group_indices[layer], cache.sliding_windows[layer]
    kind = "full_attention" if window == _NO_WINDOW else "sliding_attention"
    key_starts, longest = (
        it[kind] if isinstance(it, dict) else it for it in (keywords["cu_seq_lens_k"], keywords["max_seqlen_k"])
    )
    slots = keywords["read_index"]
    # A window's pages are a ring, whose new keys overwrite some that are still needed. So Transformers copies those.
    is_read_in_place = window == _NO_WINDOW and slots[group].numel() > 0
    unread = [it[:0] for it in slots] if is_read_in_place else slots
    key, value = cache.update(key, value, layer, unread, keywords["write_index"])
    table = lengths = None
    if is_read_in_place:
        key, value = (it[place].unflatten(0, (-1, cache.block_size)) for it in (cache.key_cache, cache.value_cache))
        table, lengths, key_starts = (
            _page_table(slots[group], key_starts, longest, cache.block_size),
            key_starts.diff(),
            None,
        )
    (query,), left = narrowed(query[0].transpose(0, 1)), None if window == _NO_WINDOW else window - 1
    arrays = table, None, settings.get("s_aux"), None, lengths, starts, key_starts
    options = True, "bottom_right", settings.get("scaling"), left, None, settings.get("softcap"), 0.0, "bshd"
    return served_attention_op(query.to(key.dtype), key, value, *arrays, *options)[None], None


def _check(cache: Any, mask: Tensor | None, settings: dict[str, Any], keywords: dict[str, Any]) -> None:
    if not hasattr(cache, "layer_index_to_group_indices"):
        raise UnsupportedError(
            '"paged|nbkern" got no paged cache of the kind that it knows. It serves generate_batch; for any other '
            'call, choose "nbkern".'
        )
    for name, it in {"attention_mask": mask, "block_table": keywords.get("block_table"), **settings}.items():
        if name in ("attention_mask", "block_table", "position_bias", "dropout") and it is not None:
            raise UnsupportedError(f'The layer passes {name}, which "paged|nbkern" does not take.')


def _page_table(slots: Tensor, starts: Tensor, longest: int, page_size: int) -> Tensor:
    """From the slot of each key, one sequence's after another's. Entries beyond a sequence's end are never read."""
    firsts = starts[:-1, None] + torch.arange(0, longest, page_size, device=slots.device)
    return slots[firsts.clamp_(max=len(slots) - 1)] // page_size
