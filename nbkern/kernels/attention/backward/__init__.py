"""Attention's gradients. Each path has one kernel, which makes dk and dv or, with the sides swapped, dq."""
