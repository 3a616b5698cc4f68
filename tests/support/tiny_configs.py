"""Shrinks the default configuration of any Transformers model, by the names of its fields."""

import copy
import dataclasses
import functools
import re
from typing import NamedTuple

from transformers import BertConfig, PreTrainedConfig, ResNetConfig, ViTConfig, Wav2Vec2Config

HEADS, HEAD_DIM, WINDOW, MOST_LAYERS = 2, 16, 4, 8

LAYERS = re.compile(r"(^|_)(n|num)_(\w+_)?layers?$|(coder|former|text|vision)_layers$|^(depth|layers|num_blocks)$")
NOT_LAYERS = re.compile(r"shared|nextn|mtp|dense|conv|lstm|residual|feat|skip")
KEY_HEADS = re.compile(r"(key_value|kv)_heads$|num_query_groups")
QUERY_HEADS = re.compile(r"(^|_)(n_heads?|num_heads|attention_heads|attn_heads)$")
HEAD_SIZE = re.compile(r"(^|_)(head_dim|d_kv|kv_channels|head_size|d_head|dim_head)$")
WIDTH = re.compile(r"(^|_)(hidden_size|d_model|n_embd|embed_dim|hidden_dim|emb_dim|embedding_(size|dim))$|^dim$")
WINDOWS = re.compile(r"^(sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size)$")
LIMITS = {
    r"intermediate_(size|dim)|ffn_(dim|hidden)|(^|_)(d_ff|dff|n_inner|d_inner|mlp_dim)$|feedforward|lora_rank": 32,
    r"(^|_)(num|n)_(local_|routed_)?experts$": 4,
    r"experts_per_tok|top_?k(_experts)?$|^moe_k$": 2,
    r"^(n_groups?|topk_group|mamba_n_groups|n_shared_experts)$": 1,
    r"^(hidden_size_per_layer_input|mamba_d_state|mamba_chunk_size|prediction_length)$": 8,
    r"^(max_source_positions|entity_vocab_size)$": 64,
    r"^image_token_(id|index)$": 20,
    r"^num_kv_shared_layers$": 0,
}


def _part(kind, **changes):
    return kind(**_fields(kind(), ATTEMPTS[0]), **changes).to_dict()


def _with_decoder(encoder):
    return {"encoder": _part(encoder), "decoder": _part(BertConfig, is_decoder=True, add_cross_attention=True)}


# What these need and have no default for, or what no rule below gets right.
NEEDS = {
    "audio-spectrogram-transformer": lambda: {"max_length": 36},
    "bamba": lambda: {"attn_layer_indices": [1]},
    "blt": lambda: {"encoder_hash_byte_group_vocab": 64},
    "chameleon": lambda: {"vocabulary_map": {"<image>": 30}},
    "codegen": lambda: {"n_head": 4, "n_embd": 64, "rotary_dim": 8},
    "dbrx": lambda: {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "diffusion_gemma": lambda: {"vision_config": {"num_hidden_layers": 1, "position_embedding_size": 4}},
    "deepseek_ocr2_text": lambda: {"mlp_layer_types": ["dense", "dense"]},
    "encoder-decoder": lambda: _with_decoder(BertConfig),
    "esm": lambda: {"vocab_size": 32, "pad_token_id": 1},
    "falcon_h1": lambda: {"mamba_d_ssm": 4 * HEAD_DIM},
    "gemma3": lambda: {"mm_tokens_per_image": 4},
    "granitemoehybrid": lambda: {"layer_types": ["mamba", "attention"]},
    "grounding-dino": lambda: {"num_queries": 8},
    "lfm2_moe": lambda: {"layer_types": ["conv", "full_attention"]},
    "mamba2": lambda: {"expand": 1},
    "mm-grounding-dino": lambda: {"num_queries": 8},
    "pix2struct_text_model": lambda: {"initializer_range": 0.02},
    "speech-encoder-decoder": lambda: _with_decoder(Wav2Vec2Config),
    "vision-encoder-decoder": lambda: _with_decoder(ViTConfig),
    "vision-text-dual-encoder": lambda: {"vision_config": _part(ViTConfig), "text_config": _part(BertConfig)},
    "xmod": lambda: {"default_language": "en_XX"},
    "zamba": lambda: {
        "num_hidden_layers": 6,
        "layers_block_type": None,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
}


class Attempt(NamedTuple):
    head_dim: int | None = HEAD_DIM  # None keeps the size of the heads, on which rotary sections depend
    narrows: bool = True
    shortens: bool = True
    fills: bool = False  # the sizes that are None


# Ever milder, since some sizes depend on others in ways that their names do not tell.
ATTEMPTS = (
    Attempt(),
    Attempt(head_dim=None),
    Attempt(fills=True),
    Attempt(shortens=False),
    Attempt(narrows=False),
    Attempt(narrows=False, shortens=False),
)


def tiny_configs(kind):
    """Functions that make one, or raise an error."""
    return [functools.partial(_tiny, kind, attempt) for attempt in ATTEMPTS]


def _tiny(kind, attempt):
    try:
        default = kind()
    except Exception:  # it joins any two models
        return kind(**NEEDS.get(kind.model_type, dict)())
    return kind(**_fields(default, attempt))


def _fields(config, attempt):
    stored = _stored(config)
    numbers = {name: it for name, it in stored.items() if type(it) is int and it > 0}
    changes = {name: WINDOW for name in numbers if WINDOWS.search(name)}
    if attempt.fills:
        numbers |= {name: 999 for name, it in stored.items() if it is None and name != "top_k"}
    if isinstance(stored.get("depths"), list | tuple):  # a model of stages, whose widths go together
        changes["depths"] = [min(it, 2) for it in stored["depths"]]
    elif attempt.narrows:
        changes |= _narrower(numbers, attempt.head_dim) | _fewer_patches(stored)
    if attempt.shortens and len(getattr(config, "out_indices", None) or ()) < 2:
        changes |= _shorter(stored, numbers)
    changes |= {name: _nested(it, attempt) for name, it in stored.items() if isinstance(it, PreTrainedConfig)}
    declared = {field.name for field in dataclasses.fields(config)}
    return {name: it for name, it in changes.items() if name in declared} | NEEDS.get(config.model_type, dict)()


def _stored(config):
    return {name: it for name, it in vars(config).items() if not name.startswith("_")}


def _nested(config, attempt):
    """The parent may have changed its part's defaults."""
    indices = getattr(config, "out_indices", None)
    if config.model_type == "timm_backbone":
        stages = sorted(it % 5 for it in indices)
        return ResNetConfig(embedding_size=8, hidden_sizes=[32] * 4, depths=[1] * 4, out_indices=stages)
    default = _stored(type(config)())
    chosen = {name: it for name, it in _stored(config).items() if it != default.get(name)}
    chosen |= {"out_indices": indices} if indices and len(indices) > 1 else {}
    return type(config)(**copy.deepcopy(chosen) | _fields(config, attempt))


def _narrower(numbers, head_dim):
    heads = next((it for name, it in numbers.items() if QUERY_HEADS.search(name)), None)
    width = next((it for name, it in numbers.items() if WIDTH.search(name)), None)
    own = numbers.get("head_dim") or (width // heads if width and heads else HEAD_DIM)
    changes = {}
    for name, value in numbers.items():
        limit = next((it for pattern, it in LIMITS.items() if re.search(pattern, name)), None)
        if limit is not None:
            changes[name] = min(value, limit)
        elif KEY_HEADS.search(name):
            changes[name] = HEADS if value == heads else 1
        elif QUERY_HEADS.search(name):
            changes[name] = min(value, HEADS)
        elif name == "mamba_d_head":
            changes[name] = 2 * (head_dim or own)
        elif HEAD_SIZE.search(name):
            changes[name] = head_dim or value
        elif WIDTH.search(name):
            changes[name] = HEADS * (head_dim or own)
    return changes


def _fewer_patches(stored):
    patch = stored.get("patch_size") or stored.get("tubelet_size")
    side = 4 * (patch[-1] if isinstance(patch, list | tuple) else patch or 0)
    sizes = {name: stored[name] for name in ("image_size", "crop_size") if side and stored.get(name)}
    changes = {name: side if isinstance(it, int) else [side] * len(it) for name, it in sizes.items()}
    return changes | {name: 4 for name in ("num_frames", "frames_per_clip") if (stored.get(name) or 0) > 4}


def _shorter(stored, numbers):
    """Keeps enough layers for one of each type."""
    changes = {}
    for name, count in numbers.items():
        if LAYERS.search(name) and not NOT_LAYERS.search(name):
            lists = {key: it for key, it in stored.items() if isinstance(it, list | tuple) and len(it) == count > 4}
            firsts = [it.index(kind) for it in lists.values() for kind in it if isinstance(kind, str)]
            changes[name] = kept = min(count, MOST_LAYERS, max([1, *firsts]) + 1)
            changes |= {key: it[:kept] for key, it in lists.items()}
    return changes
