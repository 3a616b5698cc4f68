"""Quantization to FP8 and int8."""
