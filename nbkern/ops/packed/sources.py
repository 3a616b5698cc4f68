"""A weight's arrays as users have them, checked and seen in one way: with a row for each output."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from nbkern.kernels.packed.plan import Fields
from nbkern.ops.arrays.walks import check_size
from nbkern.ops.outer_axes import MOST_REPEATS
from nbkern.ops.packed.groups import Grouping, small_on_host
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import LARGEST, DType, bfloat16, float8_e4m3fn, float16, int32, uint8, uint32
from nbkern.plan.packing import FORMATS, SPARSE, Format
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.moving import to_device, to_host
from nbkern.runtime.operands import adopt

MX_GROUP = 32
_WORD = 32  # bits
_LONGEST = MAX_LENGTH // 16


class Source(NamedTuple):
    format: Format
    grouping: Grouping
    codes: DeviceArray
    fields: Fields
    scales: DeviceArray  # (..., rows, groups)
    zeros: DeviceArray | None = None
    zero_fields: Fields | None = None
    scales_name: str = "scales"
    has_turned_scales: bool = False  # from how the user gave them


def format_named(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; it must be one of {', '.join(map(repr, (*FORMATS, SPARSE)))}.")
    return FORMATS[name]


def group_for(format: Format, group: Any) -> Any:
    if format.name == "mxfp4" and group not in (None, MX_GROUP):
        raise ValueError(f"group is {group!r}; that of mxfp4 is {MX_GROUP}.")
    return MX_GROUP if format.name == "mxfp4" else group


def matrices(array: Any, name: str, dtypes: str, is_allowed: Any) -> tuple[int, ...]:
    """Its shape, if it is that of a batch of matrices."""
    layout = adopt(array, name).layout
    if not is_allowed(layout.dtype):
        raise TypeError(f"{name} has dtype {layout.dtype}; it must be {dtypes}.")
    if len(layout.shape) < 2 or not layout.size or max(layout.shape) > _LONGEST:
        raise ValueError(
            f"{name} has shape {layout.shape}; it must have two axes or more, each 1 to {_LONGEST:,} long."
        )
    return layout.shape


def within_limits(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` is that of the weights that the array holds. Each matrix takes its own launches."""
    if max(shape) > _LONGEST:
        raise ValueError(f"{name} holds weights of shape {shape}; an axis can be {_LONGEST:,} long at most.")
    if (count := math.prod(shape[:-2])) > MOST_REPEATS:
        raise ValueError(f"{name} holds {count:,} matrices, and {MOST_REPEATS:,} is the most; pack them in parts.")
    check_size(shape)
    return shape


def floats(array: Any, name: str) -> tuple[int, ...]:
    return matrices(array, name, "a float of 16 bits or more", lambda it: it.kind == "float" and not it.is_fp8)


def refuse_first(values: NDArray[Any], is_wrong: NDArray[np.bool_], name: str, rule: str) -> None:
    if is_wrong.any():
        place = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
        raise ValueError(f"{name}[{', '.join(map(str, place))}] is {values[place]}; it must be {rule}.")


def refuse_values(source: Source) -> None:
    """The scale or code that packing found wrong."""
    format, scales = source.format, to_host(source.scales.mT if source.has_turned_scales else source.scales)
    is_usable = abs(scales.astype(np.float64)) <= format.largest_scale
    refuse_first(scales, ~is_usable, source.scales_name, f"finite, and within ±{format.largest_scale:.0e}")
    codes, most = to_host(source.codes), (1 << format.bits) - 1
    if format.name == "fp8":
        refuse_first(codes, codes != codes, "codes", "a number")
    else:
        refuse_first(codes, (codes < 0) | (codes > most), "codes", f"0 to {most}")


def sparse_matrices(weight: Any, name: str) -> tuple[int, ...]:
    allowed = f"float16, bfloat16, FP8 or int8 for {SPARSE}", (float16, bfloat16, *LARGEST).__contains__
    return within_limits(name, matrices(weight, name, *allowed))


def refuse_for_sparse(**given: Any) -> None:
    for name in (name for name, it in given.items() if it is not None):
        raise ValueError(f"{name} is given, but a {SPARSE} weight has none; pass None.")


def refuse_dense(weight: NDArray[Any], name: str) -> NoReturn:
    counts = np.add.reduceat(weight != 0, range(0, weight.shape[-1], 4), axis=-1, dtype=np.uint8)
    *outer, four = np.unravel_index((counts > 2).argmax(), counts.shape)
    raise ValueError(
        f"{name}[{', '.join(map(str, outer))}, {4 * four}:{4 * four + 4}] has {counts[*outer, four]} non-zeros, and "
        f"{SPARSE} allows two. pack_weight(..., prune=True) keeps the two largest."
    )


def from_codes(codes: Any, scales: Any, zeros: Any, format: Format, group: Any, g_idx: Any) -> Source:
    if group is not None and g_idx is not None:
        raise ValueError("group and g_idx are both given; pass one of them.")
    is_fp8, is_mx = format.name == "fp8", format.name == "mxfp4"
    allowed = ("float8_e4m3fn", float8_e4m3fn.__eq__) if is_fp8 else _INTEGERS
    *outer, terms = within_limits("codes", matrices(codes, "codes", *allowed))
    found, group = (_exponents if is_mx else floats)(scales, "scales"), group_for(format, group)
    grouping = Grouping.even(terms, group) if g_idx is None else Grouping.of(terms, found[-1], None, g_idx)
    _require("scales", found, (*outer, grouping.count), f"codes has shape {(*outer, terms)} and group is {group}")
    if is_mx:
        _refuse_nan_exponents(scales)
    codes = to_device(codes)
    source = Source(format, grouping, codes, Fields(uint8 if is_fp8 else _dtype(codes)), to_device(scales))
    if zeros is None:
        return source
    if format.exponent_bits:
        raise ValueError(f"zeros is given, but {format.name} has no zero points.")
    return _with_whole_zeros(source, zeros, "zeros", 0)


def from_gptq(qweight: Any, qzeros: Any, scales: Any, g_idx: Any, version: Any, group: Any) -> Source:
    if type(version) is not int or version not in (1, 2):
        raise ValueError(f"version is {version!r}; it must be 2 if the checkpoint's format is 'gptq_v2', and else 1.")
    (*batch, words, rows), found = _words(qweight, "qweight"), floats(scales, "scales")
    format = _integer_format(_words(qzeros, "qzeros")[-1], rows, "qzeros", "outputs")
    _require("scales", found, (*batch, found[-2], rows), f"qweight has {rows} outputs")
    terms = words * _WORD // format.bits
    if (
        g_idx is not None
        and (listed := adopt(g_idx, "g_idx").layout.shape)
        and _count_words(listed[-1], format) == words
    ):
        terms = listed[-1]  # which may not fill the last word
    within_limits("qweight", (*batch, rows, terms))
    grouping = Grouping.of(terms, found[-2], group, g_idx)
    _require("scales", found, (*batch, grouping.count, rows), f"group is {group}")
    _require("qzeros", _words(qzeros, "qzeros"), (*found[:-1], _count_words(rows, format)), f"scales has shape {found}")
    codes = to_device(qweight).mT
    source = Source(
        format, grouping, codes, Fields(_dtype(codes), format.bits), to_device(scales).mT, has_turned_scales=True
    )
    # Version 1 takes 1 off every field at once, so a zero point of 0 borrows from its neighbour.
    fields = Fields(_dtype(qzeros), format.bits, "rows", offset=_in_each_field(1, format) * (version == 1))
    return _with_packed_zeros(source, to_device(qzeros).mT, fields)


def from_awq(qweight: Any, qzeros: Any, scales: Any, group: Any) -> Source:
    (*batch, terms, words), format, found = _words(qweight, "qweight"), FORMATS["int4"], floats(scales, "scales")
    because, rows = (
        f"qweight has shape {(*batch, terms, words)}, with 8 outputs in a word",
        words * _WORD // format.bits,
    )
    within_limits("qweight", (*batch, rows, terms))
    _require("scales", found, (*batch, found[-2], rows), because)
    grouping = Grouping.of(terms, found[-2], group, None)
    _require("scales", found, (*batch, grouping.count, rows), f"group is {group}")
    _require("qzeros", _words(qzeros, "qzeros"), (*batch, grouping.count, words), because)
    codes, zeros = (Fields(_dtype(it), format.bits, "rows", evens_first=True) for it in (qweight, qzeros))
    source = Source(format, grouping, to_device(qweight).mT, codes, to_device(scales).mT, has_turned_scales=True)
    return _with_packed_zeros(source, to_device(qzeros).mT, zeros)


def from_compressed_tensors(packed: Any, scales: Any, shape: Any, zeros: Any, g_idx: Any, group: Any) -> Source:
    (*outer, words), found = _words(packed, "weight_packed"), floats(scales, "weight_scale")
    sizes = small_on_host(shape, "weight_shape", 2)
    if sizes.dtype.kind not in "iu" or sizes.ndim != 1 or sizes[-2:-1].tolist() != outer[-1:]:
        raise ValueError(f"weight_shape is {sizes}; it must be two integers: the {outer[-1]} outputs, and the inputs.")
    terms = int(sizes[-1])
    format = _integer_format(words, terms, "weight_packed", "inputs")
    within_limits("weight_packed", (*outer, terms))
    is_unset = g_idx is not None and (small_on_host(g_idx, "weight_g_idx", terms) == -1).all()
    grouping = Grouping.of(terms, found[-1], group, None if is_unset else g_idx, "weight_g_idx")
    _require(
        "weight_scale",
        found,
        (*outer, grouping.count),
        f"weight_packed has shape {(*outer, words)} and group is {group}",
    )
    fields = Fields(_dtype(packed), format.bits)
    source = Source(format, grouping, to_device(packed), fields, to_device(scales), scales_name="weight_scale")
    if zeros is None:
        return source
    if adopt(zeros, "weight_zero_point").layout.dtype.bits < _WORD:  # signed, and not packed
        return _with_whole_zeros(source, zeros, "weight_zero_point", format.middle)
    wanted = (*outer[:-1], _count_words(outer[-1], format), grouping.count)
    _require("weight_zero_point", _words(zeros, "weight_zero_point"), wanted, f"weight_scale has shape {found}")
    return _with_packed_zeros(source, to_device(zeros), Fields(_dtype(zeros), format.bits, "rows"))


def from_mxfp4(blocks: Any, scales: Any) -> Source:
    shape, format = matrices(blocks, "blocks", "uint8", uint8.__eq__), FORMATS["mxfp4"]
    if len(shape) < 3 or shape[-1] != MX_GROUP // 2:
        raise ValueError(f"blocks has shape {shape}; it must be (..., outputs, inputs / {MX_GROUP}, {MX_GROUP // 2}).")
    within_limits("blocks", (*shape[:-2], shape[-2] * MX_GROUP))
    _require("scales", _exponents(scales, "scales"), shape[:-1], f"blocks has shape {shape}")
    _refuse_nan_exponents(scales)
    blocks = to_device(blocks)
    if blocks.strides[-2] != shape[-1] * blocks.strides[-1]:
        blocks = blocks.copy()
    grouping, codes = Grouping.even(shape[-2] * MX_GROUP, MX_GROUP), blocks.reshape(*shape[:-2], -1)
    return Source(format, grouping, codes, Fields(uint8, format.bits), to_device(scales))


_INTEGERS = "an integer type", lambda it: it.is_integer


def _dtype(array: Any) -> DType:
    return adopt(array, "an array").layout.dtype


def _words(array: Any, name: str) -> tuple[int, ...]:
    return matrices(array, name, "int32", (int32, uint32).__contains__)


def _exponents(scales: Any, name: str) -> tuple[int, ...]:
    return matrices(scales, name, "uint8: each scale's exponent, plus 127", uint8.__eq__)


def _refuse_nan_exponents(scales: Any) -> None:
    values = to_host(scales)
    refuse_first(values, values == 255, "scales", "less, since that stands for NaN")


def _count_words(count: int, format: Format) -> int:
    return ceil_div(count * format.bits, _WORD)


def _in_each_field(value: int, format: Format) -> int:
    return sum(value << shift for shift in range(0, _WORD, format.bits))


def _integer_format(words: int, count: int, name: str, what: str) -> Format:
    if found := [it for it in (FORMATS["int4"], FORMATS["int8"]) if _count_words(count, it) == words]:
        return found[0]
    raise ValueError(f"{name} has {words} words for {count} {what}, which fits neither 4 bits nor 8.")


def _require(name: str, shape: tuple[int, ...], wanted: tuple[int, ...], because: str) -> None:
    if shape != wanted:
        raise ValueError(f"{name} has shape {shape}; it must be {wanted}, since {because}.")


def _with_whole_zeros(source: Source, zeros: Any, name: str, offset: int) -> Source:
    """Symmetric ones are dropped."""
    _require(name, matrices(zeros, name, *_INTEGERS), source.scales.shape, "the scales have that shape")
    values, most = to_host(zeros), (1 << source.format.bits) - 1 - offset
    refuse_first(values, (values < -offset) | (values > most), name, f"{-offset} to {most}")
    if (values == source.format.middle - offset).all():
        return source
    return source._replace(zeros=to_device(zeros), zero_fields=Fields(_dtype(zeros), offset=offset))


def _with_packed_zeros(source: Source, zeros: DeviceArray, fields: Fields) -> Source:
    """Symmetric ones are dropped."""
    if (to_host(zeros).astype(np.uint32) == _in_each_field(source.format.middle, source.format) - fields.offset).all():
        return source
    return source._replace(zeros=zeros, zero_fields=fields)
