"""Convolutions in one, two and three dimensions, their transposes and their gradients."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Protocol

from nbkern.launch.entry import Operation, run
from nbkern.ops.conv.gradients import GRADIENTS, BackwardKeywords, plan_backward
from nbkern.ops.conv.planner import ConvKeywords, plan_conv
from nbkern.ops.functions.marked import as_returned, bind, with_operands
from nbkern.ops.functions.roles import EPILOGUE, PROLOGUE
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.layers import functions

_BACKWARD = Operation("conv_backward", ("grad_out", "x", "weight"), with_operands(plan_backward), BackwardKeywords)

_ARGUMENTS = """

    Args:
        x: (images, channels, *axes), where the images may be left out.
        weight: {weight}.
        bias: A value for each channel of the result.
        stride, dilation: A number, or one for each axis.
        padding: The same, or a (before, after) pair for each axis, or "same" or "valid".
        output_padding: Of a transposed convolution: further pixels at the end of each axis.
        activation: As for `gemm`.
        residual: Of the result's shape.
        epilogue, prologue: As for `matmul`, with pixels for rows and channels for columns. The epilogue gets the
            activation's result. Under a prologue, the padding stays zero.
        layout: "nhwc" puts the channels last in `x`, `residual` and the result. With "nchw", an `x` whose channels lie
            last in memory gives a result that does too.
        out, dtype, tf32, config, stream: As for `matmul`.
    """


class Convolution(Protocol):
    def __call__(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        activation: str | None = None,
        residual: Any = None,
        epilogue: Any = None,
        prologue: Any = None,
        layout: str = "nchw",
        out: Any = None,
        dtype: Any = None,
        tf32: bool = False,
        config: GemmConfig | None = None,
        stream: Any = None,
    ) -> Any: ...


def _convolution(rank: int, transposed: bool) -> Convolution:
    name = f"conv{'_transpose' * transposed}{rank}d"
    operation = Operation(name, ("x", "weight"), with_operands(plan_conv), ConvKeywords)

    def convolve(
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        activation: str | None = None,
        residual: Any = None,
        epilogue: Any = None,
        prologue: Any = None,
        layout: str = "nchw",
        out: Any = None,
        dtype: Any = None,
        tf32: bool = False,
        config: GemmConfig | None = None,
        stream: Any = None,
    ) -> Any:
        (after, of_after), (before, of_before) = bind(epilogue, EPILOGUE), bind(prologue, PROLOGUE)
        built_in = None if bias is None and activation is None and residual is None else functions.conv(activation)
        numbers = map(_hashable, (stride, padding, output_padding, dilation))
        settings = rank, transposed, *numbers, groups, layout, dtype, tf32, config, built_in, after, before
        operands = {"bias": bias, "residual": residual, **of_after, **of_before}
        return as_returned(run(operation, (x, weight), out, settings, stream, None, operands), after)

    weight = (
        "(channels, result's channels / groups, *taps)"
        if transposed
        else "(result's channels, channels / groups, *taps)"
    )
    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = f"`activation({name}(x, weight) + bias + residual)`, with PyTorch's `{name}`."
    convolve.__doc__ += _ARGUMENTS.format(weight=weight)
    return convolve


conv1d, conv2d, conv3d = (_convolution(rank, False) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (_convolution(rank, True) for rank in (1, 2, 3))


def conv_backward(
    grad_out: Any,
    x: Any,
    weight: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
    prologue: Any = None,
    layout: str = "nchw",
    wanted: Collection[str] = GRADIENTS,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """The gradients of `conv(x, weight) + bias`, of the weight's rank: `(grad_x, grad_weight, grad_bias)`.

    Args:
        grad_out: The gradient of the result.
        x, weight, stride, padding, output_padding, dilation, groups, layout: As in the forward call.
        transposed: Whether that was a transposed convolution.
        prologue: As in the forward call. `grad_x` is then the gradient of its result.
        wanted: Some of "x", "weight" and "bias". The others are not computed, and None stands for them.
        out: An array to take the first of those.
        dtype: That of all three. By default `grad_x` has the type of `x`, and the others that of `weight`.
        tf32, config, stream: As for `matmul`.
    """
    names = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(names, Collection) or not names or not all(name in GRADIENTS for name in names):
        raise ValueError(f"wanted is {wanted!r}; it must be one or more of {GRADIENTS}.")
    wants, (before, operands) = tuple(name in names for name in GRADIENTS), bind(prologue, PROLOGUE)
    numbers = map(_hashable, (stride, padding, output_padding, dilation))
    settings = transposed, *numbers, groups, layout, dtype, tf32, config, wants, before
    made = run(_BACKWARD, (grad_out, x, weight), out, settings, stream, None, operands)
    rest = iter(made if type(made) is tuple else (made,))
    return tuple(next(rest) if is_wanted else None for is_wanted in wants)


def _hashable(numbers: Any) -> Any:
    return tuple(map(_hashable, numbers)) if type(numbers) is not int and isinstance(numbers, list | tuple) else numbers
