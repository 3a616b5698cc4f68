"""Marks on single cases of a test."""

import pytest


def full(*values):
    """A case that needs a kernel of its own, or much of the emulator's time."""
    return pytest.param(*values, marks=pytest.mark.full)
