"""Passes float32 fragments from one warpgroup to another, each thread's elements to the thread in the same place."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.tile import Fragment, float32, sync_warp, thread_index
from nbkern.tile.experimental import WARP, WARPGROUP, FragmentLayout, Scratch, SharedSlab, Turns

_VEC = 4
_THREADS = WARP * WARPGROUP


@dataclass(frozen=True)
class Handover:
    """The two have a slab in turn. The first warpgroup gives, and can be one fragment ahead of the second."""

    turns: Turns
    scratch: Scratch

    def give(self, fragment: Fragment) -> None:
        self.turns.wait()
        for first in range(0, fragment.layout.elements, _VEC):
            self._mine.store_run(first * _THREADS, fragment.registers[first:][:_VEC])
        self._pass_on()

    def take(self, layout: FragmentLayout) -> Fragment:
        self.turns.wait()
        vectors = [self._mine.read(first * _THREADS, _VEC) for first in range(0, layout.elements, _VEC)]
        self._pass_on()
        return Fragment(layout, float32, sum(vectors, ()))

    @property
    def _mine(self) -> SharedSlab:
        slab: SharedSlab = self.scratch[0]
        return slab.moved(thread_index() % _THREADS * _VEC)

    def _pass_on(self) -> None:
        sync_warp()  # one lane signals for all
        self.turns.pass_on()
