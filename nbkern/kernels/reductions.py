"""Reductions along rows or columns. Each has a state for any set of elements, and a way to merge two states."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from nbkern import fast
from nbkern.plan.fusion import Reduction
from nbkern.tile import bool_, convert, device_function, float32, select
from nbkern.tile.experimental import DType, Scalar, StridedMatrix, bind, elements, exchange

_math = bind("math")

State = tuple[Scalar, ...]


def reducer(reduction: Reduction, dtype: DType) -> Reducer:
    extremes = {"max": _Max, "largest": _Largest, "smallest": _Smallest}
    return {"sum": _Sum, "softmax": _Softmax, "moments": _Moments, **extremes}[reduction.kind](dtype)


@dataclass(frozen=True)
class Reducer:
    dtype: DType

    def of(self, values: Sequence[Scalar], counted: Sequence[Scalar]) -> State:
        """The values that are not counted may be anything."""
        raise NotImplementedError

    def merged(self, first: State, second: State) -> State:
        raise NotImplementedError

    def results(self, state: State) -> State:
        return state

    def empty(self) -> State:
        return self.of([convert(0, self.dtype)], [convert(False, bool_)])

    def over_lanes(self, state: State, masks: Sequence[int]) -> State:
        for mask in masks:
            state = self.merged(state, tuple(exchange(field, mask) for field in state))
        return state

    def store(self, states: StridedMatrix, slot: Scalar, place: Scalar, state: State) -> None:
        """The matrix has a column for each place, and a row for each field of each slot."""
        for index, field in enumerate(state):
            states.store(slot * len(state) + index, place, field)

    def load(self, states: StridedMatrix, slot: Scalar, place: Scalar) -> State:
        """A slot that does not exist is empty."""
        empty = self.empty()
        first = slot * len(empty)
        return tuple(select(first < states.rows, states.load(first + i, place), none) for i, none in enumerate(empty))


@dataclass(frozen=True)
class _Sum(Reducer):
    def of(self, values: Sequence[Scalar], counted: Sequence[Scalar]) -> State:
        return (functools.reduce(operator.add, _masked(values, counted, 0.0)),)

    def merged(self, first: State, second: State) -> State:
        return (first[0] + second[0],)


@dataclass(frozen=True)
class _Max(Reducer):
    """A NaN stays visible."""

    def of(self, values: Sequence[Scalar], counted: Sequence[Scalar]) -> State:
        return functools.reduce(self.merged, zip(_masked(values, counted, -math.inf)))

    def merged(self, first: State, second: State) -> State:
        return (select((second[0] > first[0]) | (second[0] != second[0]), second[0], first[0]),)


@dataclass(frozen=True)
class _Largest(Reducer):
    """NaN is the largest. It is for whole tiles, so it masks nothing, and a float32 costs one instruction."""

    def of(self, values: Sequence[Scalar], counted: Sequence[Scalar]) -> State:
        return functools.reduce(self.merged, zip(values))

    def merged(self, first: State, second: State) -> State:
        return (elements.extreme("max", first[0], second[0]),)

    def empty(self) -> State:
        return (convert(-math.inf, self.dtype),)


@dataclass(frozen=True)
class _Smallest(_Largest):
    def merged(self, first: State, second: State) -> State:
        return (-larger(-first[0], -second[0]),)

    def empty(self) -> State:
        return (convert(math.nan, self.dtype),)


@dataclass(frozen=True)
class _Softmax(Reducer):
    """The maximum, and the sum of exp(x - maximum)."""

    def of(self, values: Sequence[Scalar], counted: Sequence[Scalar]) -> State:
        scores = _masked(values, counted, -math.inf)
        top = functools.reduce(larger, scores)
        return top, functools.reduce(operator.add, [exp_below(score, top) for score in scores])

    def merged(self, first: State, second: State) -> State:
        top = larger(first[0], second[0])
        return top, first[1] * exp_below(first[0], top) + second[1] * exp_below(second[0], top)

    def results(self, state: State) -> State:
        return state[0], 1 / state[1]


@dataclass(frozen=True)
class _Moments(Reducer):
    """The count, one of the values, the mean's distance from that, and the sum of squares around the mean.

    Nothing cancels when the mean is large, and equal values have an exact mean.
    """

    def of(self, values: Sequence[Scalar], counted: Sequence[Scalar]) -> State:
        count = functools.reduce(operator.add, [convert(counts, self.dtype) for counts in counted])
        pivot = select(counted[0], values[0], 0.0)  # if the first is beyond an edge, all are
        distances = _masked([value - pivot for value in values], counted, 0.0)
        total = functools.reduce(operator.add, distances)
        shift = total * fast.reciprocal(larger(count, convert(1, self.dtype)))
        squares = functools.reduce(operator.add, [distance * distance for distance in distances])
        return count, pivot, shift, squares - total * shift  # with so few values, this loses little

    def merged(self, first: State, second: State) -> State:
        (count, pivot, shift, squares), (more, other_pivot, other_shift, other_squares) = first, second
        pivot = select(count == 0, other_pivot, pivot)
        distance = select(more == 0, 0.0, (other_pivot - pivot) + (other_shift - shift))
        step = distance * select(count == 0, 1.0, more * fast.reciprocal(count + more))
        return count + more, pivot, shift + step, squares + other_squares + step * count * distance

    def results(self, state: State) -> State:
        count, pivot, shift, squares = state
        mean = pivot + shift
        # Squares that overflowed may have become inf - inf. A NaN among the values shows in the mean.
        return mean, select(squares == squares, squares / count, math.inf), (pivot - mean) + shift


def larger(x: Scalar, y: Scalar) -> Scalar:
    """Or the one that is not NaN."""
    return _math.larger(x, y, type=y.dtype)


def exp_below(x: Scalar, top: Scalar) -> Scalar:
    """exp(x - top), which is 0 if both are -inf."""
    distance = x - select(top == -math.inf, 0.0, top)
    return _math.exp2(distance * math.log2(math.e)) if distance.dtype == float32 else exp(distance)


@device_function
def exp(x: float) -> float:
    return math.exp(x)


def _masked(values: Sequence[Scalar], counted: Sequence[Scalar], nothing: float) -> list[Scalar]:
    return [select(counts, value, nothing) for value, counts in zip(values, counted, strict=True)]


def probe(values: Sequence[Scalar]) -> Scalar:
    """A number that is not finite if some value is not, at one instruction for two. Huge values can overflow it too."""
    return functools.reduce(operator.add, map(operator.mul, values[::2], values[1::2]))
