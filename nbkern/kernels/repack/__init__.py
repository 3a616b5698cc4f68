"""Copies between layouts and dtypes."""
