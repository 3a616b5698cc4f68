"""GPU kernels in Python that beat the vendor's."""

from nbkern.errors import Error

__version__ = "0.1.0"
__all__ = ["Error"]
