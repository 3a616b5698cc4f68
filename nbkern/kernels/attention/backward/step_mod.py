"""A `score_mod` and its slopes in one step, whose scores are all of one head, and may be transposed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.score_mod import HeadMod, ScoreMod
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Fragment
from nbkern.tile.experimental import Scalar, pinned


@dataclass(frozen=True)
class StepMod:
    """It reads the operands, so make it before waiting for the products."""

    mod: HeadMod
    first_position: Scalar
    first_key: Scalar
    rows_are_keys: bool

    @classmethod
    def of(cls, mod: ScoreMod, task: Task, block: KeyBlock, rows_are_keys: bool) -> StepMod:
        return cls(mod.for_head(task, task.head), task.diagonal, block.first_key, rows_are_keys)

    def results(self, scores: Fragment) -> tuple[Fragment, ...]:
        """The new scores, their slopes along the old, and those along any operands.

        A column's place is written as its row's and a distance, which nearly every element shares with another. The
        compiler then finds that for `j - i`, and makes a function of it once for both.
        """
        first_row, distances, each = self._origin(scores)[0], self._distances(scores), []
        for score, (row, diagonal) in zip(scores.registers, _places(scores), strict=True):
            own, distance = first_row + row, distances[diagonal]
            i, j = (own - distance, own) if self.rows_are_keys else (own, own + distance)
            each.append(self.mod.results(score, i, j))
        return tuple(replace(scores, registers=registers) for registers in zip(*each, strict=True))

    def sums_by_distance(self, terms: Fragment) -> list[tuple[Scalar, Scalar]]:
        """Each of this thread's `j - i`, with the sum of its elements there."""
        sums: dict[int, Scalar] = {}
        for term, (_, diagonal) in zip(terms.registers, _places(terms), strict=True):
            sums[diagonal] = sums[diagonal] + term if diagonal in sums else term
        return [(distance, sums[diagonal]) for diagonal, distance in self._distances(terms).items()]

    def _origin(self, scores: Fragment) -> tuple[Scalar, Scalar]:
        """The places in their sequence of this thread's first row and column."""
        (row, column), i, j = scores.origin(), self.first_position, self.first_key
        return (j + row, i + column) if self.rows_are_keys else (i + row, j + column)

    def _distances(self, scores: Fragment) -> dict[int, Scalar]:
        """`j - i` on each of this thread's diagonals. Unless they are pinned, the compiler takes them apart again."""
        (row, column), diagonals = self._origin(scores), sorted({diagonal for _, diagonal in _places(scores)})
        distances = tuple(row - column - it if self.rows_are_keys else column - row + it for it in diagonals)
        return dict(zip(diagonals, pinned(distances), strict=True))


def _places(scores: Fragment) -> list[tuple[int, int]]:
    """Each element's row, and its column less that, counted from the thread's first element."""
    return [(row, column + at - row) for (row, column), pair in scores.vectors() for at in range(len(pair))]
