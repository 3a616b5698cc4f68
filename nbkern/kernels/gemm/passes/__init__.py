"""The kernels that run beside a tiled product, or instead of one."""
