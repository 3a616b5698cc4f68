"""Convolutions whose groups have too few channels for the GEMM."""
