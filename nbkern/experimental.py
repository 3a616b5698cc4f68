"""What the built-in operations are made of on the host. Anyone may import it, but it can change in any release.

An operation is a planner, from a `Request` to a `Program` of launches. Its kernels are written in `nbkern.tile` and
`nbkern.tile.experimental`. `run` gives it every framework's arrays, streams, graphs, the cache and `explain`.

- `ProgramBuilder` refuses an `out` of another shape or dtype. Its strides, its alignment and
  `request.out_overlaps_input` are the planner's to handle, and a kernel trusts its planner about layouts.
- `request.named` and `program.named` give the inputs by name. `run(..., further={name: array})` adds those that only
  some calls have, and an `Operation`'s `keywords`, a named tuple, names its settings.
- `strided` fills a `StridedArray` from a view of two to five axes whose elements are aligned and not byte-swapped
  (`is_plain`). A view itself fills an `Input` or `Output` of a kernel that `as_kernel` has made; inside a record,
  its `array_argument` does.
- New layouts or settings call the planner again, and only a new plan compiles. A change to what the planner or `build`
  reads takes effect at the next call.
"""

from nbkern.launch.operation import Operation
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.own_operation import run
from nbkern.ops.repack import contiguous_copy, copy, repacked
from nbkern.plan.arithmetic import divisor, divisors
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Pointer, Program, Request, TensorMap, Work, numbered
from nbkern.plan.schedule import Division
from nbkern.plan.strided import array_argument, has_vectors, is_plain, strided
from nbkern.plan.tiles import aligned_major, boxes_argument, suits_tma_stores
from nbkern.plan.view import View

__all__ = [
    "NOWHERE",
    "Division",
    "Layout",
    "Operation",
    "Pointer",
    "Program",
    "ProgramBuilder",
    "Request",
    "TensorMap",
    "View",
    "Work",
    "aligned_major",
    "array_argument",
    "boxes_argument",
    "contiguous_copy",
    "copy",
    "divisor",
    "divisors",
    "has_vectors",
    "is_plain",
    "numbered",
    "repacked",
    "run",
    "strided",
    "suits_tma_stores",
]
