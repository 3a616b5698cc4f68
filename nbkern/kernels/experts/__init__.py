"""The kernels around a mixture of experts' products."""
