"""A tile of shared memory that a user's threads write themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.compiler import Scalar, Value, bind, capability
from nbkern.plan.dtypes import DType, stored_dtype
from nbkern.plan.tiles import Tile
from nbkern.tile.atomics import Atomics
from nbkern.tile.fragment import Fragment
from nbkern.tile.shared import SharedTile, in_shared, store_shared_vector

_fence, _memory = bind("fence"), bind("memory")


def fence_for_async() -> None:
    """Orders this thread's use of shared memory before that of wgmma and TMA, on a GPU that has them."""
    if capability() >= (9, 0):
        _fence.shared_to_async()


@dataclass(frozen=True)
class ScratchTile(Atomics):
    """It holds an offset rather than an address, so that it can be named outside a kernel too."""

    _tile: Tile
    _offset: int
    _warps: int  # the most that can share a fragment

    @property
    def _shared(self) -> SharedTile:
        return in_shared(self._tile, self._offset)

    @property
    def T(self) -> SharedTile:
        return self._shared.T

    def __getitem__(self, index: Any) -> Value:
        return self._shared[index]

    def __setitem__(self, index: Any, value: Scalar) -> None:
        self._store(*SharedTile._position(index), (value,))

    def fill(self, values: Fragment) -> None:
        """With a fragment of the same shape, which is rounded to the tile's dtype."""
        if not isinstance(values, Fragment) or values.layout.shape != (self._tile.rows, self._tile.columns):
            raise TypeError(f"fill takes a fragment of {self._tile.rows} x {self._tile.columns}")
        values.layout.check_fits(self._warps)
        row, column = values.origin()
        for (down, across), pair in values.widened().vectors():
            for step, vector in enumerate([pair] if self._tile.major == "row" else zip(pair)):
                self._store(row + down, column + across + step, vector)

    def fence(self) -> None:
        """Lets wgmma see what this thread has written, after the next barrier."""
        fence_for_async()

    def _store(self, row: Scalar, column: Scalar, vector: tuple[Scalar, ...]) -> None:
        store_shared_vector(self._shared.address_of(row, column), stored_dtype(self._tile.dtype), vector)

    def _element_type(self) -> DType:
        return stored_dtype(self._tile.dtype)

    def _update(self, index: Any, value: Value, **fields: Any) -> Value:
        return _memory.update_shared(self._shared.address_of(*SharedTile._position(index)), value, **fields)
