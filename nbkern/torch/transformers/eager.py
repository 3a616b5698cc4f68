"""Judges a class of layers by its eager attention function: what that reads, and whether it has nbkern's formula."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

_COMPUTED = ("dropout", "scaling", "softcap", "position_bias", "s_aux")
# They repeat the mask, for the implementations that take none, or they are not about attention's result.
_HARMLESS = {
    *("is_causal", "sliding_window", "position_ids", "cache_position"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("deterministic", "use_cache", "return_dict", "num_items_in_batch"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
# Eager attention gets the same effect in another way, so its ignoring them proves nothing.
_FEATURES = {
    **dict.fromkeys(("cache", "block_table"), 'paged caches, unless its name is "paged|nbkern"'),
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "head_mask": "masks of heads",
}
_HEADS, _QUERIES, _KEYS, _DIM = 2, 3, 5, 4

# Why the call is refused, or None; the keywords that count; and the attributes of the layer that its eager function
# reads, or None if it has no such function. A plain tuple, which `torch.compile` takes as a constant.
Verdict = tuple[str | None, tuple[str, ...], tuple[str, ...] | None]


@torch.compiler.assume_constant_result
def judge(kind: type, given: tuple[str, ...], has_mask: bool, drops: bool) -> Verdict:
    """For a call by a layer of this class, in which the keywords `given` have values. It `drops` if it trains."""
    return _judge(kind, given, has_mask, drops)


@functools.cache
def _judge(kind: type, given: tuple[str, ...], has_mask: bool, drops: bool) -> Verdict:
    callers = list(_callers_of_interface(kind))
    functions = list(dict.fromkeys(it for caller in callers for it in _attention_functions_named_by(caller)))
    if len(functions) > 1:
        return f"chooses its eager attention among {' and '.join(it.__name__ for it in functions)}", (), ()
    eager = inspect.unwrap(functions[0]) if functions else None
    read = set() if eager is None else set(_strings_in(tuple(it.argval for it in dis.get_instructions(eager))))
    may_read_any = eager is None or inspect.getfullargspec(eager).varkw in read
    spelled = {word for caller in callers for word in _strings_in(caller.__code__.co_consts)}
    if "sinks" in read:  # as the layer's attribute
        read.add("s_aux")
    for name in given:
        if name == "s_aux" and not (may_read_any or name in read):
            return "passes s_aux, sinks that its eager attention does not use", (), ()
        if name in _FEATURES:
            return f"passes {name}, and nbkern's attention has no {_FEATURES[name]}", (), ()
        # What the layer only hands on, and eager does not read, was meant for another part of the model.
        is_suspect = (may_read_any or name in spelled) and name not in _HARMLESS
        if name not in _COMPUTED and (name in read or is_suspect):
            return f"passes {name}, which nbkern's attention does not know", (), ()
    applied = tuple(name for name in _COMPUTED if name in given and (may_read_any or name in read))
    if eager is None:
        return None, applied, None
    layer = _StandIn(training=drops)
    with ThreadPoolExecutor(1) as thread:  # out of reach of the caller's autocast, tracing and other modes
        if thread.submit(_agrees, functions[0], layer, applied, has_mask).result():
            return None, applied, tuple(layer.read)
    uses = "".join(f", with the layer's {name}" for name in layer.read if name != "head_dim")
    return f"has an eager attention, {eager.__name__}, that computes something else than nbkern's{uses}", (), ()


def _callers_of_interface(kind: type) -> Iterator[Any]:
    found = set()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            method = inspect.unwrap(member) if inspect.isfunction(member) and name not in found else None
            if inspect.isfunction(method) and any(
                isinstance(it, AttentionInterface) for it in _globals_named_by(method)
            ):
                found.add(name)  # it overrides those of later bases
                yield method


def _attention_functions_named_by(method: Any) -> Iterator[Callable[..., Any]]:
    """Those that start as the interface's do: a layer, queries, keys, values and a mask."""
    for value in filter(inspect.isfunction, _globals_named_by(method)):
        parameters = list(inspect.signature(value).parameters)
        if len(parameters) >= 5 and parameters[3].startswith("v") and "mask" in parameters[4]:
            yield value


def _globals_named_by(function: Any) -> list[Any]:
    return [function.__globals__.get(name) for name in function.__code__.co_names]


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _strings_in(part)


class _StandIn:
    """For a layer. Whatever else it is asked for is noted, so that real layers can be held to the answer."""

    num_key_value_groups = 1

    def __init__(self, training: bool) -> None:
        self.training = training
        self.read: dict[str, None] = {}
        self.answers: dict[str, Any] = {"head_dim": _DIM}

    def __getattr__(self, name: str) -> Any:
        self.read[name] = None
        return self.answers.get(name)


class _FixedDropout(TorchFunctionMode):
    """Puts factors that depend on an element's place where PyTorch's dropout has random ones."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return (_dropped if function is torch.nn.functional.dropout else function)(*arguments, **keywords or {})


def _dropped(weights: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    return weights * (1 + p * torch.arange(weights.shape[-1], device="cpu")) if training else weights


def _agrees(eager: Callable[..., Any], layer: _StandIn, applied: tuple[str, ...], has_mask: bool) -> bool:
    draw = functools.partial(torch.randn, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    q, k, v = (draw(2, _HEADS, length, _DIM) for length in (_QUERIES, _KEYS, _KEYS))
    q[0, ..., 0] = k[0, ..., 0] = 20.0  # scores that meet a cap or a clamp which the function keeps to itself
    mask, bias = draw(2, 1, _QUERIES, _KEYS), draw(1, _HEADS, _QUERIES, _KEYS)
    samples = {"dropout": 0.5, "scaling": 0.7, "softcap": 1.5, "position_bias": bias, "s_aux": draw(_HEADS)}
    keywords: dict[str, Any] = {"scaling": None} | {name: samples[name] for name in applied}
    scores = q @ k.mT * (keywords["scaling"] or _DIM**-0.5)
    if cap := keywords.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    scores = scores + mask * has_mask + keywords.get("position_bias", 0)
    lse = scores.logsumexp(-1, keepdim=True)
    if "s_aux" in keywords:
        layer.answers["sinks"], lse = keywords["s_aux"], lse.logaddexp(keywords["s_aux"][:, None, None])
    expected = (_dropped((scores - lse).exp(), keywords.get("dropout", 0), layer.training) @ v).transpose(1, 2)
    try:
        with _FixedDropout():
            result = eager(layer, q, k, v, mask if has_mask else None, **keywords)[0]
    except Exception:  # it needs more than the stand-in has
        return False
    return result.shape == expected.shape and torch.allclose(result.double(), expected, atol=1e-3)
