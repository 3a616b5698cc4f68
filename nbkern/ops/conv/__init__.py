"""Convolutions in one, two and three dimensions, their transposes and their gradients.

A convolution is the GEMM with an `Unfolded` operand, whose tiles have pixels for lines whichever way they lie. So one
loader serves the forward pass, where K is the taps' channels, and the weight's gradient, where K is the pixels. The
groups are the batch, and no box reads past a group's end, so no NaN passes between them.

`routes` chooses among that GEMM (`implicit`, `few_filters`) and the kernels for small groups (`windowed`, `direct`).
`unfolding`, `folding` and `copies` lay the arrays out. A transposed convolution goes by `subgrids`, `patches` or
`overlaps`, and then `edges`.
"""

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

    See `docs/conv.md`. The types are float16, bfloat16, float32 and float64, and promote as in `nbkern.matmul`.

    Args:
        x: `(images, channels, *axes)`, where the images may be left out. It may hold integers, such as a photo's bytes.
        weight: `{weight}`.
        bias: A value for each channel of the result, or a row of those for each image.
        stride, dilation: A number, or one for each axis.
        padding: The same, or a (before, after) pair for each axis, or "valid", or at a stride of 1 "same".
        output_padding: Further pixels at the end of each axis. Only a transposed convolution takes it.
        groups: The number of groups, which must divide the channels of `x` and of the result.
        activation: As for `nbkern.linear`, but it follows the residual, as in a ResNet.
        residual: Of the result's shape, where any length may be 1.
        epilogue, prologue: As for `nbkern.matmul`, with pixels for rows and channels for columns. The epilogue gets the
            activation's result. Under a prologue, the padding stays zero.
        layout: "nchw", or "nhwc" for channels last in `x`, `residual` and the result. It leaves `weight` alone.
        out, dtype, tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        `(images, result's channels, *axes)`, in the order of `layout`. With "nchw", an `x` whose channels lie last in
        memory gives a result that does too. Any other new result is C-contiguous.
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
    """The gradients of `conv(x, weight) + bias`, for a convolution of the weight's rank.

    It uses no atomics, so the same call gives the same bits.

    Args:
        grad_out: The gradient of that sum. If the forward call had an activation, take the gradient through it first.
        x, weight, stride, padding, output_padding, dilation, groups, layout: As in the forward call.
        transposed: Whether that was a transposed convolution.
        prologue: As in the forward call. `grad_x` is then the gradient of the prologue's result.
        wanted: Some of "x", "weight" and "bias". The others are not computed.
        out: An array to take the first gradient that is wanted.
        dtype: The type of all three. By default `grad_x` has the type of `x`, and the others that of `weight`.
        tf32, config, stream: As for `nbkern.matmul`.

    Returns:
        `(grad_x, grad_weight, grad_bias)`, with None for those that are not wanted.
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
