"""Numbers that carry their slopes. A plain function that is compiled for them gives its derivatives: forward mode.

That needs no source and no tape, so branches, loops and calls stay as they are.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from nbkern import fast
from nbkern.compiler.partials import PARTIALS, Slope
from nbkern.compiler.python_numbers import Arithmetic, as_python, is_float
from nbkern.compiler.shapes import Shape
from nbkern.compiler.values import Operator, Scalar, Value, convert, is_scalar, select


def _operator(function: Any) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        are_numbers = all(is_scalar(x) or isinstance(x, Dual) for x in operands)
        return WithSlopes(function, function)(*operands) if are_numbers else NotImplemented

    return apply


def _both_ways(function: Any) -> tuple[Operator, Operator]:
    apply = _operator(function)
    return apply, lambda self, other: apply(other, self)


@dataclass(frozen=True, eq=False, repr=False)
class Dual:
    """A record. A slope that is known at compile time, as most are, takes no register."""

    value: Scalar
    slopes: tuple[Slope, ...]  # along each argument whose derivative is wanted
    arithmetic: Arithmetic

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda b, a: (a // b, a % b))
    __pow__, __rpow__ = _both_ways(operator.pow)
    __neg__, __pos__, __abs__ = map(_operator, (operator.neg, operator.pos, abs))
    __lt__, __le__, __eq__ = map(_operator, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_operator, (operator.gt, operator.ge, operator.ne))

    def __repr__(self) -> str:
        return "<a float that is being differentiated>"

    def __float__(self) -> NoReturn:
        raise TypeError("this cannot be differentiated")

    def __bool__(self) -> bool:
        return bool(self.value)  # which says why not

    def standing_for(self, number: Any) -> Dual:
        """For a variable that holds this on one path, and the number on another."""
        return number if isinstance(number, Dual) else replace(self, value=number, slopes=(Slope(),) * len(self.slopes))

    def selected(self, test: Value, if_true: Any, if_false: Any) -> Dual:
        def choose(x: Scalar, y: Scalar) -> Scalar:
            return x if x is y else select(test, *self.arithmetic.floats(x, y))

        a, b = self.standing_for(if_true), self.standing_for(if_false)
        slopes = (
            Slope(choose(x.size, y.size), x.is_live if x.is_live is y.is_live else select(test, x.is_live, y.is_live))
            for x, y in zip(a.slopes, b.slopes, strict=True)
        )
        return replace(self, value=choose(a.value, b.value), slopes=tuple(slopes))


def is_dual(shape: Shape | None) -> bool:
    return shape is not None and shape.detail is Dual


def without_slopes(shape: Shape) -> Shape:
    """The shape that it has where nothing is differentiated."""
    if shape.kind == "tuple":
        return Shape("tuple", shape.detail, tuple(map(without_slopes, shape.parts)))
    return shape.parts[0] if is_dual(shape) else shape


def _value_of(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(_value_of, x))
    return as_python(x.value, x.arithmetic) if isinstance(x, Dual) else x


@dataclass(frozen=True)
class WithSlopes:
    """One of the functions in `PARTIALS`, and what computes it from plain numbers."""

    function: Any
    compute: Callable[..., Any]

    def __call__(self, /, *operands: Any, **keywords: Any) -> Any:
        if keywords:
            operands = inspect.signature(self.function).bind(*operands, **keywords).args
        result = self.compute(*map(_value_of, operands))
        duals = {place: x for place, x in enumerate(operands) if isinstance(x, Dual)}
        if not (duals and isinstance(result, Value) and is_float(result)):
            return result
        first = next(iter(duals.values()))
        numbers = [convert(x, result.dtype) if isinstance(x, Value) else x for x in map(_value_of, (result, *operands))]
        partials = [PARTIALS[self.function](place, *as_python(tuple(numbers), first.arithmetic)) for place in duals]
        slopes = _chained(partials, list(duals.values()))
        return Dual(result, slopes, first.arithmetic) if any(it.is_live is not False for it in slopes) else result


def _chained(factors: Sequence[Any], duals: Sequence[Dual]) -> tuple[Slope, ...]:
    """Along each argument, the sum of each dual's slope times its factor, which is a number or a Slope."""
    factors = [it if isinstance(it, Slope) else Slope(it, True) for it in factors]
    by_argument = zip(*(it.slopes for it in duals), strict=True)
    return tuple(_total(map(_product, factors, slopes), duals[0].arithmetic) for slopes in by_argument)


def _product(a: Slope, b: Slope) -> Slope:
    if a.is_live is False or b.is_live is False:
        return Slope()
    return Slope(_fusible(a.size) * _fusible(b.size), a.is_live & b.is_live)


def _total(terms: Iterable[Slope], arithmetic: Arithmetic) -> Slope:
    live = [it for it in terms if it.is_live is not False]
    if len(live) < 2:
        return next(iter(live), Slope())
    size = functools.reduce(operator.add, (_as_number(it, arithmetic) for it in live))
    flags = [it.is_live for it in live]
    return Slope(size, any(it is True for it in flags) or functools.reduce(operator.or_, flags))


def _fusible(x: Scalar) -> Scalar:
    """A slope owes nothing to Python's roundings, so it follows a kernel's rules, and products fuse with sums."""
    return convert(x, x.dtype) if isinstance(x, Value) else x


def _as_number(slope: Slope, arithmetic: Arithmetic) -> Value:
    return select(slope.is_live, *arithmetic.floats(slope.size, 0.0))


def differentiate(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    wanted: Sequence[int],
    upstream: Any,
    arithmetic: Arithmetic,
) -> tuple[Any, ...]:
    """The function's result, and `upstream` times its slope along each of the arguments whose places are `wanted`."""
    if any(isinstance(x, Dual) for x in (*arguments, *_members(upstream))):
        raise TypeError("a derivative cannot be differentiated")
    seeded = list(arguments)
    for place in (place for place in wanted if is_float(arguments[place])):
        slopes = tuple(Slope(1.0, True) if other == place else Slope() for other in wanted)
        seeded[place] = Dual(arithmetic.floats(arguments[place])[0], slopes, arithmetic)
    result = function(*seeded)
    if len(_members(result)) != len(_members(upstream)):
        raise TypeError(f"it has {len(_members(result))} results, and gradients for {len(_members(upstream))}")
    pairs = zip(_members(upstream), _members(result), strict=True)
    used = [(*arithmetic.floats(grad), x) for grad, x in pairs if grad is not None and isinstance(x, Dual)]
    totals = _chained(*zip(*used, strict=True)) if used else (Slope(),) * len(wanted)
    return _value_of(result), *(_as_number(it, arithmetic) for it in totals)


def _members(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


for _activation in (fast.sigmoid, fast.silu, fast.gelu_tanh):  # their steps' slopes would overflow in the tails
    _activation.register(Dual, WithSlopes(_activation, _activation))
