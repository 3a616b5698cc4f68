"""Matrix products.

The mainloops (`sm90`, `sm80`, `portable`) know no fusion and no kind of operand. They load through `operands/`, pass
each operand through its `prologue` or `rewrite`, multiply by an MMA that one from `mma/` may wrap, and hand the sums to
`results/`. One of `batches/` gives the schedule and the targets.
"""
