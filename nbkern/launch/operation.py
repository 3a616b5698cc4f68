"""A public function, as the call path sees it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from nbkern.plan.dtypes import DType
from nbkern.plan.program import Program, Request


@dataclass(frozen=True)
class Axes:
    """How a call may be cut into panels, each of which is a smaller call of the same operation.

    Axes of one name are cut together, and those named None never. A name that the result lacks is summed over.
    """

    names: tuple[tuple[str | None, ...], ...]  # for each input, then the result
    sum_dtype: DType
    part_settings: tuple[Hashable, ...]  # for a call that gives a part of the sum, in an `out` of that type
    add: Callable[[Request], Program]  # adds its input, a part, to `out`
    finish: Callable[[Request], Program]  # converts its input, the total, to `out`


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Operation:
    name: str
    input_names: tuple[str, ...]  # of those that every call has
    planner: Callable[[Request], Program]
    keywords: Callable[..., tuple[Any, ...]] | None = None  # a named tuple, which gives the settings their names
    axes: Callable[[Request], Axes] | None = None  # given a request that the planner accepts
    # Refuses bad values in the inputs that are on the host, which it gets by name, before the call is planned.
    check_values: Callable[[Request, Mapping[str, NDArray[Any]]], None] | None = None
    updates_out: bool = False  # it may leave some of `out` as it is
    updates: tuple[str, ...] = ()  # the inputs that it writes in place
    takes_packed: tuple[str, ...] = ()  # the inputs that may be a PackedWeight
    takes_literals: bool = True  # lists and numbers, in place of arrays
    capture_refusal: str = ""  # the message, if no graph may hold its calls
    takes_lists: bool = False  # of up to thousands of arrays: too many to trace, or to watch in pairs for overlaps
