"""Refuses the models that compute their attention themselves, and would never call nbkern."""

import functools
import sys
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, PreTrainedModel

from nbkern.torch.refusals import UnsupportedError


def check_use_of_interface(config: Any) -> None:
    """For a model that asks for a mask."""
    if config is not None and not uses_interface(config):
        _refuse(type(config))


def uses_interface(config: Any) -> bool:
    return not _lacks_interface(type(config.get_text_config()).__module__)


@functools.cache
def guard_tables_of_layers() -> None:
    """Some models look up their layer's class by the implementation's name, which would raise a bare `KeyError`.

    That happens while they are built, and Transformers has no hook there, so this wraps its check of the name.
    """
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_and_guard(model: Any, *arguments: Any, **keywords: Any) -> str:
        implementation = check(model, *arguments, **keywords)
        if implementation == "nbkern":
            for kind in type(model).__mro__:
                for table in filter(_is_table_of_layers, _globals_of(kind.__module__)):
                    table.setdefault("nbkern", functools.partial(_refuse, type(model.config)))
        return implementation

    PreTrainedModel.get_correct_attn_implementation = check_and_guard  # type: ignore[method-assign, assignment]


def _is_table_of_layers(value: Any) -> bool:
    return type(value) is dict and isinstance(value.get("eager"), type)


@torch.compiler.assume_constant_result
def _lacks_interface(configuration_module: str) -> bool:
    return _is_known_to_lack_interface(configuration_module)


@functools.cache
def _is_known_to_lack_interface(configuration_module: str) -> bool:
    """Only Transformers' own files are sure to hold all of a model's layers."""
    modeling_module = configuration_module.replace(".configuration_", ".modeling_")
    if not modeling_module.startswith("transformers.models.") or modeling_module not in sys.modules:
        return False
    return not any(isinstance(value, AttentionInterface) for value in _globals_of(modeling_module))


def _globals_of(module_name: str) -> list[Any]:
    return list(getattr(sys.modules.get(module_name), "__dict__", {}).values())


def _refuse(kind: Any, *_: Any, **__: Any) -> NoReturn:
    name = kind.model_type or kind.__name__.removesuffix("Config")
    raise UnsupportedError(
        f"The {name} model computes its attention itself, and not through AttentionInterface, so "
        'attn_implementation="nbkern" cannot serve it.'
    )
