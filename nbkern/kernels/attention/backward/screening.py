"""What the two screens share. Each looks for lines that are not finite and that no score uses, a line to a thread.

The tensor cores multiply such a line by zero, which does not hide NaN, so its loads must leave it out. The window and
a mask's summary tell most of them. A screen first rules out the usual lines cheaply, so it seldom makes any score.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nbkern.kernels.attention.backward.passes_plan import Screen
from nbkern.kernels.attention.by_lane import dot, one_row
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Fragment, convert, device_function, lane_index
from nbkern.tile.experimental import Scalar, StridedAccess, StridedArray, StridedMatrix


@dataclass(frozen=True)
class Pairs:
    """A kernel parameter. Queries count from their task's first, and keys within their sequence."""

    q: StridedArray
    k: StridedArray
    scorer: Scorer

    @classmethod
    def describe(cls, plan: Screen) -> Pairs:
        array = StridedArray.describe(StridedAccess(plan.dtype))
        return cls(array, array, Scorer.describe(plan, one_row(0)))

    @property
    def zero(self) -> Scalar:
        return convert(0, self.scorer.scale.dtype)

    def query(self, task: Task, query: Scalar) -> StridedMatrix:
        return self.q[(task.head, *task.batch)].moved(task.first_query + query, 0)

    def passes_mask(self, task: Task, query: Scalar, key: Scalar) -> Scalar:
        return replace(self, scorer=replace(self.scorer, mod=None)).keeps(task, query, key, self.zero)

    def keeps(self, task: Task, query: Scalar, key: Scalar, product: Scalar) -> Scalar:
        """Of a pair within the window."""
        scorer = replace(self.scorer, layout=one_row(query))
        return scorer.single(Fragment(scorer.layout, product.dtype, (product,)), task, key - lane_index()) != -math.inf


def line_of(array: StridedArray, task: Task, key: Scalar) -> StridedMatrix:
    return array[task.key_batch].moved(task.first_key + key, 0)


@device_function
def is_used(pairs: Pairs, task: Task, query: int, key: int) -> bool:
    """Of a pair within the window."""
    if not pairs.passes_mask(task, query, key):
        return False
    return pairs.keeps(task, query, key, dot(pairs.query(task, query), line_of(pairs.k, task, key), pairs.zero))


@device_function
def is_finite(line: StridedMatrix) -> bool:
    finite = True
    for column in range(line.columns):
        finite &= abs(line.load(0, column)) < math.inf
    return finite
