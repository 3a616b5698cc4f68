"""Plans attention's backward pass."""
