"""The entry to every operation, and the short way for a call that repeats an earlier one.

The short way serves device arrays of one framework, on its current stream. It has about ten microseconds in all, so
it makes one look-up and builds nothing that the earlier call could have built.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from operator import is_
from typing import Any

from nbkern.launch.full_call import FullCall
from nbkern.launch.memo import Memo, same_settings
from nbkern.launch.operation import Operation
from nbkern.launch.repeat import Repeat, glance
from nbkern.runtime.opaque import opaque
from nbkern.runtime.options import options_key

__all__ = ["Operation", "run"]

_repeats: Memo[Repeat] = Memo(1024)
_find_repeat = _repeats.get


@opaque
def run(
    operation: Operation,
    inputs: tuple[Any, ...],
    out: Any = None,
    settings: tuple[Any, ...] = (),
    stream: Any = None,
    further: Mapping[str, Any] | None = None,
) -> Any:
    """Calls an operation. `settings` are its own keywords as the user gave them; its planner validates them.

    `further` are the inputs that only some calls have, by name. One that is None is left out.
    """
    names = operation.input_names
    if further:
        for name, array in further.items():
            if array is not None:
                names, inputs = (*names, name), (*inputs, array)
    key: Hashable
    try:
        parts = [operation, names, settings, options_key(), out is None]
        addresses = glance(parts, inputs if out is None else (*inputs, out))
        repeat = _find_repeat(key := tuple(parts))
    except Exception:  # an unhashable setting too: the full call tells what is wrong, if anything
        key = repeat = None

    if repeat is not None and (all(map(is_, repeat.settings, settings)) or same_settings(repeat.settings, settings)):
        result = repeat.attempt(addresses, out, stream)
        if result is not None:
            return result

    call = FullCall(operation, names, inputs, out, settings, stream)
    result = call.run()
    if key is not None and (repeat := Repeat.of(call)):
        _repeats.put(key, repeat)
    return result
