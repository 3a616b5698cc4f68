"""Plans the gradients of a `score_mod`'s operands: exact sums, which the kernel of dq adds to, and their rounding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.backward.passes_plan import ExactSums, RoundSums
from nbkern.kernels.attention.backward.plan import Gradient
from nbkern.ops.attention.launches import Arguments
from nbkern.ops.attention.score_mod import by_entry_and_head
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.derived import with_slopes
from nbkern.ops.functions.marked import Binding
from nbkern.ops.functions.signature import Operand
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import int64, sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import strided
from nbkern.plan.view import View

_SCORE = 0  # its place among the function's arguments


def differentiated(binding: Binding, learned: Sequence[Operand] = ()) -> Binding:
    """Its function also gives its slopes, along the score and then along those operands."""
    signature = binding.signature
    places = (len(signature.use.given) + signature.names.index(it.name) for it in learned)
    return replace(binding, user=with_slopes(binding, (_SCORE, *places)))


def checked_learned(names: Any, binding: Binding | None, inputs: Mapping[str, Layout]) -> list[Operand]:
    """From the keyword `return_grad_operands`."""
    if not (isinstance(names, tuple) and all(isinstance(it, str) for it in names) and len(set(names)) == len(names)):
        raise TypeError(f"return_grad_operands is {names!r}; it must be a tuple or list of distinct names.")
    operands = {it.name: it for it in binding.signature.operands} if binding else {}
    for name in names:
        if name not in operands:
            raise ValueError(f"return_grad_operands has {name!r}, so score_mod must be given, and have that operand.")
        array = inputs.get(operands[name].title)
        if array is None or array.dtype.kind != "float":
            raise TypeError(
                f"return_grad_operands has {name!r}, so that must be an array of floats, if only a 0-d one."
            )
        if array.size > MAX_LENGTH:
            raise ValueError(f"{name} has {array.size:,} elements, and {MAX_LENGTH:,} is the most for a gradient.")
    return [operands[name] for name in names]


@dataclass(frozen=True)
class OperandSums:
    binding: Binding
    learned: Sequence[Operand]
    plan: ExactSums
    gradients: Sequence[View]
    bins: Sequence[View]  # for each operand, (bins, its elements)

    @classmethod
    def cleared(
        cls, program: ProgramBuilder, binding: Binding, learned: Sequence[Operand], gradients: Sequence[View]
    ) -> OperandSums:
        plan = ExactSums(sum_dtype(program.named["q"].dtype))
        bins = [program.contiguous((plan.bins, it.layout.size), int64) for it in gradients]
        for operand, view in zip(learned, bins, strict=True):
            copy(program, None, view, f"clear the sums for {operand.name}")
        return cls(binding, learned, plan, gradients, bins)

    def batched_arrays(self, batch: tuple[int, ...], heads: int) -> dict[str, View]:
        """The first bin of each, with the axes that its operand has for the kernels."""
        return {
            _name(operand): by_entry_and_head(operand, bins.reshaped(gradient.shape), batch, heads)
            for operand, gradient, bins in zip(self.learned, self.gradients, self.bins, strict=True)
        }

    def summing(self, kernel: Gradient) -> Gradient:
        assert kernel.scoring.function is not None
        function = replace(kernel.scoring.function, user=differentiated(self.binding, self.learned).user)
        places = tuple(self.binding.signature.names.index(it.name) for it in self.learned)
        return replace(kernel, scoring=replace(kernel.scoring, function=function), learned=places)

    def argument(self, arrays: Mapping[str, View]) -> Arguments:
        """For `OperandGradients`, from a problem's part of the batched arrays."""
        each = (
            strided(arrays[_name(operand)].with_axis(-2)) | {"rows": self.plan.bins, "row_stride": bins.strides[0]}
            for operand, bins in zip(self.learned, self.bins, strict=True)
        )
        return {"arrays": numbered(each)}

    def round(self, program: ProgramBuilder, gain: float) -> None:
        for operand, gradient, bins in zip(self.learned, self.gradients, self.bins, strict=True):
            kernel, size = RoundSums(self.plan, gradient.dtype), gradient.layout.size
            arguments = {"sums": strided(bins), "result": strided(gradient.reshaped((1, size))), "gain": gain}
            blocks, effort = ceil_div(size, kernel.threads), Work(bytes_moved=bins.layout.span[1])
            purpose = f"round the gradient of {operand.name}"
            program.launch("attention.backward.round_sums", kernel, blocks, arguments, purpose, effort)


def _name(operand: Operand) -> str:
    return f"sums for {operand.title}"
