"""Lengths, offsets and indices that a kernel reads from the device."""

from dataclasses import dataclass, replace

from nbkern.tile import bool_, int32, int64, maximum, minimum, select
from nbkern.tile.experimental import POINTER, Parameter, Scalar, bind, elements

_load = bind("memory").load_global
_load_once = replace(_load, pure=True)


@dataclass(frozen=True)
class Counts:
    """A kernel parameter: an optional array, filled by `counts_argument`. What it holds is clamped, never trusted."""

    is_given: Scalar = Parameter(bool_)
    is_wide: Scalar = Parameter(bool_)  # int64, else int32
    pointer: Scalar = Parameter(POINTER)
    stride: Scalar = Parameter(int64)
    outer_stride: Scalar = Parameter(int64)
    is_reread: bool = True  # else the compiler may merge reads of one count, and hold it in a register

    def read(self, index: Scalar, outer: Scalar, least: Scalar, most: Scalar, wanted: Scalar = True) -> Scalar:
        """`most`, if there is no array or the count is not wanted."""
        address, is_read = self.pointer + index * self.stride + outer * self.outer_stride, self.is_given & wanted
        low, high = self._word(address, is_read), self._word(address + 4, is_read & self.is_wide)
        count = select(self.is_wide & (high != low >> 31), select(high < 0, least, most), low)
        return select(is_read, minimum(maximum(count, least), most), most)

    def _word(self, address: Scalar, active: Scalar) -> Scalar:
        word = (_load if self.is_reread else _load_once)(address, active, type="u32")
        return elements.unpack((word,), int32, 1)[0]
