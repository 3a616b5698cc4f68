"""Keeps `torch.compile` out of the package's functions, with no wrapper and no import of PyTorch.

`torch.compiler.disable` would import its compiler, and add to every eager call. What it does has two halves: an
attribute breaks the graph at the call, and a mark on the code then keeps the frame and its callees from being traced.
"""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any, TypeVar

Function = TypeVar("Function")

_ADVICE = "nbkern's plain functions and kernels run outside the graph; nbkern.torch has operations that stay in it"
_unmarked: list[types.CodeType] = []


def opaque(function: Function) -> Function:
    """Makes each call of it a graph break."""
    assert isinstance(function, types.FunctionType)
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_ADVICE)
    _unmarked.append(function.__code__)
    if "torch._dynamo" in sys.modules:
        _mark()
    return function


def _mark() -> None:
    # These names are private, and the lack of one must not make PyTorch's own import fail.
    with contextlib.suppress(KeyError, AttributeError, IndexError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        while _unmarked:
            frames.set_code_exec_strategy(_unmarked.pop(), skip)


class _CompilerImport:
    """Hears that PyTorch's compiler is being imported. It finds no module, and so changes no import."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch._dynamo":
            _mark()


if "torch._dynamo" not in sys.modules:
    sys.meta_path.insert(0, _CompilerImport())
