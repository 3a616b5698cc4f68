"""A function that is fused with a product, with the arrays that it reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from nbkern.plan.dtypes import DType, bfloat16, float16, float32
from nbkern.plan.fusion import Distances, EpiloguePlan, OperandPlan, ProloguePlan, Reduction, UserFunction, WholeSoftmax
from nbkern.plan.program import numbered
from nbkern.plan.strided import has_vectors, indexed_argument, strided
from nbkern.plan.tiles import aligned_major, suits_tma_stores
from nbkern.plan.view import View

_MOST_STAGED = 2  # operands
_STAGED_DTYPES = float16, bfloat16, float32


@dataclass(frozen=True)
class Reduced:
    reduction: Reduction
    targets: tuple[View, ...]
    width: int | None = None  # if given, whole tiles: a row has a result for each so many columns, in its one target


@dataclass(frozen=True)
class Fused:
    """Each view has the shape of the matrices that it runs over, with strides of 0 where the view does not vary."""

    user: UserFunction
    operands: tuple[View | float | None, ...]
    outputs: tuple[View | Reduced, ...] = ()  # a prologue has none
    normalizes: WholeSoftmax | Distances | None = None
    tops: View | None = None  # for `Distances`, once the batch is merged
    row_indices: View | None = None  # the indices by which the rows of its first operand are gathered

    def then(self, second: Fused) -> Fused:
        """One epilogue, in which the second takes this one's result for its sum."""
        user = replace(second.user, first=self.user, cost=self.user.cost + second.user.cost)
        return replace(self, user=user, operands=self.operands + second.operands)

    @property
    def stored(self) -> tuple[View, ...]:
        return tuple(output for output in self.outputs if isinstance(output, View))

    @property
    def reduced(self) -> tuple[Reduced, ...]:
        return tuple(output for output in self.outputs if isinstance(output, Reduced))

    @property
    def T(self) -> Fused:
        outputs = (it if isinstance(it, View) else replace(it, reduction=it.reduction.T) for it in self.outputs)
        return replace(self, outputs=tuple(outputs)).map_views(lambda view: view.mT)

    def map_views(self, change: Callable[[View], View]) -> Fused:
        def changed(item: Any) -> Any:
            if isinstance(item, Reduced):
                return replace(item, targets=tuple(map(change, item.targets)))
            return change(item) if isinstance(item, View) else item

        return replace(self, operands=tuple(map(changed, self.operands)), outputs=tuple(map(changed, self.outputs)))

    @property
    def views(self) -> list[View]:
        return found_by(self.map_views)

    def as_prologue(self, source_dtype: DType) -> ProloguePlan:
        return ProloguePlan(self.user, tuple(map(_plan_of, self.operands)), source_dtype)

    def as_epilogue(self, may_stage: bool = False, sums: int = 1) -> EpiloguePlan:
        plans = list(map(_plan_of, self.operands))
        can_stage = (place for place, it in enumerate(self.operands) if may_stage and _suits_tma(it))
        for place in list(can_stage)[:_MOST_STAGED]:
            plans[place] = replace(plans[place] or OperandPlan(), is_staged=True)
        if self._is_indexed:
            plans[0] = replace(plans[0] or OperandPlan(), is_indexed=True)
        outputs = tuple(it.dtype if isinstance(it, View) else it.reduction for it in self.outputs)
        return EpiloguePlan(self.user, tuple(plans), outputs, sums, self.normalizes)

    def as_streamed(self) -> EpiloguePlan | None:
        """If it is light but for one operand, of its result's type, whose rows lie in whole chunks."""
        plan = self.as_epilogue()
        whole = [place for place, it in enumerate(plan.operands) if it and it.by_row and it.by_column]
        if len(whole) != 1 or self._is_indexed:
            return None
        operands, view = list(plan.operands), cast(View, self.operands[whole[0]])
        operands[whole[0]] = OperandPlan(view.dtype, True, True, is_streamed=True)
        plan = replace(plan, operands=tuple(operands))
        is_alike = view.dtype in _STAGED_DTYPES and plan.outputs == (view.dtype,)
        return plan if is_alike and plan.is_light and suits_tma_stores(view) else None

    def argument(self) -> dict[str, Any]:
        """The launch argument for an `ElementFunction`."""
        sources: list[Any] = [strided(it) if isinstance(it, View) else it for it in self.operands]
        if self._is_indexed:
            sources[0] = indexed_argument(cast(View, self.operands[0]), self.row_indices)
        return {"sources": numbered(sources)}

    @property
    def _is_indexed(self) -> bool:
        first = self.operands[0] if self.row_indices else None
        return isinstance(first, View) and _varies(first)[0]


def found_by(map_views: Callable[[Callable[[View], View]], object]) -> list[View]:
    found: list[View] = []

    def note(view: View) -> View:
        found.append(view)
        return view

    map_views(note)
    return found


def _plan_of(operand: View | float | None) -> OperandPlan | None:
    if not isinstance(operand, View):
        return None if operand is None else OperandPlan.of_number(operand)
    by_row, by_column = _varies(operand)
    return OperandPlan(operand.dtype, by_row, by_column, 2 if by_column and has_vectors(operand, 2) else 1)


def _varies(view: View) -> list[bool]:
    """From row to row, and from column to column."""
    return [length > 1 and stride != 0 for length, stride in zip(view.shape[-2:], view.strides[-2:], strict=True)]


def _suits_tma(operand: View | float | None) -> bool:
    if not isinstance(operand, View) or operand.dtype not in _STAGED_DTYPES:
        return False
    return all(_varies(operand)) and aligned_major(operand, "row") is not None
