"""cvt, between any two of the integer and floating-point types."""

import numpy as np

from nbkern.emulator.floats import ROUNDINGS, exact_sum
from nbkern.emulator.instructions.decoding import (
    FP8_PAIRS,
    INTEGER_TYPES,
    TYPES,
    Instruction,
    Step,
    bits_of,
    instruction,
)
from nbkern.emulator.instructions.floating import Function, clamped, format_of

_TO_WHOLE = {f"{mode}i": ROUNDINGS[mode] for mode in ("rn", "rz", "rm", "rp")}


@instruction("cvt")
def convert(it: Instruction) -> Step:
    result, source = it.type(), it.type()
    if source in INTEGER_TYPES:
        function = _between_integers(it, result, source) if result in INTEGER_TYPES else _from_integer(it, result)
        return it.compute(function, result, source)
    if result in FP8_PAIRS or source in FP8_PAIRS:
        return _fp8_pairs(it, result, source)
    if source.endswith("x2"):
        raise ValueError("it converts no pairs")
    flushes = it.flag("ftz")
    function = _to_integer(it, result, source) if result in INTEGER_TYPES else _between_floats(it, result, source)
    if flushes:
        function = _flushed(function, result, source)
    if result.endswith("x2"):
        return it.compute(
            lambda high, low: function(high).astype(np.uint32) << 16 | function(low), result, "b32", "b32"
        )
    return it.compute(function, result, bits_of(source))


def _fp8_pairs(it: Instruction, result: str, source: str) -> Step:
    it.required("rn")
    if source == "f32" and "satfinite" in it.modifiers:
        narrow = _between_floats(it, result, source)
        return it.compute(lambda high, low: narrow(high).astype(np.uint16) << 8 | narrow(low), result, "b32", "b32")
    if result != "f16x2":
        raise ValueError("it makes FP8 from f32 with .satfinite, and f16x2 from FP8")
    widen = _between_floats(it, result, source)
    return it.compute(lambda pairs: widen(pairs[:, None].view(np.uint8)).view(np.uint32)[:, 0], result, source)


def _flushed(function: Function, result: str, source: str) -> Function:
    def evaluate(bits: np.ndarray) -> np.ndarray:
        converted = function(format_of("f32").flush(bits) if source == "f32" else bits)
        return format_of("f32").flush(converted) if result == "f32" else converted

    return evaluate


def _between_integers(it: Instruction, result: str, source: str) -> Function:
    dtype = TYPES[result]
    if not it.flag("sat"):
        return lambda value: value.astype(dtype)
    new, old = np.iinfo(dtype), np.iinfo(TYPES[source])
    return lambda value: value.clip(max(new.min, old.min), min(new.max, old.max)).astype(dtype)


def _from_integer(it: Instruction, result: str) -> Function:
    form, mode, saturates = format_of(result), it.required("rn", "rz", "rm", "rp"), it.flag("sat")
    it.ignore("ftz")

    def evaluate(value: np.ndarray) -> np.ndarray:
        if value.itemsize < 8 or saturates:
            return form.encode(clamped(value.astype(np.float64), saturates, False), None, mode)
        return form.encode(*exact_sum((value >> 32) * 2.0**32, (value & 0xFFFFFFFF).astype(np.float64)), mode)

    return evaluate


def _to_integer(it: Instruction, result: str, source: str) -> Function:
    form, dtype, to_whole = format_of(source), TYPES[result], _TO_WHOLE[it.required(*_TO_WHOLE)]
    it.ignore("sat")  # it always saturates
    limits = np.iinfo(dtype)
    from_nan = np.array(1 << limits.bits - 1 if source == "f64" or limits.bits == 64 else 0, np.uint64).astype(dtype)

    def evaluate(bits: np.ndarray) -> np.ndarray:
        value = to_whole(form.decode(bits))
        whole = np.maximum(value, float(limits.min)).astype(dtype)
        whole[value >= float(limits.max)] = limits.max
        whole[value != value] = from_nan
        return whole

    return evaluate


def _between_floats(it: Instruction, result: str, source: str) -> Function:
    new, old = format_of(result), format_of(source)
    to_whole, mode = _TO_WHOLE.get(it.option(*_TO_WHOLE)), it.option(*ROUNDINGS) or "rn"
    saturates, relu, stays_finite = it.flag("sat"), it.flag("relu"), it.flag("satfinite")
    if not (to_whole or saturates or relu or stays_finite):  # these keep a NaN's payload
        if (result, source) == ("f32", "bf16"):
            return lambda bits: bits.astype(np.uint32) << 16
        if (result, mode) == ("tf32", "rna"):
            return lambda bits: bits + np.isfinite(bits.view(np.float32)) * np.uint32(0x1000) & 0xFFFFE000
        if (source, mode) == ("f64", "rn") and result in ("f32", "f16"):
            return lambda bits: bits.view(np.float64).astype(f"float{result[1:]}").view(f"uint{result[1:]}")

    def evaluate(bits: np.ndarray) -> np.ndarray:
        value = old.decode(bits)
        value = clamped(to_whole(value) if to_whole else value, saturates, relu)
        return new.encode(value.clip(-new.largest, new.largest) if stays_finite else value, None, mode)

    return evaluate
