"""Comparisons and selection."""

import numpy as np

from nbkern.emulator.instructions.decoding import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    TYPES,
    Instruction,
    Reader,
    Step,
    bits_of,
    instruction,
)
from nbkern.emulator.instructions.floating import Function, format_of
from nbkern.emulator.machine.crew import Crew

_ORDER: dict[str, Function] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER = _ORDER | {"ne": np.not_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Function] = _ORDER | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparable(it: Instruction, index: int, type: str, flushes: bool) -> Reader:
    if type in INTEGER_TYPES or (type in ("f32", "f64") and not flushes):
        return it.source(index, type)
    form, read = format_of(type), it.source(index, bits_of(type))

    def values(crew: Crew) -> np.ndarray:
        bits = read(crew)[:, None].view(np.uint16) if type.endswith("x2") else read(crew)
        return form.decode(form.flush(bits) if flushes else bits)

    return values


def _comparison(it: Instruction, type: str) -> Reader:
    """For pairs it has two columns."""
    relations, flushes = _FLOAT if type in FLOAT_TYPES else _INTEGER, it.flag("ftz")
    relation, a, b = (
        relations[it.required(*relations)],
        _comparable(it, 1, type, flushes),
        _comparable(it, 2, type, flushes),
    )
    return lambda crew: relation(a(crew), b(crew))


@instruction("setp")
def set_predicate(it: Instruction) -> Step:
    type = it.type()
    compare, combine = _comparison(it, type), _COMBINATIONS.get(it.option(*_COMBINATIONS))
    writers = [it.writer(operand, "pred") for operand in it.vector(0)]
    if len(writers) == 1 and not combine:
        write = writers[0]
        return lambda crew: write(crew, compare(crew))
    other = it.source(3, "pred") if combine else None

    def step(crew: Crew) -> None:
        holds = compare(crew)
        results = list(holds.T) if holds.ndim == 2 else [holds, ~holds]
        if combine and other:
            results = [combine(result, other(crew)) for result in results]
        for write, result in zip(writers, results, strict=False):
            write(crew, result)

    return step


@instruction("set")
def set_value(it: Instruction) -> Step:
    result, type = it.type(), it.type()
    compare, write, nbytes = _comparison(it, type), it.target(0, result), TYPES[result].itemsize
    element = np.dtype(f"u{nbytes // 2 if type.endswith('x2') else nbytes}")
    true = format_of(result).encode(np.ones(1)) if result in FLOAT_TYPES else ~np.zeros(1, element)
    return lambda crew: write(crew, (compare(crew) * true).view(f"u{nbytes}").ravel())


def _choose(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
    return np.where(condition, a, b)


@instruction("selp")
def select(it: Instruction) -> Step:
    type = it.type()
    return it.compute(_choose, type, type, type, "pred")


@instruction("slct", types=("s32", "f32"))
def select_by_sign(it: Instruction) -> Step:
    type, selector = it.type(), it.type()
    return it.compute(lambda a, b, c: _choose(a, b, c >= 0), type, type, type, selector)
