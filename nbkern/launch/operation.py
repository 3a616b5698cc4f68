"""A public function, as the call path sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from nbkern.plan.program import Program, Request


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Operation:
    name: str
    input_names: tuple[str, ...]
    planner: Callable[[Request], Program]
