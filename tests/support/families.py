"""Tiny random models of a family in Transformers, and what they give: unpadded, padded and with a cache."""

import copy
import importlib
import inspect
import itertools
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from support.model_inputs import BATCH, LENGTH, candidate_inputs
from support.tiny_configs import tiny_configs

FOLDER = Path(transformers.__file__).parent / "models"
FAMILIES = sorted({path.parent.name for path in FOLDER.glob("*/modeling_*.py")} - {"auto"})
MOST_PARAMETERS = 60_000_000
BASE_MODELS = {
    name for names in MODEL_MAPPING_NAMES.values() for name in ([names] if isinstance(names, str) else names)
}

# A left-padding token may see no key, and so differs by design. These let that show, and are padded on the right only.
USE_LEFT_PADDING = {
    *("pe_audio", "pe_video", "pe_audio_video"),  # the first token stands for the text
    "recurrent_gemma",  # the padding's states run on through the convolution and the recurrence
    *("videoprism", "videoprism_text_model"),  # a token is appended, so the mask does not fit the result
}

# Eager attention adds their text model's boolean mask to the scores, and so masks nothing. nbkern does as sdpa.
PASS_BOOLEAN_MASKS = {"grounding-dino", "mm-grounding-dino"}


class Specimen(NamedTuple):
    kind: type
    config: transformers.PreTrainedConfig
    inputs: dict
    results: dict  # of eager attention, for each way of running that the model takes


def modeling_modules(family):
    names = [it.name for it in pkgutil.iter_modules([str(FOLDER / family)]) if it.name.startswith("modeling_")]
    return [importlib.import_module(f"transformers.models.{family}.{name}") for name in names]


def model_classes(family):
    """For each of the family's configurations, the classes that take it, the plainest first."""
    found = {}
    for module in modeling_modules(family):
        for kind in vars(module).values():
            is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
            if is_model and kind.__module__ == module.__name__ and kind.forward is not torch.nn.Module.forward:
                found.setdefault(kind.config_class, []).append(kind)
    return {config: sorted(kinds, key=lambda it: it.__name__ not in BASE_MODELS)[:3] for config, kinds in found.items()}


def build(kind, config, implementation, place):
    """The weights are the same for every implementation. None is so small as to hide what attention gives."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if parameter.ndim > 1 and 0 < parameter.numel() < 1_000_000:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif parameter.ndim <= 1 and (parameter.abs() < 1e-3).all():
                parameter.add_(torch.rand_like(parameter), alpha=0.3)
    if implementation == "eager" and config.model_type in PASS_BOOLEAN_MASKS and hasattr(model, "text_backbone"):
        model.text_backbone.set_attn_implementation("sdpa")
    return model.to(place).eval()


def specimens(family, place, errors):
    """One for each of the family's configurations, such as its text and its vision model, that can be built."""
    try:
        classes = model_classes(family)
    except ImportError as error:
        errors.append(repr(error))
        return
    yield from filter(None, (find_specimen(*it, place, errors) for it in classes.items()))


def find_specimen(config_kind, kinds, place, errors):
    """The first model and inputs that run on eager attention, or None. What goes wrong is added to `errors`."""
    for kind in kinds:
        for make_config in tiny_configs(config_kind):
            try:
                config = make_config()
                with torch.device("meta"):
                    outline = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
                if (count := outline.num_parameters()) > MOST_PARAMETERS:
                    raise MemoryError(f"{count} parameters")
                if not candidate_inputs(outline):
                    errors.append(f"{kind.__name__}: no inputs for {inspect.signature(outline.forward)}")
                    break
                model = build(kind, config, "eager", place)
                guesses = candidate_inputs(model)
            except Exception as error:
                errors.append(f"{kind.__name__}: {error!r}")
                continue
            for guess in guesses:
                inputs = {name: it.to(place) for name, it in guess.items()}
                if results := _eager_results(model, inputs, errors):
                    return Specimen(kind, config, inputs, results)
    return None


def _eager_results(model, inputs, errors):
    results = {}
    for way in WAYS:
        try:
            results[way] = run(way, model, inputs)
        except Exception as error:
            errors.append(f"{type(model).__name__} {way.__name__} {list(inputs)}: {error!r}")
            if not results:
                break
    return results


def run(way, model, inputs):
    torch.manual_seed(0)  # some models mask or sample at random
    with torch.no_grad():
        tensors = way(model, inputs)
    if not tensors or not any(it.isfinite().all() for it in tensors):
        raise ArithmeticError("no finite result")
    return tensors


def unpadded(model, inputs):
    return _tensors_in(model(**inputs, **_masks(model, inputs, is_padded=False)))


def padded(model, inputs):
    masks = _masks(model, inputs, is_padded=True)
    if not masks:
        raise TypeError("takes no mask")
    tensors = _tensors_in(model(**inputs, **masks))
    for is_real in masks.values():
        tensors = _at_real_tokens(tensors, is_real if is_real.ndim == 2 else None)
    return tensors


def cached(model, inputs, is_padded=False):
    """A prompt that is longer than the window, then two tokens, then one."""
    prefix = "decoder_" if "decoder_input_ids" in inputs else ""
    if hasattr(model.config, "canvas_length"):
        raise TypeError("every call already reads its prompt from a cache")
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    masks, cache, tensors = _masks(model, inputs, is_padded), None, []
    length = inputs[f"{prefix}input_ids"].shape[1]
    for start, end in itertools.pairwise((0, length - 3, length - 1, length)):
        step = (
            (inputs if prefix or not start else {})
            | masks
            | {f"{prefix}input_ids": inputs[f"{prefix}input_ids"][:, start:end]}
        )
        step |= {name: step[name][:, :end] for name in ("token_type_ids", "mm_token_type_ids") if name in step}
        is_real = masks.get(f"{prefix}attention_mask")
        if is_real is not None:
            step[f"{prefix}attention_mask"] = is_real[:, :end]
        output = model(**step, **{keyword: cache}, use_cache=True)
        if (cache := getattr(output, keyword)) is None:
            raise TypeError("has no cache")
        tensors += _at_real_tokens(output[:1], None if is_real is None else is_real[:, start:end])
    return tensors


def cached_and_padded(model, inputs):
    return cached(model, inputs, is_padded=True)


WAYS = (unpadded, padded, cached, cached_and_padded)


def _masks(model, inputs, is_padded):
    """Text is padded on the left in one row, and all inputs on the right in the other."""
    parameters, masks = inspect.signature(model.forward).parameters, {}
    for mask, names in {
        "attention_mask": ("input_ids", "inputs_embeds", "input_values", "input_features"),
        "decoder_attention_mask": ("decoder_input_ids",),
        "pixel_mask": ("pixel_values",),
    }.items():
        name = next((it for it in names if it in inputs), None)
        if name and mask in parameters and (is_padded or parameters[mask].default is inspect.Parameter.empty):
            given = inputs[name]
            is_real = given.new_ones(
                (BATCH, *given.shape[-2:]) if mask == "pixel_mask" else given.shape[:2], dtype=torch.long
            )
            if is_padded:
                if name.endswith(("ids", "embeds")) and model.config.model_type not in USE_LEFT_PADDING:
                    is_real[0, :3] = 0
                is_real[1, -(is_real.shape[1] // 6) :] = 0
            masks[mask] = is_real
    if hasattr(model.config, "canvas_length") and "decoder_attention_mask" in masks:  # it covers prompt and canvas
        masks["decoder_attention_mask"] = torch.nn.functional.pad(masks["attention_mask"], (0, LENGTH), value=1)
    return masks


def _at_real_tokens(output, is_real):
    """With no key to see, a padding token gets the values' mean from eager attention, and zeros from nbkern."""
    tensors = _tensors_in(output)
    return [it[is_real.bool()] if is_real is not None and it.shape[:2] == is_real.shape else it for it in tensors]


def _tensors_in(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, Mapping):  # some return attention's weights unasked, which only eager attention has
        output = [it for name, it in output.items() if not str(name).endswith("attentions")]
    parts = output if isinstance(output, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors_in(part)]
