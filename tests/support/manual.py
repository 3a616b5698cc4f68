"""The Python blocks of the README and the docs. A block that is not meant to run is fenced as text."""

import ast
import functools
import re
from dataclasses import dataclass
from types import CodeType

from support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    code: CodeType  # with the page's own line numbers
    packages: frozenset[str]  # that it imports
    needs_gpu: bool


@functools.cache
def blocks_of(page):
    text, blocks = page.read_text(), []
    for found in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        tree = ast.parse("\n" * text.count("\n", 0, found.start(1)) + found[1], str(page))
        modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        packages = {module.partition(".")[0] for module in modules} | (
            {"matplotlib"} if "pictures" in found[1] else set()
        )
        needs_gpu = bool(re.search(r'"cuda"|torch\.cuda|\.cuda\(\)|cupy', found[1]))
        blocks.append(Block(compile(tree, str(page), "exec"), frozenset(packages), needs_gpu))
    return blocks
