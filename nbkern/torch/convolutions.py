"""`nbkern.torch.conv2d` and its kin. Their gradients are convolutions too, so they have derivatives of any order."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

import nbkern
from nbkern.ops.conv.geometry import Geometry
from nbkern.ops.conv.gradients import GRADIENTS
from nbkern.ops.conv.shapes import MapShapes, lies_channels_last
from nbkern.ops.layers.functions import through_activation
from nbkern.plan.dtypes import uint8
from nbkern.plan.layout import Layout
from nbkern.torch.autocast import narrowed
from nbkern.torch.operators import operator
from nbkern.torch.products import empty_product, home_of, uses_tf32
from nbkern.torch.refusals import check_tensors, refuse_second_derivatives
from nbkern.torch.sums import summed_to

# The last arguments of each operation here. `padding` is what lies before and after each axis in turn, or else `word`.
_SETTINGS = "int[] stride, int[] padding, str? word, int[] output_padding, int[] dilation, int groups, bool transposed"
_SETTINGS += ", str layout, bool? tf32"
_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str? activation"


def _convolution(rank: int) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        dtype: torch.dtype | None = None,
        tf32: bool | None = None,
    ) -> Tensor:
        """PyTorch's function of this name, and then `activation(result + residual)`.

        All four tensors get gradients. The result has PyTorch's memory format, and the weight's gradient has the
        weight's layout. With an activation, the backward pass convolves again, so only the operands are saved.
        `activation`, `residual` and `dtype` are as for `nbkern.conv2d`. `tf32` is as for `nbkern.torch.matmul`, and
        does not follow cuDNN's own setting.
        """
        numbers = stride, padding, 0, dilation, groups, False
        return _call(rank, input, weight, bias, residual, activation, dtype, tf32, *numbers)

    convolve.__name__ = convolve.__qualname__ = f"conv{rank}d"
    return convolve


def _transposed(rank: int) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        dtype: torch.dtype | None = None,
        tf32: bool | None = None,
    ) -> Tensor:
        """PyTorch's function of this name, with the further keywords and the gradients of `nbkern.torch.conv2d`."""
        numbers = stride, padding, output_padding, dilation, groups, True
        return _call(rank, input, weight, bias, residual, activation, dtype, tf32, *numbers)

    convolve.__name__ = convolve.__qualname__ = f"conv_transpose{rank}d"
    return convolve


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


def _call(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *others: Any) -> Tensor:
    *_, stride, padding, output_padding, dilation, groups, transposed = others
    check_tensors(
        input=x, weight=weight, **{name: it for name, it in (("bias", bias), ("residual", residual)) if it is not None}
    )
    if weight.ndim != rank + 2:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must have two axes of channels, and {rank} of taps."
        )
    try:
        return _convolve(rank, x, weight, bias, residual, *others)
    except (ValueError, TypeError, RuntimeError):  # the operator's messages would quote what was rewritten for it
        numbers = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
        _checked(x, weight, transposed, numbers | {"groups": groups, "layout": "nchw"})
        raise


def _convolve(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Any, *others: Any) -> Tensor:
    activation, dtype, tf32, stride, padding, output_padding, dilation, groups, transposed = others
    if bias is not None and bias.shape != (weight.shape[1] * groups if transposed else weight.shape[0],):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; it must have one value for each of the result's channels."
        )
    word, channels = padding if isinstance(padding, str) else None, -rank - 1
    pads = [] if word else _listed(padding)
    pairs = [it if isinstance(it, Sequence) else (it, it) for it in pads * (rank if len(pads) == 1 else 1)]
    pads = [it for before, after in pairs for it in (before, after)]
    numbers = _listed(stride), pads, word, _listed(output_padding), _listed(dilation), groups, transposed
    x, weight = narrowed(x, weight)
    if rank == 1 or x.ndim <= rank or not (_has_channels_last(x, rank) or _has_channels_last(weight, rank)):
        return convolution_op(x, weight, bias, residual, activation, dtype, *numbers, "nchw", tf32).contiguous()
    if lies_channels_last(x.shape[channels:], x.stride()[channels:]):
        return convolution_op(x, weight, bias, residual, activation, dtype, *numbers, "nchw", tf32)
    x, residual = (it.movedim(channels, -1) if it is not None and it.ndim > rank else it for it in (x, residual))
    return convolution_op(x, weight, bias, residual, activation, dtype, *numbers, "nhwc", tf32).movedim(-1, channels)


def _listed(numbers: Any) -> list[Any]:
    return list(numbers) if isinstance(numbers, Sequence) else [numbers]


def _has_channels_last(tensor: Tensor, rank: int) -> bool:
    """PyTorch's choice of the result's memory format, which heeds the strides of axes of length 1 too."""
    return suggest_memory_format(tensor if tensor.ndim == rank + 2 else tensor[None]) != torch.contiguous_format


def _keywords(settings: Sequence[Any]) -> dict[str, Any]:
    stride, pads, word, output_padding, dilation, groups, _, layout, _ = settings
    padding = word or [pads[at : at + 2] for at in range(0, len(pads), 2)]
    numbers = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return numbers | {"groups": groups, "layout": layout}


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any], **others: Any) -> Tensor:
    *_, transposed, _, tf32 = settings
    function = getattr(nbkern, f"conv{'_transpose' * transposed}{weight.ndim - 2}d")
    return function(x, weight, bias, tf32=uses_tf32(tf32, x, weight), **_keywords(settings), **others)


def _geometry(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> Geometry:
    return _checked(x, weight, settings[-3], _keywords(settings))


def _checked(x: Tensor, weight: Tensor, transposed: bool, keywords: dict[str, Any]) -> Geometry:
    """In layouts of bytes, whose strides are PyTorch's."""
    layouts = (Layout(tuple(it.shape), it.stride(), uint8) for it in (x, weight))
    return Geometry.of(next(layouts), next(layouts), weight.ndim - 2, transposed, SimpleNamespace(**keywords))


def _empty(shapes: MapShapes, like: Tensor) -> Tensor:
    layout = shapes.layout_of(None, uint8, uint8)
    return like.new_empty_strided(layout.shape, layout.strides) if layout.size else like.new_empty(layout.shape)


@operator("convolution", f"({_OPERANDS}, ScalarType? dtype, {_SETTINGS}) -> Tensor")
def convolution_op(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    residual, activation, dtype, *settings = others
    return _forward(x, weight, bias, settings, residual=residual, activation=activation, dtype=dtype)


@convolution_op.register_fake
def _convolution_result(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    _, _, _, dtype, *settings = others
    return _empty(_geometry(x, weight, settings).result, empty_product((), dtype, x=x, weight=weight))


@operator("convolution_activation_backward", f"(Tensor grad, {_OPERANDS}, {_SETTINGS}) -> Tensor")
def activation_backward_op(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    """It convolves again, so that the forward pass need not store the activation's argument."""
    residual, activation, *settings = others
    epilogue = through_activation(activation)(grad=grad)
    return _forward(x, weight, bias, settings, residual=residual, epilogue=epilogue, dtype=grad.dtype)


@activation_backward_op.register_fake
def _activation_backward_result(grad: Tensor, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return _empty(_geometry(x, weight, others[3:]).result, home_of(x, weight, grad).new_empty((), dtype=grad.dtype))


@operator(
    "convolution_backward",
    f"(Tensor grad, Tensor x, Tensor weight, bool[] wants, ScalarType? bias_dtype, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)",
)
def backward_op(grad: Tensor, x: Tensor, weight: Tensor, wants: Sequence[bool], *rest: Any) -> tuple[Tensor, ...]:
    """The weight's gradient lies as the weight does. Those that are not wanted are empty."""
    bias_dtype, *settings = rest
    keywords: dict[str, Any] = _keywords(settings) | {
        "transposed": settings[-3],
        "tf32": uses_tf32(settings[-1], x, weight),
    }
    names, made = [name for name, is_wanted in zip(GRADIENTS, wants, strict=True) if is_wanted], {}
    if "weight" in names and not weight.is_contiguous():
        made["weight"] = torch.empty_like(weight, device=home_of(grad, x, weight).device)
        nbkern.conv_backward(grad, x, weight, wanted="weight", out=made["weight"], **keywords)
    if "bias" in names and bias_dtype != weight.dtype:
        made["bias"] = nbkern.conv_backward(grad, x, weight, wanted="bias", dtype=bias_dtype, **keywords)[2]
    if others := [name for name in names if name not in made]:
        results = nbkern.conv_backward(grad, x, weight, wanted=others, **keywords)
        made |= {name: it for name, it in zip(GRADIENTS, results, strict=True) if it is not None}
    return tuple(made[name] if name in made else grad.new_empty(0) for name in GRADIENTS)


@backward_op.register_fake
def _backward_results(
    grad: Tensor, x: Tensor, weight: Tensor, wants: Sequence[bool], bias_dtype: torch.dtype | None, *settings: Any
) -> tuple[Tensor, ...]:
    geometry, home = _geometry(x, weight, settings), home_of(grad, x, weight)
    results = (
        _empty(geometry.x, home.new_empty((), dtype=x.dtype)),
        torch.empty_like(weight, device=home.device),
        home.new_empty(geometry.result.columns, dtype=bias_dtype),
    )
    return tuple(it if is_wanted else grad.new_empty(0) for it, is_wanted in zip(results, wants, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, residual, ctx.activation, _, *ctx.settings = inputs
    ctx.residual = None if residual is None else (residual.shape, residual.dtype)
    ctx.save_for_backward(x, weight, bias, None if ctx.activation is None else residual)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, residual = ctx.saved_tensors
    *wants, needs_residual = ctx.needs_input_grad[:4]
    if ctx.activation is not None:
        grad = activation_backward_op(grad, x, weight, bias, residual, ctx.activation, *ctx.settings)
    bias_dtype = None if bias is None else bias.dtype
    made = backward_op(grad, x, weight, wants, bias_dtype, *ctx.settings) if any(wants) else (None,) * len(wants)
    gradients = (it if is_wanted else None for it, is_wanted in zip(made, wants, strict=True))
    return (
        *gradients,
        summed_to(grad, *ctx.residual) if needs_residual else None,
        *[None] * (2 + len(ctx.settings)),
    )


def _save_for_second(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    grad, x, weight, ctx.wants, _, *ctx.settings = inputs
    ctx.save_for_backward(grad, x, weight)


def _second_backward(ctx: Any, of_x: Tensor, of_weight: Tensor, of_bias: Tensor) -> tuple[Tensor | None, ...]:
    """Each gradient is linear in `grad`, and in the other operand."""
    (grad, x, weight), settings = ctx.saved_tensors, ctx.settings
    (has_x, has_weight, has_bias), (needs_grad, needs_x, needs_weight) = ctx.wants, ctx.needs_input_grad[:3]
    total = None
    if needs_grad:
        ones = [1] * (weight.ndim - 2) * (settings[-2] == "nchw")
        total = of_bias.to(grad.dtype).reshape(-1, *ones).expand(grad.shape) if has_bias else None
        for operands, is_given in (((of_x, weight), has_x), ((x, of_weight), has_weight)):
            total = convolution_op(*operands, None, total, None, grad.dtype, *settings) if is_given else total
    return (
        total,
        backward_op(grad, x, of_weight, [True, False, False], None, *settings)[0] if needs_x and has_weight else None,
        backward_op(grad, of_x, weight, [False, True, False], None, *settings)[1] if needs_weight and has_x else None,
        *[None] * (2 + len(settings)),
    )


convolution_op.register_gradient(_save, _backward)
backward_op.register_gradient(_save_for_second, _second_backward)
refuse_second_derivatives(activation_backward_op, "a convolution with an activation")
