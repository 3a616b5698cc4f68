"""A tiny random model of each family in Transformers that has deformable attention."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import pytest

from support.pytorch import torch

transformers = pytest.importorskip("transformers")

WIDTH, SIDE = 32, 64  # of the features, and of the image
_VALUES = {
    "encoder_layers num_denoising group_detr c2f_num_blocks query_dec_layers": 1,
    "decoder_layers decoder_num_layers": 2,
    "encoder_attention_heads decoder_attention_heads num_attention_heads decoder_num_heads": 4,
    "decoder_self_attention_heads decoder_cross_attention_heads": 4,
    "num_queries": 5,
    "d_model hidden_size hidden_dim feature_size mask_feature_size conv_dim mask_dim x4_feat_dim": WIDTH,
    "encoder_hidden_dim decoder_hidden_dim encoder_ffn_dim decoder_ffn_dim dim_feedforward": WIDTH,
    "encoder_feedforward_dim encoder_dim_feedforward decoder_dim_feedforward task_encoder_hidden_dim": WIDTH,
    "text_encoder_width": WIDTH,
    "text_projection_in_dim text_projection_out_dim class_embed_dim": WIDTH // 2,
    "encoder_in_channels decoder_in_channels vision_features_channels": [WIDTH] * 3,
    "image_size": SIDE,
}
_SIZES = {name: value for names, value in _VALUES.items() for name in names.split()}
_TRANSFORMER = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = {**_TRANSFORMER, "intermediate_size": WIDTH, "vocab_size": 1100}


def _resnet(*stages):
    sizes = {"embedding_size": WIDTH, "hidden_sizes": [WIDTH] * 4, "depths": [1] * 4}
    return {"backbone_config": transformers.ResNetConfig(**sizes, out_indices=list(stages))}


def _vit(kind):
    sizes = {"image_size": SIDE, "patch_size": 16, "num_windows": 4 if kind == "lw_detr_vit" else 2}
    return {"backbone_config": transformers.AutoConfig.for_model(kind, **_TRANSFORMER, **sizes, out_indices=[1])}


def _swin():
    sizes = {"embed_dim": WIDTH // 2, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2, "image_size": SIDE}
    return {"backbone_config": transformers.SwinConfig(**sizes, out_indices=[2, 3, 4])}


def _particulars(family):
    if family in ("mask2former", "oneformer", "pp_doclayout_v3"):
        return _resnet(1, 2, 3, 4)
    if family in ("d_fine", "deimv2"):
        return _resnet(2, 3, 4) | {"decoder_n_points": [3, 6, 3]}
    if family.endswith("grounding_dino"):
        return _swin() | {"text_config": transformers.BertConfig(**_TEXT), "num_feature_levels": 3}
    if family == "omdet_turbo":
        text = transformers.CLIPTextConfig(**_TEXT | {"hidden_size": WIDTH // 2}, bos_token_id=0, eos_token_id=1)
        return _resnet(2, 3, 4) | {"text_config": text, "apply_layernorm_after_vision_backbone": False}
    if family == "lw_detr":
        return _vit("lw_detr_vit") | {"projector_scale_factors": [2.0, 0.5]}
    if family == "rf_detr":
        return _vit("rf_detr_dinov2")
    return _resnet(2, 3, 4)


def _other_inputs(family, batch):
    words = torch.tensor([[101, 7, 1012, 9, 1012, 102]] * batch)
    if family.endswith("grounding_dino"):
        return {"input_ids": words}
    if family == "oneformer":
        return {"task_inputs": torch.randint(9, (batch, 77))}
    if family == "omdet_turbo":
        texts = {"input_ids": words, "attention_mask": torch.ones_like(words)}
        named = {f"{kind}_{name}": it for kind in ("classes", "tasks") for name, it in texts.items()}
        return named | {"classes_structure": torch.ones(batch, dtype=torch.long)}
    return {}


def families():
    """By the library's source, so that a new one is tested as it appears."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [path.parent.name for path in files if re.search(rb"\nclass \w*DeformableAttention", path.read_bytes())]


def build(family, place, **changes):
    """The model and its inputs. Its weights are disturbed, since new ones put every sample on a pixel's centre."""
    torch.manual_seed(0)
    config_class = transformers.CONFIG_MAPPING[_type(family)]
    sizes = {it.name: _SIZES[it.name] for it in dataclasses.fields(config_class) if it.name in _SIZES}
    config = config_class(**sizes | _particulars(family) | changes)
    name = config_class.__name__.removesuffix("Config")
    model = (getattr(transformers, f"{name}Model", None) or getattr(transformers, f"{name}ForObjectDetection"))(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    inputs = {"pixel_values": torch.randn(2, 3, SIDE, SIDE)} | _other_inputs(family, 2)
    return model.to(place).eval(), {name: it.to(place) for name, it in inputs.items()}


def _type(family):
    return family if family in transformers.CONFIG_MAPPING else family.replace("_", "-")


def floats_in(output):
    """Every tensor of floats in a model's output."""
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [tensor for part in parts for tensor in floats_in(part)]
