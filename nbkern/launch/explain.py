"""`nbkern.explain`."""

from collections.abc import Callable
from typing import Any

from nbkern.launch.report import Planned, Report
from nbkern.runtime.options import overriding


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says which device, path and configuration `function(*args, **kwargs)` would take, and why. Print the result.

    It compiles what the call needs, but uploads, allocates and runs nothing. A bad argument raises as in the call.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; write explain(nbkern.matmul, a, b), with no call.")
    try:
        with overriding(plan_only=True):
            function(*args, **kwargs)
    except Planned as planned:
        return planned.report
    raise TypeError(f"function is {function!r}, which calls no operation; pass one such as nbkern.matmul.")
