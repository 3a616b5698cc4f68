"""What the GEMM cannot do of convolutions: groups with few channels, and a transposed one's edges."""
