"""The kernels, a short file each. They are imported only to be compiled."""
