"""The kernels around grouped products: their padding, and the rows that they gather or leave out."""
