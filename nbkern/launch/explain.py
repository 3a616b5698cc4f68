"""`nbkern.explain`."""

from collections.abc import Callable
from typing import Any

from nbkern.launch.report import Planned, Report
from nbkern.runtime.options import overriding


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what `function(*args, **kwargs)` would do: its device, path, configuration and launches, and why.

    It plans the call and compiles its kernels, but uploads, allocates and runs nothing. A bad argument raises as it
    would in the call.

    Args:
        function: An operation, a kernel such as `kernel[blocks]`, or arithmetic on a `DeviceArray`, such as `np.add` or
            `x.sum`.

    Returns:
        A report to print. **Its fields may change between versions.**

        - `device`, `device_name` and `device_reason` are "gpu" or "emulator", which one, and why.
        - `path`, `config` and `reasons` are the family of kernels, its configuration, and why they were chosen.
        - `result` has the result's `shape`, `strides` and `dtype`, and `further` the same for each later result.
        - `uploads` has the bytes uploaded for each argument, and `scratch` the bytes of each temporary buffer.
        - `launches` has each launch's `purpose`, `kernel`, `blocks`, `threads`, `cluster`, `registers`, `shared_bytes`,
          `occupancy` and `ptx`. The report's own `ptx` is that of all launches.
        - `panels` is None, or has their `count`, their `lengths` along each axis that is cut, the `device_bytes` that
          they need and the `reason`. The other fields are then those of a full panel.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; write explain(nbkern.matmul, a, b), with no call.")
    try:
        with overriding(plan_only=True):
            function(*args, **kwargs)
    except Planned as planned:
        return planned.report
    raise TypeError(f"function is {function!r}, which calls no operation; pass one such as nbkern.matmul.")
