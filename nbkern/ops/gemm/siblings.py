"""The kernels that a tiled product might take at other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nbkern.kernels.gemm.passes.plan import Combine
from nbkern.kernels.repack.plan import Repack
from nbkern.ops.builder import spec_of
from nbkern.ops.gemm import gemv
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.variants import variants
from nbkern.plan.card import Card
from nbkern.plan.image import KernelSpec
from nbkern.plan.strided import StridedAccess


def siblings_of(fits: Mapping[bool, Fit], path: str, card: Card, config: GemmConfig) -> Iterator[KernelSpec]:
    """`fits` are by whether the operands are swapped. A kernel whose result must be repacked seldom wins."""
    if path == "sm90" and config == GemmConfig() and True in fits:
        yield from (spec_of("gemm.gemv.sm90", it) for it in gemv.kernels_for(fits[True]))
    offered = [(fit, it.kernel) for _, fit in sorted(fits.items()) for it in variants(fit, path, card, config)[0]]
    for fit, kernel in sorted(offered, key=lambda pair: pair[0].repacks_c(pair[1])):
        yield spec_of(f"gemm.{path}", kernel.compiled)
        epilogue = kernel.epilogue and kernel.epilogue.unstaged()
        for vectorized in (True, False) if kernel.can_split else ():
            yield spec_of("gemm.passes.combine", Combine(kernel.sum_dtype, fit.result_dtype, vectorized, epilogue))
        if fit.repacks_c(kernel):
            bits = StridedAccess(fit.result_dtype.unsigned)
            yield spec_of("repack.strided", Repack(bits, bits))
