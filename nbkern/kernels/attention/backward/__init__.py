"""Attention's gradients. Each path has one kernel, which makes dk and dv or, with the sides swapped, dq.

A block owns a tile of one side, keys or queries, and visits the tiles of the other. Its own lines are the rows of its
scores, so it needs no atomics. On Hopper, the block that owns keys can add up dq too, atomically, which saves two
products of seven. With heads over 128 it does not: it has half the keys, and would need twice the additions.
"""
