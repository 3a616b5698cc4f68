"""Two products with an activation between them, in one kernel.

It is attention's mainloop, with x for the queries, 64 rows of the first weights for the keys, and `linear`'s epilogue
for the softmax. So the hidden width is a number of steps, and only the padded inputs and outputs choose a kernel. The
weights stay in shared memory up to a hidden width of 576 with 64 inputs and outputs, and of 128 with 256 of each.
Beyond that they are streamed from L2 for each tile of rows.
"""
