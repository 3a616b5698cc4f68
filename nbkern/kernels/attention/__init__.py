"""Attention. The tasks, the blocks of keys, the scoring, the softmax and the output are shared by every path."""
