"""What every kind of MMA shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbkern.compiler import Scalar, convert
from nbkern.plan.dtypes import DType, bfloat16, float16
from nbkern.tile.fragment import Fragment, FragmentLayout, RowValues
from nbkern.tile.scratch_tile import ScratchTile
from nbkern.tile.shared import SharedTile


class Mma:
    @property
    def layout(self) -> FragmentLayout:
        raise NotImplementedError

    @property
    def _sums_dtype(self) -> DType:
        raise NotImplementedError

    def zeros(self) -> Fragment:
        """A `Fragment` of zeros, in the shape and type of the sums."""
        return Fragment.zeros(self.layout, self._sums_dtype)

    def per_row(self, value: Scalar) -> RowValues:
        """`RowValues` that hold `value` for each row of the sums."""
        dtype = self._sums_dtype
        return RowValues(self.layout.of_rows(), dtype, (convert(value, dtype),) * 2 * self.layout.strips)

    def _check_onto(self, onto: Any) -> None:
        if isinstance(onto, Fragment):
            if (onto.layout, onto.dtype) != (self.layout, self._sums_dtype):
                raise TypeError(f"onto must be a {self._sums_dtype} fragment with the shape and warps of {self}")
        elif not isinstance(onto, PendingProduct | None):
            raise TypeError(f"onto must be a fragment or a pending product, not {type(onto).__name__}")

    @staticmethod
    def _operands(a: Any, b: Any) -> tuple[Any, SharedTile]:
        a, b = (it._shared if isinstance(it, ScratchTile) else it for it in (a, b))
        if not (isinstance(a, SharedTile | Fragment | MadeOperand) and isinstance(b, SharedTile)):
            raise TypeError(
                "issue takes scratch or tiles of a stage that ring.wait() gave, and the first may be a fragment; "
                f"not {type(a).__name__} and {type(b).__name__}"
            )
        if isinstance(a, Fragment) and a.dtype not in (float16, bfloat16):
            raise TypeError(f"a fragment is multiplied as float16 or bfloat16, not {a.dtype}: round it with its to()")
        return a, b


class PendingProduct:
    advice_if_mixed = (
        "A loop that adds to a pending product starts with `product = mma.start(ring)`, "
        "and gives each `issue` the same ring's stage to release."
    )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a pending product has no {name}: call its wait() first")


class MadeOperand:
    """The `a` of a product, made in registers as the MMA needs it."""

    def columns(self, terms: range) -> Any:
        """A fragment, or for a sparse MMA its `SparseTerms`."""
        raise NotImplementedError

    def read(self, terms: range) -> Callable[[range], Any]:
        """As `columns`, for parts of these terms. It may load now what they are all made of."""
        return self.columns
