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
from nbkern.runtime.moving import beside, to_device, to_host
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
    """A layer's weights, (..., N, K), kept on the device in 4 or 8 bits or 2:4 sparse. See `docs/packed.md`.

    `nbkern.pack_weight` makes one from floats, and the `from_` methods from a checkpoint's arrays, on the host or the
    GPU and with any batch axes in front. Without a `g_idx`, the readers find the group's length from the shapes, and
    ask for `group=` where several fit. A length that divides K is taken unless a power of two fits too. A code, zero
    point or `g_idx` out of range, and a NaN among the codes or MXFP4's scales, raise a `ValueError` with their place.

    It never changes. A pickle holds its `to_codes()`, at a byte for each code, and is packed again on the device that
    the options choose.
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
        """Packs a weight from one code for each element. Each weight is `(code - zero) * scale`.

        Args:
            codes: (..., N, K). Integers from 0 to 15 for "int4" or to 255 for "int8", and float8_e4m3fn for "fp8". For
                "mxfp4", integers from 0 to 15, which stand for 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives.
            scales: (..., N, groups). Floats, of which float64 is rounded to float32. For "mxfp4", uint8 that stand for
                `2 ** (scale - 127)`.
            zeros: Integers in the codes' range, with the scales' shape. By default 8 for "int4" and 128 for "int8". The
                other formats have none.
            format: "int4", "int8", "fp8" or "mxfp4". Or "2:4", whose codes are the weights, with None for the scales.
            group: How many neighbours along K share a scale, which is a multiple of 32, or None for all. The last group
                may be short. MXFP4's is 32.
            g_idx: (K,), each input's group, in the place of `group`. All matrices of a batch share it.
        """
        if isinstance(format, str) and format == SPARSE:
            sources.refuse_for_sparse(scales=scales, zeros=zeros, group=group, g_idx=g_idx)
            return cls._sparse(codes, "codes", prunes=False)
        with beside(codes=codes, scales=scales, zeros=zeros):
            return cls._of(sources.from_codes(codes, scales, zeros, sources.format_named(format), group, g_idx))

    @classmethod
    @opaque
    def from_gptq(
        cls, qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, version: int, group: int | None = None
    ) -> PackedWeight:
        """Packs a GPTQ checkpoint's arrays, of 4 or 8 bits, with or without act-order (`g_idx`).

        `version` is 2 if the checkpoint's format is "gptq_v2", and otherwise 1.
        """
        with beside(qweight=qweight, qzeros=qzeros, scales=scales):
            return cls._of(sources.from_gptq(qweight, qzeros, scales, g_idx, version, group))

    @classmethod
    @opaque
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> PackedWeight:
        """Packs an AWQ checkpoint's arrays, in its "gemm" version."""
        with beside(qweight=qweight, qzeros=qzeros, scales=scales):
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
        """Packs a compressed-tensors checkpoint's arrays, in its "pack-quantized" format of 4 or 8 bits."""
        arrays = weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx
        with beside(weight_packed=weight_packed, weight_scale=weight_scale, weight_zero_point=weight_zero_point):
            return cls._of(sources.from_compressed_tensors(*arrays, group))

    @classmethod
    @opaque
    def from_mxfp4(cls, blocks: Any, scales: Any) -> PackedWeight:
        """Packs uint8 arrays of (..., N, K / 32, 16) and (..., N, K / 32), as GPT-OSS has them."""
        with beside(blocks=blocks, scales=scales):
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
        """The shape of the weights that it stands for."""
        return self._layout.shape

    @property
    def nbytes(self) -> int:
        """Its bytes on the device.

        That counts a scale for every 128 inputs at least, a zero point as wide as its scale, and K padded to a multiple
        of up to 128.
        """
        return self._memory.size

    @property
    def format(self) -> str:
        """The format's name, such as "int4"."""
        return self._storage.packing.format.name

    @property
    def group(self) -> int | None:
        """The group's length, as `from_codes` takes it."""
        return self._grouping.length

    @property
    def g_idx(self) -> Any:
        """Each input's group, as `from_codes` takes it, or None."""
        return copy.copy(self._grouping.g_idx)

    @property
    def mT(self) -> PackedWeight:
        """With the last two axes swapped. It shares the memory."""
        swapped, (*batch, rows, columns), (*outer, down, across) = copy.copy(self), self.shape, self._layout.strides
        swapped._hold(self._memory, Layout((*batch, columns, rows), (*outer, across, down), self._layout.dtype))
        return swapped

    @property
    def T(self) -> PackedWeight:
        """The transpose of a single matrix. It shares the memory."""
        if len(self.shape) > 2:
            raise ValueError(f"The weight has shape {self.shape}, and T would reverse all its axes; use mT.")
        return self.mT

    @opaque
    def unpack(self, dtype: Any = np.float32) -> DeviceArray:
        """The weights as a `DeviceArray`, each rounded from float32 to `dtype`, a float of 16 bits or more."""
        if (wanted := as_dtype(dtype, "dtype")).kind != "float" or wanted.is_fp8:
            raise TypeError(f"dtype is {wanted}; it must be a float of 16 bits or more.")
        weights = unpack_columns(self, wanted, range(self._storage.terms))
        return weights.mT if self._is_transposed else weights

    @opaque
    def to_codes(self) -> tuple[DeviceArray, DeviceArray | None, DeviceArray | None]:
        """`(codes, scales, zeros)` on the device, as `from_codes` takes them, and so never transposed.

        `zeros` is None for a symmetric weight. A 2:4 sparse one gives `(weights, None, None)`.
        """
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

    def __reduce__(self) -> tuple[Any, ...]:
        """As codes, since the layout is private. On the host, since a pickler keeps them all until it is done."""
        arrays = [it if it is None else to_host(it) for it in self.to_codes()]
        return _unpickled, (arrays, self.format, self.group, self.g_idx, self._is_transposed)

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A PackedWeight is no array; its unpack() gives one.")

    def __repr__(self) -> str:
        return f"<PackedWeight {self.shape} of {self._layout.dtype}, {self.nbytes:,} bytes>"


def _unpickled(arrays: list[Any], format: str, group: int | None, g_idx: Any, is_transposed: bool) -> PackedWeight:
    """Stored pickles call it by this module and name."""
    weight = PackedWeight.from_codes(*arrays, format=format, group=group, g_idx=g_idx)
    return weight.mT if is_transposed else weight


def pack_weight(weight: Any, format: str, *, group: int | None = None, prune: bool = False) -> PackedWeight:
    """Rounds a layer's weights to the nearest codes of a format, with no zero points.

    A group's largest magnitude becomes 7, 127 or 448. In MXFP4 it falls between 4 and 8, and is clipped at 6. The
    scales have a 16-bit weight's type, and are otherwise float32.

    Args:
        weight: (..., N, K), in floats. One that is not finite raises `ValueError`.
        format: "int4", "int8", "fp8" or "mxfp4". Or "2:4", which has no scales and keeps the weight's type: float16,
            bfloat16, FP8 or int8.
        group: As for `nbkern.PackedWeight.from_codes`.
        prune: For "2:4", whether to keep the two largest of each aligned four along K. Otherwise a four with more than
            two non-zeros is refused.

    Returns:
        An `nbkern.PackedWeight`.
    """
    if isinstance(format, str) and format == SPARSE:
        sources.refuse_for_sparse(group=group)
        return PackedWeight._sparse(weight, "weight", read_flag(prune, "prune"))
    if read_flag(prune, "prune"):
        raise ValueError(f"prune is True, but format is {format!r}; only {SPARSE!r} prunes.")
    chosen, (*_, terms) = (
        sources.format_named(format),
        sources.within_limits("weight", sources.floats(weight, "weight")),
    )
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
