"""Ping-pong: consumers take a schedule's tasks in turn, so that one writes its tile while the other multiplies.

The turns are mbarriers, so that they time out and have names in a report.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Cell, Scalar
from nbkern.tile.pipeline import FullStage, Pipeline
from nbkern.tile.threads import warp_index
from nbkern.tile.waiting import wait_for_phase


@dataclass(frozen=True)
class Turns:
    """Built on a pipeline with no tiles and a stage for each consumer, or on none if all warps work on every task.

    A turn also keeps a consumer from running a whole lap of the operands' ring ahead, where parities would deceive it.
    """

    ring: Pipeline | None

    def take(self) -> Scalar:
        """Call it for every task, the other consumers' too. True if this one is the consumer's own."""
        if self.ring is None:
            return True
        return self.ring._advance("task")[0] == self._team

    def wait(self) -> None:
        if self.ring is not None:
            taken = Cell(f"{self.ring.plan.name} taken")
            wait_for_phase(self.ring._empty(self._team), taken.read() - (self._team == 0), self.ring.cluster)
            taken.write(taken.read() + 1)

    def pass_on(self) -> None:
        if self.ring is not None:
            FullStage(self.ring, (self._team + 1) % self.ring.plan.stages)._signal(True)

    @property
    def _team(self) -> Scalar:
        assert self.ring is not None
        return warp_index() // self.ring.plan.consumer_warps
