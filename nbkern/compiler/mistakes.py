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
        named = _LINE.search(text)
        line = int(named[1]) if named else _line_in_progress(error)
        raise mistake(function, line, _AFTER_REASON.split(text)[0].strip()) from None


def _line_in_progress(error: Exception) -> int | None:
    """Numba's passes call the statement that they are working on `inst`."""
    statements = [frame.f_locals.get("inst", ...) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((statement.loc.line for statement in statements if hasattr(statement, "loc")), None)


def mistake(function: Callable[..., Any], line: int | None, reason: str) -> CompileError:
    file, line = function.__code__.co_filename, line or function.__code__.co_firstlineno
    return CompileError(f"{file}:{line} in {function.__name__}: {linecache.getline(file, line).strip()}\n{reason}")
