"""Runs a product whose inputs depend on the functions that are fused with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nbkern.launch.call import Operation, run
from nbkern.ops.functions.marked import bind, returns_tuple
from nbkern.ops.functions.roles import Use
from nbkern.plan.program import Program, Request


@dataclass(frozen=True, eq=False)
class FusedOperation:
    name: str
    matrices: tuple[str, ...]  # the first inputs; each function's arrays follow
    uses: tuple[Use, ...]  # of its functions, whose bindings are the last settings
    planner: Callable[[Request], Program]
    check_values: Callable[[Request, Mapping[str, Any]], None] | None = None
    updates_out: bool = False

    def run(
        self, inputs: tuple[Any, ...], functions: tuple[Any, ...], out: Any, settings: tuple[Any, ...], stream: Any
    ) -> Any:
        names = self.matrices
        for function, use in zip(functions, self.uses, strict=True):
            binding, arrays = bind(function, use)
            settings, inputs, names = (*settings, binding), (*inputs, *arrays.values()), (*names, *arrays)
        return run(_operation(self, names), inputs, out, settings, stream)


@functools.lru_cache(1024)
def _operation(fused: FusedOperation, names: tuple[str, ...]) -> Operation:
    return Operation(fused.name, names, fused.planner, None, fused.check_values, fused.updates_out)


def as_returned(result: Any, epilogue: Any) -> Any:
    """A tuple if the epilogue returns one, even of one result."""
    return (result,) if returns_tuple(epilogue) and type(result) is not tuple else result
