"""Adds fragments to float32 sums in global memory, atomically (sm_90).

The sums lie in the order in which a warp holds them, so every access is to whole lines and no warp waits for another.
"""

from collections.abc import Iterator

from nbkern.tile import Fragment, float32, lane_index, warp_index
from nbkern.tile.experimental import WARP, FragmentLayout, Scalar, elements

_VEC = 4


def add_to_sums(terms: Fragment, address: Scalar) -> None:
    """`address` is that of the first warp's sums. The other warps' follow."""
    for index, place in enumerate(_places(terms.layout, address)):
        elements.add_atomically(place, terms.registers[index * _VEC :][:_VEC], True)


def load_sums(layout: FragmentLayout, address: Scalar) -> Fragment:
    """What an earlier kernel's warps with the same numbers added there."""
    vectors = (elements.load(place, float32, _VEC) for place in _places(layout, address))
    return Fragment(layout, float32, sum(vectors, ()))


def _places(layout: FragmentLayout, address: Scalar) -> Iterator[Scalar]:
    """The address of each of this thread's vectors."""
    count = layout.elements * WARP
    share = address + warp_index() * count * 4
    return (share + lane_index() * _VEC * 4 + first * 4 for first in range(0, count, WARP * _VEC))
