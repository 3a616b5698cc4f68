"""Words a failed compile as the author's line and a reason, without Numba's account of itself."""

from __future__ import annotations

import dis
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nbkern.errors import CompileError

_NOISE = re.compile(r"\x1b\[[0-9;]*m|Failed in \w+ mode pipeline \(step: .*\)\n")
_AFTER_REASON = re.compile(r'\n\s*(?:During: |File "|There are \d+ candidate|Known signatures)|\. Raised from ')
_UFUNC = re.compile(r"^<ufunc '(\w+)'>$")  # all that Numba says of one that it lacks
_CAPTURE = re.compile(r"Cannot capture .*?variable '(\w+)'.*")
_LINE = re.compile(r'(?:File ".*", line |Raised from .* \()(\d+)')


@contextmanager
def reported_at_authors_line(function: Callable[..., Any]) -> Iterator[None]:
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("BEFORE_WITH", "LOAD_SPECIAL") and instruction.positions:  # numba-cuda crashes on it
            raise mistake(function, instruction.positions.lineno, "only compile-time Python can use `with`: use `if`")
    try:
        yield
    except Exception as error:  # Numba lets many kinds through
        text = _NOISE.sub("", str(error))
        code = function.__code__  # Numba also names lines of its own files
        own = range(code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()) + 1)
        line = next(
            (line for line in (*map(int, _LINE.findall(text)), *_lines_in_progress(error)) if line in own), None
        )
        reason = _UFUNC.sub(r"numpy.\1 cannot run on a GPU: write it with operators and `math`.", text)
        reason = _CAPTURE.sub(r"An inner function cannot read the kernel's variable \1: pass it as an operand.", reason)
        raise mistake(function, line, _AFTER_REASON.split(reason)[0].strip()) from None


def _lines_in_progress(error: BaseException) -> Iterator[int]:
    """Numba's passes call the statement that they are working on `inst`. A typing constraint has a place too."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_constraint = frame.f_code.co_qualname.endswith("Constraint.__call__")
        statement = frame.f_locals.get("self" if is_constraint else "inst", ...)
        if hasattr(statement, "loc"):
            yield statement.loc.line


def mistake(function: Callable[..., Any], line: int | None, reason: str) -> CompileError:
    file, line = function.__code__.co_filename, line or function.__code__.co_firstlineno
    return CompileError(f"{file}:{line} in {function.__name__}: {linecache.getline(file, line).strip()}\n{reason}")
