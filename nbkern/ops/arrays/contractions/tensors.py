"""Views whose axes are known by their modes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbkern.ops.arrays.contractions.subscripts import Mode, Modes
from nbkern.ops.arrays.walks import check_size, furthest_first
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.dtypes import DType
from nbkern.plan.view import View

Lengths = Mapping[Mode, int]


@dataclass(frozen=True)
class Tensor:
    """Its modes are distinct and longer than 1. Those whose elements lie closest come last."""

    view: View
    modes: Modes

    @classmethod
    def of(cls, view: View, modes: Modes) -> Tensor:
        """A repeated mode steps along all its axes at once, which gives the diagonal."""
        axes: dict[Mode, tuple[int, int]] = {}
        for mode, length, stride in zip(modes, view.shape, view.strides, strict=True):
            if length != 1:
                axes[mode] = length, stride + (axes[mode][1] if mode in axes else 0)
        view = view.restrided([length for length, _ in axes.values()], [stride for _, stride in axes.values()])
        order = furthest_first(view, range(len(axes)))
        return cls(view.permuted(order), tuple(list(axes)[axis] for axis in order))

    @classmethod
    def scratch(cls, program: ProgramBuilder, groups: Sequence[Modes], lengths: Lengths, dtype: DType) -> Tensor:
        """Each group folds into one axis, and the last of those makes aligned rows."""
        groups = [group for group in groups if group]
        modes = tuple(mode for group in groups for mode in group)
        check_size(shape := tuple(lengths[mode] for mode in modes))
        folded = program.matrices([size_of(group, lengths) for group in groups] or [1], dtype)
        strides = (
            stride * size_of(group[at + 1 :], lengths)
            for group, stride in zip(groups, folded.strides, strict=False)
            for at in range(len(group))
        )
        return cls(folded.restrided(shape, list(strides)), modes)

    def stride(self, mode: Mode) -> int:
        return self.view.strides[self.modes.index(mode)] if mode in self.modes else 0

    def folded(self, runs: Sequence[Modes], lengths: Lengths) -> View:
        """With an axis for each run of modes that follow each other evenly. It is broadcast along those it lacks."""
        strides = [self.stride(run[-1]) if run else 0 for run in runs]
        return self.view.restrided([size_of(run, lengths) for run in runs], strides)

    def along(self, modes: Modes, lengths: Lengths) -> View:
        return self.folded([(mode,) for mode in modes], lengths)


def size_of(modes: Modes, lengths: Lengths) -> int:
    return math.prod(lengths[mode] for mode in modes)


def among(modes: Modes, others: Modes) -> Modes:
    return tuple(mode for mode in modes if mode in others)


def without(modes: Modes, others: Modes) -> Modes:
    return tuple(mode for mode in modes if mode not in others)
