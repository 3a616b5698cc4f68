"""The mask function that Transformers knows as "nbkern". Its masks are eager's, and also carry their meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from nbkern.torch.subclasses import METADATA
from nbkern.torch.transformers.bands import Band, band_of
from nbkern.torch.transformers.own_attention import check_use_of_interface


class Pattern(NamedTuple):
    """Which keys each query sees, in the terms of `nbkern.attention`, aligned to the bottom right."""

    kept: Tensor | None = None  # boolean, (batch, 1, 1 or L, S)
    left: int | None = None
    right: int | None = None
    unwritten: int = 0  # keys at the end of a static cache, which come after the last query
    is_band: bool = True  # `kept` holds nothing but padding
    offsets: Tensor | None = None  # of packed sequences, in the batch's rows laid end to end. `kept` is then None

    def without_offsets(self, batch: int, length: int) -> Pattern:
        """With a matrix that keeps the sequences apart."""
        if self.offsets is None:
            return self
        places = torch.arange(batch * length, dtype=self.offsets.dtype, device=self.offsets.device)
        labels = torch.bucketize(places, self.offsets, right=True).view(batch, 1, length, 1)
        return Pattern(labels == labels.mT, self.left, self.right, is_band=False)


class Mask(Tensor):
    """Eager's additive (batch, 1, L, S) mask, whose elements are made only if the model asks for them.

    Its own storage is one NaN, so that code which evades `__torch_function__` cannot go unnoticed.
    """

    pattern: Pattern
    sizes: tuple[int, int, int, int]
    elements: Tensor | None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)
        if function in _MOVES and isinstance(arguments[0], Mask) and arguments[0].is_intact():
            return _moved(arguments[0], function, _with_elements(arguments[1:]), keywords)
        return function(*_with_elements(arguments), **{name: _with_elements(it) for name, it in keywords.items()})

    def is_intact(self) -> bool:
        """Whether the pattern still holds: the model may write to the elements, or to a view of them."""
        return self.elements is None or (not torch.compiler.is_compiling() and self.elements._version == 0)

    def written_out(self) -> Tensor:
        if self.elements is None:
            if torch.compiler.is_compiling():
                self.elements = _additive(self.pattern, self.sizes, self.dtype, self.device)
            else:
                with torch.inference_mode(False):  # else it would have no version
                    self.elements = _additive(self.pattern, self.sizes, self.dtype, self.device)
        return self.elements


# `torch.compile` asks for most of it when a mask enters a graph.
_METADATA = {*METADATA, Tensor.untyped_storage, vars(torch._C.TensorBase)["requires_grad"].__set__}
# Generation, checkpointing and models that span devices do these to every mask.
_MOVES = {Tensor.to, Tensor.contiguous, Tensor.detach}


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    config: Any = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **request: Any,
) -> Tensor | None:
    """None only where eager's is None too: every query sees every key."""
    check_use_of_interface(config)
    pattern = None
    if allow_is_causal_skip or allow_is_bidirectional_skip:  # else there is an overlay, or a compiled decoding step
        pattern = _band_pattern(q_length, kv_length, allow_is_causal_skip, **request)
    elif q_length == kv_length and not torch.compiler.is_compiling():
        pattern = _packed_pattern(batch_size, q_length, **request)
    if pattern is None:
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": allow_is_bidirectional_skip}
        kept = masking_utils.sdpa_mask(batch_size, q_length, kv_length, device=device, **skips, **request)
        pattern = Pattern(kept, is_band=False)
    if allow_is_bidirectional_skip and pattern.kept is None and pattern.left is None and pattern.right is None:
        return None
    return _new_mask(pattern, (batch_size, 1, q_length, kv_length), dtype, device)


def _band_pattern(
    queries: int,
    keys: int,
    may_be_causal: bool,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    band = band_of(mask_function)
    left, right, unwritten = None, None, 0
    if band is None or band.left is not None or band.right is not None:
        if isinstance(q_offset, Tensor) and is_tracing(q_offset):
            return None
        end = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + queries
        if band is None:
            if not (may_be_causal and local_size is not None and end <= local_size):
                return None
            band = Band(right=0)  # within the first chunk, Transformers promises that a chunked mask is causal
        unwritten = kv_offset + keys - end
        if unwritten < 0 or (unwritten > 0 and (band.right != 0 or unwritten >= keys)):
            return None
        # A bound that excludes nothing would cost the kernels' simplest path.
        left = None if band.left is None or band.left >= keys - unwritten - 1 else band.left
        right = None if band.right is None or (band.right > 0 and band.right >= queries - 1) else band.right
    return Pattern(_real_keys(attention_mask, keys, kv_offset, unwritten), left, right, unwritten)


def _packed_pattern(
    batch: int,
    length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Pattern | None:
    """The host must learn how many sequences there are, which no graph could."""
    if attention_mask is not None or any(isinstance(it, Tensor) or it for it in (q_offset, kv_offset)):
        return None
    band = band_of(mask_function, with_labels=True)
    if band is None or (labels := band.labels) is None or labels.shape != (batch, length) or is_tracing(labels):
        return None
    if not (labels[:, 1:] >= labels[:, :-1]).all():  # else a label might come back
        return None
    starts = torch.nn.functional.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()
    return Pattern(None, band.left, band.right, offsets=offsets)


def _real_keys(attention_mask: Tensor | None, keys: int, offset: int, unwritten: int) -> Tensor | None:
    if attention_mask is None:
        return None
    padded: Any = masking_utils.prepare_padding_mask(attention_mask, keys, offset)
    is_real = padded[:, offset : offset + keys - unwritten]
    if not is_tracing(is_real) and is_real.all():
        return None
    return is_real[:, None, None].to(torch.bool, copy=True)  # the backward pass reads it, maybe after the caller writes


def _new_mask(pattern: Pattern, sizes: tuple[int, int, int, int], dtype: torch.dtype, device: Any) -> Tensor:
    storage = torch.full((), torch.nan, dtype=dtype, device=device)
    if type(storage) is not Tensor:  # `torch.export` has a subclass of its own
        return _additive(pattern, sizes, dtype, device)
    mask = storage.expand(sizes).as_subclass(Mask)
    mask.pattern, mask.sizes, mask.elements = pattern, sizes, None
    return mask


def _additive(pattern: Pattern, sizes: tuple[int, int, int, int], dtype: torch.dtype, device: Any) -> Tensor:
    queries, keys, pattern = sizes[2], sizes[3] - pattern.unwritten, pattern.without_offsets(sizes[0], sizes[2])
    kept = torch.ones((queries, keys), dtype=torch.bool, device=device)
    kept = kept if pattern.left is None else kept.triu(keys - queries - pattern.left)
    kept = kept if pattern.right is None else kept.tril(keys - queries + pattern.right)
    kept = kept if pattern.kept is None else kept & pattern.kept
    kept = torch.nn.functional.pad(kept, (0, pattern.unwritten)).expand(sizes)
    return torch.where(kept, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)


def _moved(mask: Mask, move: Any, arguments: Any, keywords: dict[str, Any]) -> Tensor:
    sample = torch.empty((0, 0, 0, 0), dtype=mask.dtype, device=mask.device)
    moved = move(sample, *arguments, **keywords)
    if moved.dtype != mask.dtype or keywords.get("copy"):
        return move(mask.written_out(), *arguments, **keywords)
    if moved.device == mask.device:
        return mask
    kept, offsets = (None if it is None else it.to(moved.device) for it in (mask.pattern.kept, mask.pattern.offsets))
    return _new_mask(mask.pattern._replace(kept=kept, offsets=offsets), mask.sizes, mask.dtype, moved.device)


def _with_elements(value: Any) -> Any:
    if isinstance(value, Mask):
        return value.written_out()
    return type(value)([_with_elements(it) for it in value]) if type(value) in (list, tuple) else value
