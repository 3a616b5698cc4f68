"""A ring for operands that are the same in every task."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Scalar, select
from nbkern.tile.pipeline import FullStage, Pipeline


@dataclass(frozen=True)
class ReusedRing:
    """The consumers' end. If the ring has a stage for each of a task's steps, the producer fills it only once."""

    ring: Pipeline

    def keeps(self, steps: Scalar) -> Scalar:
        return steps <= self.ring.plan.stages

    def wait(self, step: Scalar, steps: Scalar) -> FullStage:
        """A stage that is kept stays in its first lap, and releasing it does nothing."""
        is_kept, (slots, laps) = self.keeps(steps), self.ring._place("consumer")
        slots.write(select(is_kept, step, slots.read()))
        laps.write(select(is_kept, 0, laps.read()))
        return _ReusedStage(self.ring, self.ring.wait()._slot, is_kept)


@dataclass(frozen=True)
class _ReusedStage(FullStage):
    _is_kept: Scalar

    def _signal(self, active: Scalar) -> None:
        super()._signal(~self._is_kept & active)
