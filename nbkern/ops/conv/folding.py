"""Feature maps as a GEMM's matrices: (images, groups, pixels, channels of a group).

With channels first, a result of enough pixels is written in place unless it has subgrids or reductions, and a 1 x 1
layer reads its images in place. With fewer, an operand that varies by image but not by pixel is expanded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.conv.copies import rearrange
from nbkern.ops.conv.maps import Outputs
from nbkern.plan.view import View, merge_axes

_FEWEST_PIXELS = 512  # of an image that gets tiles of its own, since its last one is partly empty


@dataclass(frozen=True)
class Folding:
    groups: int
    by_image: bool = False  # otherwise one matrix has the pixels of all images
    stand_ins: dict[int, View] = field(default_factory=dict)  # by identity, since hashing would pin a trace's sizes

    def __call__(self, view: View) -> View:
        """Where its pixels do not fold into one axis, the rows have the stride of the innermost."""
        view = self.stand_ins.get(id(view), view)
        runs, grouped = self.runs(view), view.split(-1, self.groups)
        images, image_stride = (view.shape[0], view.strides[0]) if self.by_image else (1, 0)
        shape = images, self.groups, math.prod(runs.shape), grouped.shape[-1]
        return view.restrided(shape, (image_stride, grouped.strides[-2], (0, *runs.strides)[-1], view.strides[-1]))

    def runs(self, view: View) -> View:
        """The axes of a matrix's pixels, as few as the strides allow."""
        axes = range(self.by_image, len(view.shape) - 1)
        return merge_axes([view.permuted(axes)], len(axes))[0]

    def takes(self, view: View) -> bool:
        return not view.layout.size or len(self.runs(view).shape) <= 1


@contextmanager
def folded(program: ProgramBuilder, groups: int, read: Sequence[View], outputs: Outputs | None) -> Iterator[Folding]:
    """For the launches made inside. What does not fold goes through scratch. Without outputs, all pixels are summed."""
    read, stored = [*read, *(outputs.operands if outputs else ())], outputs.stored if outputs else ()
    folding, views = Folding(groups), [*read, *stored]
    if outputs and not outputs.reduces and not all(map(folding.takes, views)):
        by_image = Folding(groups, by_image=True)
        if math.prod(outputs.c.shape[1:-1]) >= _FEWEST_PIXELS and all(map(by_image.takes, views)):
            folding = by_image
    made = folding.stand_ins
    made.update({id(view): program.matrices(view.shape, view.dtype) for view in views if not folding.takes(view)})
    for view in (view for view in read if id(view) in made):
        rearrange(program, view, made[id(view)], "repack an operand channels-last")
    yield folding
    for view in (view for view in stored if id(view) in made):
        rearrange(program, made[id(view)], view, "repack the result")
