"""nbkern's operations for PyTorch, with autograd, autocast and `torch.compile`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'nbkern.torch needs PyTorch: in the checkout, run `pip install ".[torch]"`.', name="torch"
    )

from nbkern.torch import flops  # noqa: F401 (it registers the formulas)
from nbkern.torch.attending import attention, attention_varlen, scaled_dot_product_attention
from nbkern.torch.convolutions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from nbkern.torch.deformable import MultiScaleDeformableAttnFunction, deformable_attention
from nbkern.torch.experts import mixture_of_experts
from nbkern.torch.fusion import matmul
from nbkern.torch.grouped import grouped_matmul
from nbkern.torch.hidden import gated_linear, mlp
from nbkern.torch.layers import linear
from nbkern.torch.loss import linear_cross_entropy
from nbkern.torch.models import swap_deformable_attention
from nbkern.torch.pointwise import elementwise
from nbkern.torch.refusals import UnsupportedError
from nbkern.torch.rows import layer_norm, rms_norm, rope
from nbkern.torch.swapping import swap_layers
from nbkern.torch.transformers import register_transformers

__all__ = [
    "MultiScaleDeformableAttnFunction",
    "UnsupportedError",
    "attention",
    "attention_varlen",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deformable_attention",
    "elementwise",
    "gated_linear",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "mixture_of_experts",
    "mlp",
    "register_transformers",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "swap_deformable_attention",
    "swap_layers",
]
