"""From a launch's named arguments to the kernel's block of parameters."""

from __future__ import annotations

import cmath
import contextlib
import numbers
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nbkern.plan.block import ANY_CLUSTER
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BY_NAME, DType
from nbkern.plan.image import POINTER, TENSOR_MAP, KernelImage, ParameterSlot
from nbkern.plan.program import Launch, Pointer, TensorMap
from nbkern.plan.traced import Traced, atomic, pinned
from nbkern.runtime.device import PackedLaunch

MAX_BLOCKS = 2**31 - 1

_INTEGER_CODES = {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_CODES: dict[tuple[str, type], str] = {
    ("float32", float): "f",
    ("float64", float): "d",
    **{(kind, int): code for kind, code in _INTEGER_CODES.items()},
    **{(f"u{kind}", int): code.upper() for kind, code in _INTEGER_CODES.items()},
}
_CODE_OF_KIND = {kind: code for (kind, _), code in _CODES.items()}


def pack(launch: Launch, image: KernelImage, card: Card) -> PackedLaunch:
    """Arguments that the kernel has no slot for are ignored: compiling drops the parameters that it never reads."""
    image = replace(image, cluster=launch.cluster) if image.cluster == ANY_CLUSTER else image
    _check_size(launch.blocks, image, card)
    arguments = dict(flatten(launch.arguments))
    block = bytearray(image.parameter_bytes)
    pointers, tensor_maps, traced = [], [], []
    for slot in image.parameters:
        value = arguments.get(slot.name)
        if not slot.length and (code := _CODES.get((slot.kind, value.__class__))):
            if type(value) is Traced:
                traced.append((slot.offset, code, value))
                continue
            with contextlib.suppress(struct.error, OverflowError):  # refused below, by name
                struct.pack_into(f"<{code}", block, slot.offset, value)
                continue
        where = f"{image.name}'s parameter {slot.name}"
        if slot.name not in arguments:
            raise TypeError(f"{where} was given no value; the arguments are {', '.join(arguments) or 'none'}.")
        if slot.length:
            pointers += _pack_column(block, slot, _expect(list, value, f"{where} takes a list"), where)
        elif slot.kind == POINTER:
            pointers.append((slot.offset, _expect(Pointer, value, f"{where} takes an array")))
        elif slot.kind == TENSOR_MAP:
            if value is not None:  # this launch does not use it
                tensor_maps.append((slot.offset, _expect(TensorMap, value, f"{where} takes a tensor map")))
        else:
            encoded = _encode_number(pinned(value), BY_NAME[slot.kind], where)
            block[slot.offset : slot.offset + len(encoded)] = encoded
    parameters = _with_traced(bytes(block), sorted(traced))
    return PackedLaunch(image, launch.blocks, parameters, tuple(pointers), tuple(tensor_maps), launch.work)


def _pack_column(block: bytearray, slot: ParameterSlot, values: list[Any], where: str) -> list[tuple[int, Pointer]]:
    """Of a table. Gives the holes for its pointers."""
    if len(values) > slot.length:
        raise ValueError(f"{where} has room for {slot.length} rows, not {len(values)}.")
    if slot.kind == POINTER:
        return [(slot.offset + 8 * at, _expect(Pointer, it, f"{where} takes arrays")) for at, it in enumerate(values)]
    try:
        struct.pack_into(f"<{len(values)}{_CODE_OF_KIND[slot.kind]}", block, slot.offset, *values)
    except (struct.error, OverflowError) as error:
        raise ValueError(f"{where} has type {slot.kind}, which cannot hold all its rows: {error}.") from None
    return []


def _with_traced(block: bytes, slots: list[tuple[int, str, Any]]) -> bytes:
    """One step of the trace packs them all between the fixed bytes, and raises if one does not fit."""
    form, parts, end = "<", [], 0
    for at, code, value in slots:
        form += f"{at - end}s" * (at > end) + code
        parts += [block[end:at]] * (at > end) + [value]
        end = at + struct.calcsize(f"<{code}")
    return atomic(struct.Struct(f"{form}{len(block) - end}s").pack)(*parts, block[end:]) if slots else block


def flatten(arguments: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    flat = []
    for name, value in arguments.items():
        if type(value) is not int and isinstance(value, (dict, Mapping)):  # the test for a Mapping is slow
            flat += flatten(value, f"{prefix}{name}.")
        else:
            flat.append((f"{prefix}{name}", value))
    return flat


def _check_size(blocks: Any, image: KernelImage, card: Card) -> None:
    if not isinstance(blocks, (int, np.integer)) or not 1 <= blocks <= MAX_BLOCKS or blocks % image.cluster:
        raise ValueError(
            f"{image.name} cannot run as {blocks!r} blocks; "
            f"it takes from 1 to {MAX_BLOCKS:,}, in whole clusters of {image.cluster}."
        )
    if image.shared_bytes > card.shared_per_block:
        raise ValueError(
            f"{image.name} needs {image.shared_bytes:,} bytes of shared memory, "
            f"and a block on the {card.name} has {card.shared_per_block:,}."
        )


def _expect(kind: type, value: Any, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{wanted}, not {value!r}.")
    return value


def _encode_number(value: Any, dtype: DType, where: str) -> bytes:
    """A float is rounded to the slot's type. Nothing else may change."""
    if isinstance(value, np.generic):
        value = value.item()
    kind = {"float": numbers.Real, "complex": numbers.Complex}.get(dtype.kind, numbers.Integral)
    _expect(kind, value, f"{where} takes a number of type {dtype}")
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.array(value, dtype.numpy)
        fits = (
            stored.item() == value if isinstance(value, int) else cmath.isfinite(stored.item()) == cmath.isfinite(value)
        )
    except (OverflowError, TypeError):
        fits = False
    if not fits:
        raise ValueError(f"{where} has type {dtype}, which cannot hold {value!r}.")
    return stored.tobytes()
