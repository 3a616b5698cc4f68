"""From subscripts, sublists or `tensordot`'s axes to a mode for each axis. Axes of one mode share an index."""

from __future__ import annotations

import itertools
import operator
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbkern.plan.layout import MAX_AXES, Layout

LETTERS = string.ascii_uppercase + string.ascii_lowercase

Mode = str | int  # those of an ellipsis are negative, counted from its last axis
Modes = tuple[Mode, ...]
Sublists = tuple[tuple[Any, ...], ...]  # of modes and ellipses: the operands', and perhaps the result's


class Equation(NamedTuple):
    operands: tuple[Modes, ...]
    result: Modes


def _few(items: Iterable[Any]) -> Iterable[Any]:
    """One more than could be right, so that an endless list is refused like any that is too long."""
    return itertools.islice(items, MAX_AXES + 2)


def _checked(equation: Equation) -> Equation:
    if len(equation.result) > MAX_AXES:
        raise ValueError(f"The result would have {len(equation.result)} axes, and {MAX_AXES} is the most.")
    return equation


def read_sublists(arguments: Sequence[Any]) -> tuple[Sublists, tuple[Any, ...]]:
    """Each operand is followed by its sublist, and the result's may come last. Gives those, and the operands."""
    paired = len(arguments) // 2 * 2
    if not paired:
        raise TypeError(f"subscripts is a {type(arguments[0]).__name__}; it must be a string, followed by operands.")
    try:
        given = *arguments[1:paired:2], *arguments[paired:]
        sublists = tuple(tuple(it if it is ... else operator.index(it) for it in _few(sublist)) for sublist in given)
    except TypeError:
        raise TypeError(
            "subscripts must be a string, or each operand must be followed by a list of integers and at most one `...`."
        ) from None
    if any(it is not ... and not 0 <= it < len(LETTERS) for sublist in sublists for it in sublist):
        raise ValueError(f"subscripts are {sublists}; each must be from 0 to {len(LETTERS) - 1}.")
    return sublists, tuple(arguments[:paired:2])


def _split(subscripts: str, count: int) -> Sublists:
    operands, arrow, result = subscripts.partition("->")
    terms = operands.split(",")
    if len(terms) != count:
        raise ValueError(f"subscripts is {subscripts!r}, which is for {len(terms)} operands, but {count} were given.")
    found = [re.findall(r"\.\.\.|[^ ]", term) for term in (*terms, *[result] * bool(arrow))]
    if stray := [it for term in found for it in term if it != "..." and it not in LETTERS]:
        raise ValueError(f"subscripts is {subscripts!r}, with a stray {stray[0]!r}; an axis is a letter, or in '...'.")
    return tuple(tuple(... if it == "..." else it for it in term) for term in found)


def _spelt_out(term: Sequence[Any], axes: int) -> Modes:
    """With so many axes for its ellipsis."""
    return tuple(mode for it in term for mode in (range(-axes, 0) if it is ... else [it]))


def einsum_equation(subscripts: str | Sublists, operands: Mapping[str, Layout]) -> Equation:
    count, title = len(operands), f"subscripts is {subscripts!r}"
    terms = _split(subscripts, count) if isinstance(subscripts, str) else subscripts
    if any(term.count(...) > 1 for term in terms):
        raise ValueError(f"{title}; an operand or the result can have only one ellipsis.")
    modes, widest = [], 0
    for term, (name, layout) in zip(terms, operands.items(), strict=False):
        named = len(term) - (... in term)
        if (rest := len(layout.shape) - named) < 0 or (rest and ... not in term):
            raise ValueError(f"{title}, which names {named} axes of {name}, but that has shape {layout.shape}.")
        modes.append(_spelt_out(term, rest))
        widest = max(widest, rest)
    used = [it for term in terms[:count] for it in term if it is not ...]
    result = terms[count] if len(terms) > count else (..., *sorted(it for it in used if used.count(it) == 1))
    for it in result:
        if it is not ... and (it not in used or result.count(it) > 1):
            raise ValueError(f"{title}; the result has {it!r}{' twice' if it in used else ', which no operand has'}.")
    if widest and ... not in result:
        raise ValueError(f"{title}; the operands' ellipses stand for {widest} axes, so the result needs one too.")
    return _checked(Equation(tuple(modes), _spelt_out(result, widest)))


def read_axes(axes: Any) -> Sublists:
    """Those of `a` and those of `b`."""
    try:
        if np.iterable(axes):
            of_a, of_b = (tuple(map(operator.index, _few(it) if np.iterable(it) else [it])) for it in axes)
            return of_a, of_b
        count = operator.index(axes)
    except (TypeError, ValueError):
        raise TypeError(f"axes is {axes!r}; it must be an integer, or a pair of axes or of lists of axes.") from None
    if not 0 <= count <= MAX_AXES:
        raise ValueError(f"axes is {count}; as a number of axes, it must be from 0 to {MAX_AXES}.")
    return tuple(range(-count, 0)), tuple(range(count))


def tensordot_equation(axes: Sublists, a: Layout, b: Layout) -> Equation:
    rank = len(a.shape)
    if any(abs(axis) > MAX_AXES for own in axes for axis in own):  # NumPy's own check would overflow
        raise ValueError(f"axes is {axes}, and no array has more than {MAX_AXES} axes.")
    of_a, of_b = normalize_axis_tuple(axes[0], rank, "axes"), normalize_axis_tuple(axes[1], len(b.shape), "axes")
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ValueError(
            f"a has shape {a.shape} and b {b.shape}; a's axes {of_a} must have the lengths of b's axes {of_b}."
        )
    second = tuple(of_a[of_b.index(axis)] if axis in of_b else rank + axis for axis in range(len(b.shape)))
    result = tuple(it for it in (*range(rank), *second) if it not in of_a)
    return _checked(Equation((tuple(range(rank)), second), result))


def lengths_of(equation: Equation, operands: Mapping[str, Layout]) -> dict[Mode, int]:
    """A length of 1 broadcasts from one operand to another, but not along a diagonal."""
    lengths: dict[Mode, int] = {}
    for modes, (name, layout) in zip(equation.operands, operands.items(), strict=True):
        for mode, length in zip(modes, layout.shape, strict=True):
            if lengths.get(mode, 1) == 1:
                lengths[mode] = length
            on_diagonal = layout.shape[modes.index(mode)]
            if length != on_diagonal or length not in (lengths[mode], 1):
                what = f"axis {mode} of '...'" if isinstance(mode, int) and mode < 0 else f"subscript {mode!r}"
                other = lengths[mode] if length == on_diagonal else on_diagonal
                raise ValueError(f"{name} has shape {layout.shape}, so {what} has length {length}, and also {other}.")
    return lengths
