"""GPU kernels in Python that beat the vendor's."""

from nbkern.errors import Error
from nbkern.launch.explain import explain
from nbkern.ops.attention import attention, attention_varlen
from nbkern.ops.deformable import deformable_attention, deformable_attention_backward
from nbkern.ops.matmul import matmul
from nbkern.ops.matmul.config import GemmConfig
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.moving import to_device, to_host
from nbkern.runtime.options import options

__version__ = "0.1.0"
__all__ = [
    "DeviceArray",
    "Error",
    "GemmConfig",
    "attention",
    "attention_varlen",
    "deformable_attention",
    "deformable_attention_backward",
    "explain",
    "matmul",
    "options",
    "to_device",
    "to_host",
]
