"""Turns planned calls into launches: finds or compiles kernels, packs their arguments and runs them."""
