"""Calls a product with the functions that are fused with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbkern.launch.call import Operation, run
from nbkern.ops.functions.marked import bind, returns_tuple
from nbkern.ops.functions.roles import Use


def run_fused(
    operation: Operation,
    inputs: tuple[Any, ...],
    functions: tuple[tuple[Any, Use], ...],
    out: Any,
    settings: tuple[Any, ...],
    stream: Any,
    further: Mapping[str, Any] = {},
) -> Any:
    """The functions' bindings become the last settings, and their arrays further inputs."""
    further = dict(further)
    for function, use in functions:
        binding, arrays = bind(function, use)
        settings += (binding,)
        further |= arrays
    return run(operation, inputs, out, settings, stream, further)


def as_returned(result: Any, epilogue: Any) -> Any:
    """A tuple if the epilogue returns one, even of one result."""
    return (result,) if returns_tuple(epilogue) and type(result) is not tuple else result
