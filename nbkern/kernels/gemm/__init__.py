"""Matrix products.

The mainloops (`sm90`, `sm80`, `portable`) know no fusion and no kind of operand. They load through `operands/`, pass
each operand through its `prologue` or `rewrite`, multiply by an MMA that a `promotion` or `slicing` may wrap, and hand
the sums to `results`. The batch's kind (`even`, `grouped`, `listed`) gives the schedule and the targets.
"""
