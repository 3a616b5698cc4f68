"""GPU kernels in Python: matrix products, convolutions, attention and more, and a toolkit for your own."""

import importlib
import types
import typing

from nbkern import fast
from nbkern.errors import Error
from nbkern.launch.explain import explain
from nbkern.launch.graph import Graph, capture
from nbkern.launch.precompile import precompile
from nbkern.ops.functions import (
    ColumnMax,
    ColumnSum,
    PerBatch,
    PerColumn,
    PerDistance,
    PerElement,
    PerHead,
    PerRow,
    RowMax,
    RowSum,
    Scalar,
    epilogue,
    prologue,
    score_mod,
)
from nbkern.ops.gemm import matmul
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.layers import gated_linear, gemm, gemm_layernorm_gemm, gemm_softmax, linear
from nbkern.runtime.arithmetic import Arithmetic as _Arithmetic
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.late_imports import importing as _importing
from nbkern.runtime.moving import synchronize, to_device, to_host
from nbkern.runtime.opaque import opaque as _opaque
from nbkern.runtime.options import options

if typing.TYPE_CHECKING:
    from nbkern.ops.arrays import einsum, elementwise, empty, tensordot, zeros
    from nbkern.ops.attention import attention, attention_backward, attention_varlen, attention_varlen_backward
    from nbkern.ops.attention.append import append_kv, rope_and_append
    from nbkern.ops.conv import (
        conv1d,
        conv2d,
        conv3d,
        conv_backward,
        conv_transpose1d,
        conv_transpose2d,
        conv_transpose3d,
    )
    from nbkern.ops.deformable import deformable_attention, deformable_attention_backward
    from nbkern.ops.experts import mixture_of_experts
    from nbkern.ops.gemm.each import matmul_each
    from nbkern.ops.gemm.grouped import grouped_matmul
    from nbkern.ops.gemm.scaled import scaled_matmul
    from nbkern.ops.gemm.topk import gemm_topk
    from nbkern.ops.kernel import kernel
    from nbkern.ops.layers.gradients import linear_backward
    from nbkern.ops.mlp import mlp
    from nbkern.ops.packed import PackedWeight, pack_weight
    from nbkern.ops.quantize import quantize
    from nbkern.ops.rowwise import layer_norm, rms_norm, rope, sample

__version__ = "0.1.0"
__all__ = [
    "ColumnMax",
    "ColumnSum",
    "DeviceArray",
    "Error",
    "GemmConfig",
    "Graph",
    "PackedWeight",
    "PerBatch",
    "PerColumn",
    "PerDistance",
    "PerElement",
    "PerHead",
    "PerRow",
    "RowMax",
    "RowSum",
    "Scalar",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "capture",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_backward",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deformable_attention",
    "deformable_attention_backward",
    "einsum",
    "elementwise",
    "empty",
    "epilogue",
    "explain",
    "fast",
    "gated_linear",
    "gemm",
    "gemm_layernorm_gemm",
    "gemm_softmax",
    "gemm_topk",
    "grouped_matmul",
    "kernel",
    "layer_norm",
    "linear",
    "linear_backward",
    "matmul",
    "matmul_each",
    "mixture_of_experts",
    "mlp",
    "options",
    "pack_weight",
    "precompile",
    "prologue",
    "quantize",
    "rms_norm",
    "rope",
    "rope_and_append",
    "sample",
    "scaled_matmul",
    "score_mod",
    "synchronize",
    "tensordot",
    "to_device",
    "to_host",
    "zeros",
]

for _function in (
    *(gated_linear, gemm, gemm_layernorm_gemm, gemm_softmax, linear, matmul),
    *(capture, epilogue, explain, options, precompile, prologue, score_mod, synchronize, to_device, to_host),
    *(it for kind in (DeviceArray, _Arithmetic) for it in vars(kind).values() if isinstance(it, types.FunctionType)),
):
    _opaque(_function)

# These are imported at their first use, since together they would add half to the time that the package's import takes.
_FAMILIES = {
    **dict.fromkeys(("attention", "attention_backward", "attention_varlen", "attention_varlen_backward"), "attention"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "conv_backward"), "conv"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "conv"),
    **dict.fromkeys(("deformable_attention", "deformable_attention_backward"), "deformable"),
    **dict.fromkeys(("einsum", "elementwise", "empty", "tensordot", "zeros"), "arrays"),
    **dict.fromkeys(("layer_norm", "rms_norm", "rope", "sample"), "rowwise"),
    **dict.fromkeys(("PackedWeight", "pack_weight"), "packed"),
    "append_kv": "attention.append",
    "rope_and_append": "attention.append",
    "gemm_topk": "gemm.topk",
    "grouped_matmul": "gemm.grouped",
    "kernel": "kernel",
    "linear_backward": "layers.gradients",
    "matmul_each": "gemm.each",
    "mixture_of_experts": "experts",
    "mlp": "mlp",
    "quantize": "quantize",
    "scaled_matmul": "gemm.scaled",
}

if not typing.TYPE_CHECKING:  # else a checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _FAMILIES:
            raise AttributeError(f"module 'nbkern' has no attribute {name!r}", name=name)
        with _importing:
            value = getattr(importlib.import_module(f"nbkern.ops.{_FAMILIES[name]}"), name)
        globals()[name] = value = value if isinstance(value, type) else _opaque(value)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
