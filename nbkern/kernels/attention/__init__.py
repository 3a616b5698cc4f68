"""Attention. The tasks, the blocks of keys, the scoring, the softmax and the output are shared by every path.

The three forward kernels (`sm90`, `sm80`, `portable`) differ only in how they copy and multiply. Each takes `tasks`,
walks their `blocks` of keys from `sources`, turns products into weights by `scoring`, `softmax` and `dropout`, and ends
in `output`. `merge` and `merge_pieces` join split keys, and `repair` mends rows that are not finite.
"""
