"""The entry to every operation, and the short way for a call that is like an earlier one.

The short way serves device arrays of one framework, on its current stream. It has about ten microseconds in all, so
it makes one look-up and builds nothing that the earlier call could have built. New sizes take a second look-up.
"""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np

from nbkern.launch.call import Call
from nbkern.launch.long_way import perform
from nbkern.launch.memo import Memo, Sightings, same_settings
from nbkern.launch.operation import Operation
from nbkern.launch.plans import Numbers, kind_of
from nbkern.launch.repeat import Repeat
from nbkern.runtime.opaque import opaque
from nbkern.runtime.operands.base import FORMS, GLANCES
from nbkern.runtime.options import options_key

__all__ = ["Operation", "is_number", "run"]

_NUMBERS = float, int, np.bool_, numbers.Real

_repeats: Memo[Repeat] = Memo(1024)
_by_form: Memo[Repeat] = Memo(1024)  # any one call, for all that differ from it only in sizes
_sizes_seen = Sightings(4096)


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
    """`nbkern.experimental.run` describes the arguments."""
    names, scalars, kinds = operation.input_names, {}, ()
    if further:
        for name, array in further.items():
            if array is not None:
                names, inputs = (*names, name), (*inputs, array)
    if operands:
        for name, value in operands.items():
            if value is None:
                continue
            kind = type(value)
            if kind is not float and kind is not int:
                if kind in GLANCES or not isinstance(value, _NUMBERS):
                    names, inputs = (*names, name), (*inputs, value)
                    continue
                value = _as_python(value)
            scalars[name] = value
            kinds += (name, kind_of(value))  # type: ignore[assignment]
    arrays, values = inputs if out is None else (*inputs, out), tuple(scalars.values()) if scalars else ()
    try:
        parts: list[Hashable] = [operation, names, settings, kinds, options_key(), None]
        addresses = []
        for array in arrays:
            signature, address = GLANCES[type(array)](array)
            parts.append(signature)
            addresses.append(address)
        if out is not None:  # calls in place and others then keep a plan each
            parts[5] = addresses.index(address)
        repeat = _repeats.get(key := tuple(parts))
        if repeat is None:
            form, sizes = _form_and_sizes(key, arrays)
            repeat = (like := _by_form.get(form)) and like.resized(sizes, values)
            if repeat and _sizes_seen.sees_again(sizes):
                _repeats.put(key, repeat)
    except Exception:  # an unhashable setting too: the long way tells what is wrong, if anything
        key, repeat = (), None

    if repeat is not None and (all(map(is_, repeat.settings, settings)) or same_settings(repeat.settings, settings)):
        results = repeat.attempt(arrays, addresses, values, out, stream)
        if results is not None:
            return results[0] if len(results) == 1 else tuple(results) or None

    call = Call(operation, names, inputs, out, settings, scalars, stream)
    result, plan = perform(call)
    if key and plan and (repeat := Repeat.of(call, plan)):
        _repeats.put(key, repeat)
        if call.options.memory_limit is None and not repeat.has_interleaved_outputs:
            _by_form.put(_form_and_sizes(key, arrays)[0], repeat)
    return result


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


def _as_python(number: Any) -> float:
    if isinstance(number, bool | np.bool_):
        return bool(number)
    return int(number) if isinstance(number, int | np.integer) else float(number)


def _form_and_sizes(key: tuple[Any, ...], arrays: Sequence[Any]) -> tuple[Hashable, Numbers]:
    form = list(key)
    sizes: list[int] = []
    for at in range(-len(arrays), 0):
        form[at], own_sizes = FORMS[type(arrays[at])](key[at])
        sizes += own_sizes
    return tuple(form), tuple(sizes)
