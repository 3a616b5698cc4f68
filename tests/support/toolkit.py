"""The tutorials, for tests that run them, and their manual."""

import functools
import runpy

from support.processes import ROOT

TUTORIALS = sorted((ROOT / "examples").glob("0*.py"))
MANUAL = ROOT / "docs" / "kernels.md"


@functools.cache
def tutorial(number):
    """Its names, without running its checks."""
    return runpy.run_path(str(TUTORIALS[number - 1]))
