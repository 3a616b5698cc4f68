"""Plans attention's backward pass.

Its scratch, for each query and head in whole tiles of up to 128 queries (and one more for each sequence), is 12 bytes,
or 24 in float64. Atomic sums of dq make that 268, or 524 with a dim over 64. Besides:

- float16 adds 16 bytes for each tile, and has three further launches that usually end at once.
- A mask adds 32 bytes for each tile of its scores, and again where dq has a kernel of its own.
- A `score_mod` adds a byte for each key and key head.
- A broadcast input adds its unrounded gradient for every batch entry. `k` and `v` both do if either is broadcast.
- On sm90, tiles that several blocks share take up to 1 MiB for each SM. Their parts are added in a fixed order, so the
  bits are the same on cards with as many SMs.

On sm90, dq has a kernel of its own with `deterministic`, a float mask, operands' gradients or a dim over 128. The
products pad the larger dim to a multiple of 16, and to 32 at least, and each such size has its own kernels.

A `score_mod` whose slope varies from score to score, or that returns -inf, can spill registers on sm90 with heads of up
to 128. A slope along the score that is always 1 costs nothing.
"""
