"""An epilogue or a prologue in a graph: the function goes with each task, and its arrays are cut as the product is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from nbkern.launch.entry import is_number
from nbkern.ops.functions.marked import BoundFunction, MarkedFunction, parts_of
from nbkern.ops.functions.roles import Use
from nbkern.ops.gemm.broadcast import BroadcastShapes, axes_of_role
from nbkern.ops.lazy.terms import Term
from nbkern.plan.layout import Layout


@dataclass(frozen=True)
class Shipped:
    source: Callable[[], MarkedFunction]
    numbers: Mapping[str, Any]  # the operands that are no arrays, by title
    roles: Mapping[str, str]  # of the others

    @classmethod
    def of(cls, given: Any, use: Use) -> tuple[Shipped | None, dict[str, Any]]:
        """From an operation's keyword. It also gives the arrays, by title."""
        if given is None:
            return None, {}
        marked, operands = parts_of(given, use)
        # By value and at once, so that tasks see the constants that the call saw.
        return cls.from_source(functools.partial(_loaded, cloudpickle.dumps(marked.__getstate__())), operands)

    @classmethod
    def from_source(
        cls, source: Callable[[], MarkedFunction], operands: Mapping[str, Any]
    ) -> tuple[Shipped, dict[str, Any]]:
        numbers = {title: it for title, it in operands.items() if it is None or is_number(it)}
        roles = {it.title: it.role for it in source().signature.operands if it.title not in numbers}
        return cls(source, numbers, roles), {title: operands[title] for title in roles}

    def bound(self, arrays: Mapping[str, Any]) -> BoundFunction:
        return BoundFunction(self.source(), {**self.numbers, **{title: arrays[title] for title in self.roles}})

    def terms(
        self, modes: BroadcastShapes, arrays: Mapping[str, Any], layouts: Mapping[str, Layout]
    ) -> dict[str, Term]:
        """`modes` are those of the matrices that it runs over."""
        return {
            title: trailing(arrays[title], layouts[title], modes.shape(*axes_of_role(role)))
            for title, role in self.roles.items()
        }


def trailing(array: Any, layout: Layout, modes: tuple[Any, ...]) -> Term:
    """An array that broadcasts has the last of the modes."""
    return Term(array, modes[len(modes) - len(layout.shape) :])


@functools.lru_cache(64)  # so that a worker's tasks share their plans
def _loaded(state: bytes) -> MarkedFunction:
    marked = object.__new__(MarkedFunction)
    marked.__setstate__(cloudpickle.loads(state))
    return marked
