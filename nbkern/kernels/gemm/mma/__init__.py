"""The MMAs that only products need: promotion with its block scales, float32 in slices, and complex numbers."""
