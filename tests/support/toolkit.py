"""The tutorials and the manual, for tests that run them."""

import functools
import re
import runpy

from support.processes import ROOT

TUTORIALS = sorted((ROOT / "examples").glob("0*.py"))
MANUAL = ROOT / "docs" / "kernels.md"


@functools.cache
def tutorial(number):
    """Its names, without running its checks."""
    return runpy.run_path(str(TUTORIALS[number - 1]))


@functools.cache
def manual_blocks():
    """Each block of code, compiled with its own line numbers."""
    text = MANUAL.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [compile("\n" * text.count("\n", 0, it.start(1)) + it[1], str(MANUAL), "exec") for it in found]
