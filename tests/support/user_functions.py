"""A user's marked functions. A process can import them without pytest."""

import nbkern
from nbkern import (
    ColumnMax,
    ColumnSum,
    PerBatch,
    PerColumn,
    PerDistance,
    PerElement,
    PerHead,
    PerRow,
    RowMax,
    RowSum,
    Scalar,
)


@nbkern.epilogue
def scaled_relu(acc, shift: PerColumn, gain: PerRow, skip: PerElement, floor: Scalar):
    return max(acc + shift, floor) * gain + skip


@nbkern.epilogue
def with_statistics(
    acc, shift: PerColumn, gain: PerRow, skip: PerElement, floor: Scalar
) -> tuple[PerElement, RowSum, PerElement, RowMax, ColumnSum, ColumnMax]:
    before = acc + shift
    after = max(before, floor) * gain + skip
    return after, after + 1, before, before - 20, before + 1, after - 20  # padding would add to a sum, or be a maximum


@nbkern.prologue
def perturbed(x, mean: PerRow, gain: PerColumn, noise: PerElement, pull: Scalar):
    return (x - mean) * gain + noise + pull / x  # not finite in padding, where b's zeros cannot hide it


@nbkern.score_mod
def sloped(score, batch, head, i, j, slope: PerHead):
    return score + slope * (j - i)


@nbkern.score_mod
def relative(score, batch, head, i, j, table: PerDistance, slope: PerHead, share: PerBatch, gain: Scalar):
    return gain * score + share * table - slope * abs(j - i) / 64


@nbkern.elementwise
def _blended(x, y, share):
    return share * x + (1 - share) * y, x > y


def blended(**keywords):
    return _blended(**keywords, dtype=(None, bool))


def with_function(operation, role, name, own_operands, **keywords):
    """Calls the operation with one of these functions, bound to its operands. All go by name, which can be pickled."""
    bound = globals()[name](**{operand: keywords.pop(operand) for operand in own_operands})
    return getattr(nbkern, operation)(**keywords, **{role: bound})
