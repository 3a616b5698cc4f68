"""Plans how each batch entry's number reaches a kernel: the host's half of `kernels/attention/entries.py`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbkern.plan.dtypes import uint8
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Program, numbered
from nbkern.plan.view import View

ENTRIES = "batch entries"  # its name among a call's arrays


def entries_view(batch: tuple[int, ...]) -> View:
    """In no memory: an element's offset is its entry's number. It is merged and cut along with q, k and v."""
    return View(NOWHERE, Layout.contiguous(batch, uint8))


def entries_argument(entries: View) -> dict[str, Any]:
    """The launch argument for `Entries`, once it has been through `with_entries_numbered`."""
    return {"first_entry": entries.pointer, "strides": numbered(entries.strides[::-1])}


def with_entries_numbered(program: Program) -> Program:
    """A launch's first entry starts as a pointer, so that it moves when the launch is repeated over outer axes."""

    def with_number(argument: Any) -> Any:
        if not isinstance(argument, Mapping):
            return argument
        return {name: it.offset if name == "first_entry" else with_number(it) for name, it in argument.items()}

    launches = (replace(launch, arguments=with_number(launch.arguments)) for launch in program.launches)
    return replace(program, launches=tuple(launches))
