"""Measurements against the vendor's libraries. They need PyTorch and a GPU, and run from the checkout."""
