"""Calls a user's operation, whose planner and builders may read values that change."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkern.launch import entry
from nbkern.launch.memo import Memo
from nbkern.launch.operation import Operation
from nbkern.ops.functions.versions import Watched
from nbkern.plan.dtypes import DType
from nbkern.runtime.opaque import opaque

_PLAIN = (type(None), int, float, complex, str, bytes, np.number, np.bool_, np.dtype, DType)
_versions: Memo[Watched[Operation]] = Memo(1024)


@opaque
def run(
    operation: Operation,
    inputs: tuple[Any, ...],
    out: Any = None,
    settings: tuple[Any, ...] = (),
    stream: Any = None,
    further: Mapping[str, Any] | None = None,
    operands: Mapping[str, Any] | None = None,
) -> Any:
    """Calls an operation. `settings` are its own keywords as the user gave them; its planner validates them.

    `further` are the inputs that only some calls have, by name. So are `operands`, but a number among those is a
    scalar, which may change from call to call at little cost. What is None is left out.
    """
    return entry.run(_current(operation, settings), inputs, out, settings, stream, further, operands)


def _current(operation: Operation, settings: tuple[Any, ...]) -> Operation:
    """Programs are kept under an operation's identity, so each version of what it reads has a copy of its own."""
    changeable = tuple(setting for setting in settings if not _is_plain(setting))
    try:
        versions = _versions.get(key := (operation, changeable))
    except TypeError:  # no program is kept for an unhashable setting
        return operation
    if versions is None:
        code = operation.planner, operation.keywords, operation.axes, changeable
        _versions.put(key, versions := Watched(operation.name, code, lambda _: copy.copy(operation)))
    return versions.current()


def _is_plain(setting: Any) -> bool:
    """Whether it has no code that could read anything."""
    return all(map(_is_plain, setting)) if type(setting) is tuple else isinstance(setting, _PLAIN)
