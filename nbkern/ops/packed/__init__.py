"""`nbkern.PackedWeight` and `nbkern.pack_weight`."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import numpy as np

from nbkern.launch.entry import Operation, run
from nbkern.ops.flags import read_flag
from nbkern.ops.packed import planners, sources
from nbkern.ops.packed.groups import Grouping
from nbkern.plan.arithmetic import round_up
from nbkern.plan.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32, uint8
from nbkern.plan.layout import Layout
from nbkern.plan.packing import SPARSE, Packing, Storage
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.dtypes import as_dtype
from nbkern.runtime.moving import to_device, to_host
from nbkern.runtime.opaque import opaque
from nbkern.runtime.operands.packed import PackedArray

_PACK = Operation("pack_weight", ("codes", "scales", "groups"), planners.plan_pack)
_QUANTIZE = Operation("pack_weight", ("weight",), planners.plan_quantize)
_COMPRESS = Operation("pack_weight", ("weight",), planners.plan_compress)
_UNPACK = Operation("unpack", ("weight",), planners.plan_unpack, takes_packed=("weight",))
_UNPACK_SCALES = Operation(
    "to_codes",
    ("weight", "spans"),
    planners.plan_unpack_scales,
    takes_packed=("weight",),
    capture_refusal="to_codes cannot be captured in a CUDA graph; call it before or after the capture.",
)


class PackedWeight(PackedArray):
    """Weights of 4 or 8 bits on the device, (..., N, K), each of which means `(code - zero) * scale`.

    Or 2:4 sparse ones, which keep their own values.

    `pack_weight` makes one from floats, and the `from_` methods from codes. It never changes.
    """

    _storage: Storage
    _grouping: Grouping

    def __init__(self, *args: Any, **keywords: Any) -> None:
        raise TypeError("A PackedWeight is made by nbkern.pack_weight, or by PackedWeight.from_codes and its kin.")

    @classmethod
    @opaque
    def from_codes(
        cls, codes: Any, scales: Any, zeros: Any = None, *, format: str, group: int | None = None, g_idx: Any = None
    ) -> PackedWeight:
        """From one code to an element.

        Args:
            codes: (..., N, K). Integers from 0, or for "fp8" float8_e4m3fn.
            scales: (..., N, groups). Floats, or for "mxfp4" uint8: the exponent plus 127.
            zeros: Integers of the same shape. By default 8 for "int4", and 128 for "int8".
            format: "int4", "int8", "fp8" or "mxfp4". Or "2:4", whose codes are the weights, with None for the scales.
            group: How many neighbours in a row share a scale: a multiple of 32, or None for all. The last may be short.
            g_idx: (K,), in its place: the group of each.
        """
        if isinstance(format, str) and format == SPARSE:
            sources.refuse_for_sparse(scales=scales, zeros=zeros, group=group, g_idx=g_idx)
            return cls._sparse(codes, "codes", prunes=False)
        return cls._of(sources.from_codes(codes, scales, zeros, sources.format_named(format), group, g_idx))

    @classmethod
    @opaque
    def from_gptq(
        cls, qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, version: int, group: int | None = None
    ) -> PackedWeight:
        """From a GPTQ checkpoint's arrays, of 4 or 8 bits. `version` is 2 if its format is "gptq_v2", and else 1."""
        return cls._of(sources.from_gptq(qweight, qzeros, scales, g_idx, version, group))

    @classmethod
    @opaque
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> PackedWeight:
        """From an AWQ checkpoint's arrays, in its "gemm" version."""
        return cls._of(sources.from_awq(qweight, qzeros, scales, group))

    @classmethod
    @opaque
    def from_compressed_tensors(
        cls,
        weight_packed: Any,
        weight_scale: Any,
        weight_shape: Any,
        weight_zero_point: Any = None,
        weight_g_idx: Any = None,
        *,
        group: int | None = None,
    ) -> PackedWeight:
        """From a compressed-tensors checkpoint's arrays, in its "pack-quantized" format."""
        arrays = weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx
        return cls._of(sources.from_compressed_tensors(*arrays, group))

    @classmethod
    @opaque
    def from_mxfp4(cls, blocks: Any, scales: Any) -> PackedWeight:
        """From uint8 arrays, (..., N, K / 32, 16) and (..., N, K / 32), as GPT-OSS has them."""
        return cls._of(sources.from_mxfp4(blocks, scales))

    @classmethod
    def _of(cls, source: sources.Source) -> PackedWeight:
        format, grouping, rows = source.format, source.grouping, source.scales.shape[-2]
        scales = given if (given := source.scales._layout.dtype) in (float16, bfloat16, uint8) else float32
        packing = Packing.of(format, grouping.span, scales, source.zeros is not None, grouping.g_idx is not None)
        storage = Storage(packing, rows, grouping.terms, len(grouping.of_spans) * grouping.span * format.bits // 8)
        inputs = source.codes, source.scales, grouping.of_spans
        settings = storage, source.fields, source.zero_fields
        memory, faults = run(_PACK, inputs, None, settings, None, {"zeros": source.zeros, **grouping.tables()})
        if faults.item():  # which also waits until the memory is filled
            sources.refuse_values(source)
        return cls._holding(memory, storage, grouping)

    @classmethod
    def _sparse(cls, weight: Any, name: str, prunes: bool) -> PackedWeight:
        *_, rows, terms = sources.sparse_matrices(weight, name)
        packing = Packing.sparse((weight := to_device(weight))._layout.dtype)
        storage = Storage(packing, rows, terms, round_up(terms, 32) * packing.format.bits // 8)
        memory, faults = run(_COMPRESS, (weight,), None, (storage, prunes))
        if faults.item():
            sources.refuse_dense(to_host(weight), name)
        return cls._holding(memory, storage, Grouping.even(terms, None))

    @classmethod
    def _holding(cls, memory: DeviceArray, storage: Storage, grouping: Grouping) -> PackedWeight:
        memory._allocation.export(None)
        weight, shape = cls.__new__(cls), (*memory.shape[:-1], storage.rows, storage.terms)
        weight._storage, weight._grouping = storage, grouping
        weight._hold(memory, Layout(shape, (*memory.strides[:-1], storage.pitch, 0), storage.packing))
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def nbytes(self) -> int:
        return self._memory.size

    @property
    def format(self) -> str:
        return self._storage.packing.format.name

    @property
    def group(self) -> int | None:
        """As `from_codes` takes it, and so is `g_idx`."""
        return self._grouping.length

    @property
    def g_idx(self) -> Any:
        return copy.copy(self._grouping.g_idx)

    @property
    def mT(self) -> PackedWeight:
        """With the last two axes swapped. It shares the memory."""
        swapped, (*batch, rows, columns), (*outer, down, across) = copy.copy(self), self.shape, self._layout.strides
        swapped._hold(self._memory, Layout((*batch, columns, rows), (*outer, across, down), self._layout.dtype))
        return swapped

    @property
    def T(self) -> PackedWeight:
        if len(self.shape) > 2:
            raise ValueError(f"The weight has shape {self.shape}, and T would reverse all its axes; use mT.")
        return self.mT

    @opaque
    def unpack(self, dtype: Any = np.float32) -> DeviceArray:
        """The weights, each rounded to `dtype` from float32."""
        if (wanted := as_dtype(dtype, "dtype")).kind != "float" or wanted.is_fp8:
            raise TypeError(f"dtype is {wanted}; it must be a float of 16 bits or more.")
        weights = unpack_columns(self, wanted, range(self._storage.terms))
        return weights.mT if self._is_transposed else weights

    @opaque
    def to_codes(self) -> tuple[DeviceArray, DeviceArray | None, DeviceArray | None]:
        """`(codes, scales, zeros)` as `from_codes` takes them, so never transposed. Symmetric zeros are None."""
        packing, scales, zeros = self._storage.packing, None, None
        if not packing.kept:
            inputs, beside = (self, self._grouping.first_spans), {"memory": self._memory}
            scales, zeros = run(_UNPACK_SCALES, inputs, None, (self._storage,), None, beside)
        dtype = packing.kept or (float8_e4m3fn if self.format == "fp8" else uint8)
        codes = unpack_columns(self, dtype, range(self._storage.terms), gives_codes=True)
        return codes, scales, zeros if packing.has_zeros else None

    @property
    def _is_transposed(self) -> bool:
        return self._layout.strides[-1] != 0

    def __copy__(self) -> PackedWeight:
        made = type(self).__new__(type(self))
        vars(made).update(vars(self))
        return made

    def __deepcopy__(self, memo: Any) -> PackedWeight:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A PackedWeight's layout is private, so it cannot be pickled; save its checkpoint, or to_codes()."
        )

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A PackedWeight is no array; its unpack() gives one.")

    def __repr__(self) -> str:
        return f"<PackedWeight {self.shape} of {self._layout.dtype}, {self.nbytes:,} bytes>"


def pack_weight(weight: Any, format: str, *, group: int | None = None, prune: bool = False) -> PackedWeight:
    """Rounds floats, (..., N, K), to the nearest codes of a format. Each group's largest magnitude sets its scale.

    `format` and `group` are as for `PackedWeight.from_codes`. "2:4" keeps the weight's type, and refuses more than
    two non-zeros in an aligned four, unless `prune` lets it keep the two largest.
    """
    if isinstance(format, str) and format == SPARSE:
        sources.refuse_for_sparse(group=group)
        return PackedWeight._sparse(weight, "weight", read_flag(prune, "prune"))
    if read_flag(prune, "prune"):
        raise ValueError(f"prune is True, but format is {format!r}; only {SPARSE!r} prunes.")
    chosen, (*_, terms) = sources.format_named(format), sources.floats(weight, "weight")
    grouping = Grouping.even(terms, sources.group_for(chosen, group))
    codes, scales, faults = run(_QUANTIZE, (to_device(weight),), None, (chosen, grouping.length or terms))
    if faults.item():
        values = to_host(weight)
        sources.refuse_first(values, ~(abs(values) <= np.finfo(np.float32).max), "weight", "finite in float32")
    return PackedWeight.from_codes(codes, scales, format=format, group=group)


def unpack_columns(
    weight: PackedWeight, dtype: DType, columns: range, out: Any = None, gives_codes: bool = False
) -> Any:
    """Of the weight as it was packed. Without `out`, its memory makes the result a DeviceArray."""
    beside = {"memory": weight._memory if out is None else None}
    return run(
        _UNPACK, (weight,), out, (weight._storage, dtype, gives_codes, columns.start, len(columns)), None, beside
    )
