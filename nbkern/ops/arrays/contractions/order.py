"""The steps of a contraction: each operand is summed over the modes that are its alone, and then they meet in pairs."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from nbkern.ops.arrays.contractions.subscripts import LETTERS, Equation, Mode, Modes
from nbkern.ops.arrays.contractions.tensors import Lengths, among
from nbkern.plan.traced import atomic, decided

_MOST_TO_SEARCH = 4  # operands, for which every order is tried


class Step(NamedTuple):
    sources: tuple[int, ...]  # one or two. The operands are numbered first, and then the steps' results
    kept: Modes


def steps_of(equation: Equation, lengths: Lengths) -> tuple[Step, ...]:
    """The last one gives the result."""
    modes = dict.fromkeys(mode for operand in equation.operands for mode in operand if len(equation.operands) > 2)
    return decided(_steps, equation, tuple((mode, _in_class(lengths[mode])) for mode in modes))


@atomic
def _in_class(length: int) -> int:
    """There are four in each octave."""
    dropped = max(length.bit_length() - 3, 0)
    return length >> dropped << dropped


@functools.lru_cache(1024)
def _steps(equation: Equation, lengths: tuple[tuple[Mode, int], ...]) -> tuple[Step, ...]:
    count = len(equation.operands)
    if count == 1:
        return (Step((0,), equation.result),)
    steps: list[Step] = []
    left = dict(enumerate(equation.operands))

    def kept_by(*sources: int) -> Modes:
        needed = sum((modes for at, modes in left.items() if at not in sources), equation.result)
        return among(tuple(dict.fromkeys(mode for at in sources for mode in left[at])), needed)

    def take(*sources: int) -> int:
        steps.append(Step(sources, kept_by(*sources)))
        for at in sources:
            del left[at]
        left[made := count + len(steps) - 1] = steps[-1].kept
        return made

    for at, modes in enumerate(equation.operands):
        if kept_by(at) != modes:
            take(at)
    for places in _path(list(left.values()), equation.result, dict(lengths)) if count > 2 else [(0, 1)]:
        # Where no order saves arithmetic, NumPy names several at once. Those with the fewest modes then go first.
        sources = [list(left)[place] for place in places]
        functools.reduce(take, sorted(sources, key=lambda at: len(left[at])) if len(sources) > 2 else sources)
    return tuple(steps)


def _path(operands: list[Modes], result: Modes, lengths: Lengths) -> list[tuple[int, ...]]:
    if len(lengths) > len(LETTERS):
        raise ValueError(f"subscripts has {len(lengths)} indices; with three operands or more, 52 is the most.")
    letters = dict(zip(lengths, LETTERS, strict=False))
    *terms, last = ("".join(letters[mode] for mode in modes) for modes in (*operands, result))
    stand_ins = (np.broadcast_to(False, [lengths[mode] for mode in modes]) for modes in operands)
    search = "optimal" if len(operands) <= _MOST_TO_SEARCH else "greedy"
    # With its usual bound on intermediates, NumPy would leave steps of three operands, which no GEMM makes.
    return np.einsum_path(f"{','.join(terms)}->{last}", *stand_ins, optimize=(search, 2**62))[0][1:]
