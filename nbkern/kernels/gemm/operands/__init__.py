"""The loaders of a product's operands: a file for each kind, which describes the kernel's parameters."""

from typing import Any

from nbkern.kernels.gemm.operands.complex_numbers import ComplexLoader
from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.operands.gathered import GatheredLoader
from nbkern.kernels.gemm.operands.listed import ListedLoader
from nbkern.kernels.gemm.operands.nested import NestedLoader
from nbkern.kernels.gemm.operands.packed import PackedLoader
from nbkern.kernels.gemm.operands.paired import PairedLoader
from nbkern.kernels.gemm.operands.sliced import SlicedLoader
from nbkern.kernels.gemm.operands.sparse import SparseLoader
from nbkern.kernels.gemm.operands.totalled import TotalledLoader
from nbkern.kernels.gemm.operands.unfolded import TapsLoader, UnfoldedLoader
from nbkern.kernels.gemm.plan import Load
from nbkern.tile.experimental import Place

_LOADERS = {
    "dense": DenseLoader,
    "complex": ComplexLoader,
    "gathered": GatheredLoader,
    "sliced": SlicedLoader,
    "totalled": TotalledLoader,
    "listed": ListedLoader,
    "nested": NestedLoader,
    "packed": PackedLoader,
    "sparse": SparseLoader,
    "paired": PairedLoader,
    "taps": TapsLoader,
    "unfolded": UnfoldedLoader,
}


def loader_of(load: Load) -> DenseLoader:
    return _LOADERS[load.kind]()


def source_for(operand: Any, place: Place) -> Any:
    """What one task loads its tiles from: the parameter itself, unless that works something out for each task."""
    return operand.source_for(place) if hasattr(operand, "source_for") else operand
