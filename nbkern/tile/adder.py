"""Adds fragments to float32 sums in global memory, atomically (sm_90).

The sums lie in the order in which a warp holds them, so every access is to whole lines and no warp waits for another.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Scalar, bind, when
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import float32
from nbkern.tile import elements
from nbkern.tile.fragment import Fragment, FragmentLayout
from nbkern.tile.shared import Scratch
from nbkern.tile.threads import elect_one, lane_index, sync_warp, warp_index

_fence, _tma = bind("fence"), bind("tma")

_RUN = 4


@dataclass(frozen=True)
class Adder:
    staging: Scratch | None  # a slab for each warp, from which TMA adds; with none, the threads add

    def add(self, terms: Fragment, address: Scalar) -> None:
        """`address` is that of the first warp's sums. The other warps' follow."""
        places, share = _places(terms.layout, address)
        runs = [(place, terms.registers[index * _RUN :][:_RUN]) for index, place in enumerate(places)]
        if self.staging is None:
            for place, run in runs:
                elements.add_atomically(share + lane_index() * _RUN * 4 + place * 4, run, True)
            return
        slab = self.staging[warp_index()]
        _tma.wait_for_store_reads(pending=0)
        sync_warp()
        for place, run in runs:
            slab.moved(lane_index() * _RUN).store_run(place, run)
        _fence.shared_to_async()
        sync_warp()
        with when(elect_one()):
            _tma.add_floats(share, slab.address, slab.slab.bytes)

    def close(self) -> None:
        """Each warp's last call: shared memory must outlive the additions that read it."""
        if self.staging is not None:
            _tma.wait_for_store_reads(pending=0)


def load_sums(layout: FragmentLayout, address: Scalar) -> Fragment:
    """What an earlier kernel's warps with the same numbers added there."""
    places, share = _places(layout, address)
    runs = (elements.load(share + lane_index() * _RUN * 4 + place * 4, float32, _RUN) for place in places)
    return Fragment(layout, float32, sum(runs, ()))


def _places(layout: FragmentLayout, address: Scalar) -> tuple[range, Scalar]:
    """The first element of each run of the first lane, and the address of this warp's sums."""
    count = layout.elements * WARP
    return range(0, count, WARP * _RUN), address + warp_index() * count * 4
