"""What the adapter refuses, each by its name."""

from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from nbkern.errors import Error


class UnsupportedError(Error, NotImplementedError, ValueError):
    """PyTorch or Transformers asks for something that nbkern does not compute. The message names the feature.

    It is an `nbkern.Error`, a `NotImplementedError` and a `ValueError`.
    """


def check_tensors(**operands: Any) -> None:
    may_have_tangents = forward_ad._current_level >= 0
    for name, operand in operands.items():
        if not isinstance(operand, torch.Tensor):
            raise TypeError(f"{name} is a {type(operand).__name__}; nbkern.torch takes tensors.")
        # PyTorch would drop the tangent in silence.
        if may_have_tangents and forward_ad.unpack_dual(operand).tangent is not None:
            raise UnsupportedError(f"{name} has a tangent, and nbkern computes no forward-mode derivatives.")


def check_optional_tensors(**operands: Any) -> None:
    check_tensors(**{name: it for name, it in operands.items() if it is not None})


def check_no_tangents(values: tuple[Any, ...]) -> None:
    """Where `check_tensors` cannot look: at a compiled graph's operands as it runs, and at upstream gradients."""
    if forward_ad._current_level >= 0:
        for value in values:
            if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
                refuse_tangents()


def refuse_tangents(*_: Any) -> NoReturn:
    """For those that another transform hides from `check_tensors`, as in `torch.func.hessian`."""
    raise UnsupportedError("An operand has a tangent, and nbkern computes no forward-mode derivatives.")


def refuse_second_derivatives(backward_operation: Any, name: str) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError(f"nbkern does not compute second derivatives of {name}.")

    backward_operation.register_gradient(lambda *_: None, refuse)
