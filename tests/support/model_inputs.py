"""Random inputs for any Transformers model, by the names of its `forward`'s parameters."""

import contextlib
import inspect

import torch

BATCH, LENGTH = 2, 12


def candidate_inputs(model):
    """Guesses, the richest first. Those that a model cannot take raise an error in it."""
    parameters, config = inspect.signature(model.forward).parameters, model.config
    text = {name: _tokens(config) for name in ("input_ids", "decoder_input_ids") if name in parameters}
    media = [it for it in _media(config) if it.keys() <= parameters.keys()]
    guesses = [guess for it in media if "input_ids" in text for guess in _with_placeholders(model, text | it)]
    if not hasattr(model, "get_placeholder_mask"):
        guesses += [text | it for it in media]
        guesses += [{name: it for name, it in guess.items() if name != "input_ids"} for guess in guesses if text]
    guesses += [text] if text else []
    if "inputs_embeds" in parameters:
        guesses.append({"inputs_embeds": _normal(BATCH, LENGTH, _find(config, "hidden_size", "d_model") or 1)})
    required = {name for name, it in parameters.items() if it.default is it.empty and it.kind is not it.VAR_KEYWORD}
    guesses = [guess | {name: it for name, it in _companions(guess) if name in parameters} for guess in guesses]
    return [it for it in guesses if required - {"attention_mask"} <= it.keys()]


def _tokens(config):
    """The end of the text, at which some models pool, is clear of the padding."""
    text = getattr(config, "text_config", None) or config
    vocabulary, end = _find(text, "vocab_size") or 20, _find(text, "eos_token_id")
    tokens = torch.randint(3, max(4, min(vocabulary - 1, 19)), (BATCH, LENGTH), generator=_seeded())
    tokens[:, -3] = end if isinstance(end, int) and 19 < end < vocabulary else min(vocabulary - 1, 19)
    return tokens


def _with_placeholders(model, inputs):
    """A prompt with a token for each of an image's features, which some models let see each other."""
    token = _find(model.config, "image_token_id", "image_token_index")
    if token is None or "pixel_values" not in inputs:
        return
    images = {name: it.to(model.device) for name, it in inputs.items() if not name.endswith("input_ids")}
    with contextlib.suppress(Exception), torch.no_grad():
        features = model.get_image_features(**images).pooler_output[0]
        count, tokens = features.numel() // features.shape[-1], inputs["input_ids"]
        tokens = torch.cat([tokens[:, :4], torch.full((BATCH, count), token), tokens[:, 4:]], 1)
        parameters = inspect.signature(model.forward).parameters
        types = {
            name: (tokens == token).long() for name in ("token_type_ids", "mm_token_type_ids") if name in parameters
        }
        yield inputs | types | {"input_ids": tokens}


def _media(config):
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size, patch = _find(vision, "image_size", "img_size") or 128, _find(vision, "patch_size") or 16
    channels, frames = _find(vision, "num_channels", "in_channels") or 3, _find(vision, "num_frames", "frames_per_clip")
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size) if isinstance(size, int) else (64, 64)
    sides = sides if max(sides) <= 640 else (256, 256)
    image = _normal(BATCH, channels, *sides)
    yield {"pixel_values": image}
    video = _normal(BATCH, min(frames or 2, 8), channels, *sides)
    yield {"pixel_values": image[:, None]}
    yield from ({name: video} for name in ("pixel_values", "pixel_values_videos"))
    if isinstance(patch, int):
        grid, size = (
            torch.tensor([[1, 4, 4]] * BATCH),
            channels * (_find(vision, "temporal_patch_size") or 1) * patch**2,
        )
        for patches in (_normal(BATCH * 16, size), _normal(BATCH * 16, channels, patch, patch)):
            yield from ({name: patches, "grid_thw": grid} for name in ("hidden_states", "pixel_values"))
            yield {"pixel_values": patches, "image_grid_thw": grid}
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
        yield {"pixel_values": _normal(BATCH, 36, size), "pixel_position_ids": places}
        shapes, is_real = torch.tensor([[6, 6], [6, 5]]), torch.arange(36) < torch.tensor([[36], [30]])
        yield {"pixel_values": _normal(BATCH, 36, size), "spatial_shapes": shapes, "pixel_attention_mask": is_real}
    yield {"flattened_patches": _normal(BATCH, LENGTH, 2 + (_find(vision, "patch_embed_hidden_size") or 1)).abs()}
    yield {"visual_feats": _normal(BATCH, 4, _find(config, "visual_feat_dim") or 1), "visual_pos": _normal(BATCH, 4, 4)}
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", None) or config
    bins = _find(audio, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size") or 80
    shapes = (bins, 2 * (_find(audio, "max_source_positions") or 32)), *((64, it) for it in (bins, 128, 160, 320, 560))
    yield from ({"input_features": _normal(BATCH, *shape)} for shape in shapes)
    shapes = (4000,), (1, 4000), (_find(audio, "max_length") or 8, bins)
    yield from ({name: _normal(BATCH, *shape)} for shape in shapes for name in ("input_values", "inputs"))
    if context := _find(config, "context_length"):
        yield {"past_values": _normal(BATCH, context, _find(config, "num_input_channels") or 1)}
        yield {"past_values": _normal(BATCH, context)}
        past = _normal(BATCH, context + max(_find(config, "lags_sequence") or [0]))
        yield {"past_values": past, "past_time_features": past[..., None][..., :0], "past_observed_mask": past < 9}


def _companions(inputs):
    if "input_ids" in inputs:
        yield "bbox", torch.randint(99, (*inputs["input_ids"].shape, 4), generator=_seeded()).cumsum(-1)
    if "input_features" in inputs:
        yield "input_features_mask", torch.ones(inputs["input_features"].shape[:2], dtype=torch.long)
    if "past_values" in inputs:
        yield "freq", torch.zeros(BATCH, dtype=torch.long)


def _find(config, *names):
    return next((it for name in names if (it := getattr(config, name, None))), None)


def _normal(*shape):
    return torch.randn(shape, generator=_seeded())


def _seeded():
    return torch.Generator().manual_seed(0)
