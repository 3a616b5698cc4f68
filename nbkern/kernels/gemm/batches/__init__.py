"""The kinds of batch: a file for each, which describes the kernel's schedule and where its results go."""

from nbkern.kernels.gemm.batches.chosen import ChosenBatch
from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.kernels.gemm.batches.grouped import GroupedBatch
from nbkern.kernels.gemm.batches.grouped_terms import TermBatch
from nbkern.kernels.gemm.batches.listed import ListedBatch
from nbkern.kernels.gemm.batches.nested import NestedBatch
from nbkern.kernels.gemm.batches.swapped_groups import SwappedBatch
from nbkern.kernels.gemm.plan import Gemm

_BATCHES = {
    "even": EvenBatch,
    "grouped": GroupedBatch,
    "grouped terms": TermBatch,
    "swapped groups": SwappedBatch,
    "listed": ListedBatch,
    "nested": NestedBatch,
    "chosen": ChosenBatch,
}


def batch_of(plan: Gemm) -> EvenBatch:
    return _BATCHES[plan.batching.kind]()
