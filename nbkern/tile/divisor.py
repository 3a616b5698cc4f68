"""Division by a number that the host knows, as a multiplication and a shift."""

from dataclasses import dataclass

from nbkern.compiler import Parameter, Scalar, convert
from nbkern.plan.dtypes import int32, uint32, uint64


@dataclass(frozen=True)
class Divisor:
    """A kernel parameter, filled by `plan.arithmetic.divisor`."""

    value: Scalar = Parameter(int32)
    multiplier: Scalar = Parameter(uint32)
    shift: Scalar = Parameter(uint32)

    def divide(self, count: Scalar) -> tuple[Scalar, Scalar]:
        """The quotient and remainder of a count in [0, 2**31)."""
        quotient = convert(convert(convert(count, uint32), uint64) * self.multiplier >> (self.shift & 63), int32)
        return quotient, count - quotient * self.value


def unravel(index: Scalar, lengths: tuple[Divisor, ...]) -> tuple[Scalar, ...]:
    """Coordinates, innermost first. The outermost axis needs no length."""
    coordinates = []
    for length in lengths:
        index, coordinate = length.divide(index)
        coordinates.append(coordinate)
    return (*coordinates, index)
