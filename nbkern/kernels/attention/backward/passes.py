"""In float16 the scores' gradient can overflow where dq and dk would fit. A second pass then mends those rows.

Every column of a sum that took an infinite term is infinite or NaN, so the first pass looks at just one.
The second is launched regardless, and ends at once unless the first saw any. Its weights are smaller by a power of two
(see `shrink`), and it leaves every finite row as it is, so that small gradients lose no bit.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from nbkern.kernels.attention.backward.row_stats import HAS_OVERFLOWED, SHRUNK_BY, Marks
from nbkern.tile import Fragment, bool_, select, sync_warp
from nbkern.tile.experimental import DType, Parameter, Scalar, elements


@dataclass(frozen=True)
class OnlyPass:
    """For the types whose range is that of the sums."""

    is_first = is_needed = True

    def note_overflow(self, sums: Fragment) -> None:
        pass

    def restored(self, scale: Scalar) -> Scalar:
        return scale

    def writes(self, address: Scalar, dtype: DType, exists: Scalar) -> Scalar:
        return exists


@dataclass(frozen=True)
class EitherPass:
    """A kernel parameter."""

    marks: Marks
    is_first: Scalar = Parameter(bool_)

    @property
    def is_needed(self) -> Scalar:
        return self.is_first | (self.marks.load(0, HAS_OVERFLOWED, ~self.is_first) != 0)

    def note_overflow(self, sums: Fragment) -> None:
        finite = (abs(sums.row(row)[0]) < math.inf for row in range(len(sums.layout.thread_rows())))
        self.marks.store(0, HAS_OVERFLOWED, (1.0,), self.is_first & ~functools.reduce(operator.and_, finite))

    def restored(self, scale: Scalar) -> Scalar:
        return select(self.is_first, scale, scale * self.marks.load(0, SHRUNK_BY, ~self.is_first))

    def writes(self, address: Scalar, dtype: DType, exists: Scalar) -> Scalar:
        """Whether to write the row that starts at this address."""
        (written,) = elements.load(address, dtype, 1, exists & ~self.is_first)
        sync_warp()  # all of the row's lanes look before any stores
        return exists & (self.is_first | ~(abs(written) < math.inf))


Pass = OnlyPass | EitherPass


def describe_pass(may_overflow: bool) -> Pass:
    return EitherPass(Marks()) if may_overflow else OnlyPass()
