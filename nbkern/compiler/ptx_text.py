"""Reads a .ptx file as editors save it, and cuts it into routines. It takes time in proportion to the text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbkern.errors import CompileError

_COMMENT = re.compile(r"(?P<pure>^[ \t]*+// pure[ \t]*$)|//[^\n]*|/\*.*?(?:\*/|(?P<open>\Z))", re.MULTILINE | re.DOTALL)
_PURE = "\0"  # stands for that comment, since no text holds it
_MARK = re.compile(rf"[{{}}]|(?P<pure>{_PURE}\n[ \t]*+(?:\.visible\s++)?)?(?P<func>\.func\b)")
_HEADER = re.compile(r"\s*+(?:\((?P<results>[^()]*+)\))?\s*+(?P<name>\w++)\s*+\((?P<parameters>[^()]*+)\)\s*+(?=\{)")
_FOREIGN = re.compile(r"[^\0\t\n -~]")
EXAMPLE = "`.func (.reg .f32 y) name(.reg .f32 x) { ... }`"


class RoutineText(NamedTuple):
    name: str
    pure: bool
    parts: tuple[str, str, str]  # the results, the parameters and the body


def read(path: Path) -> str:
    """Only a comment may hold more than ASCII, so its encoding does not matter."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise CompileError(f"{path} holds null bytes, as UTF-16 and a cubin do; it must be PTX source in UTF-8.")
    return text.replace("\f", " ")


def routines_in(text: str, file: str) -> Iterator[RoutineText]:
    """What lies between them, such as `.version`, is ignored."""

    def mistake(at: int, what: str) -> CompileError:
        line = 1 + text.count("\n", 0, at)
        return CompileError(f"{file}, line {line}: {what}.")

    def uncommented(comment: re.Match[str]) -> str:
        if comment["open"] is not None:
            raise mistake(comment.start(), "this comment has no end")
        return _PURE if comment["pure"] else " " + "\n" * comment[0].count("\n")

    text = _COMMENT.sub(uncommented, text)
    if foreign := _FOREIGN.search(text):
        raise mistake(foreign.start(), f"{foreign[0]!a} is outside a comment, where PTX has only printable ASCII")
    braces: list[int] = []  # the open ones
    header, is_pure, at = None, False, 0
    while mark := _MARK.search(text, at):
        at = mark.end()
        if mark["func"]:
            if braces:
                raise mistake(braces[-1], "this brace is not closed before the next `.func`")
            if not (header := _HEADER.match(text, at)):
                raise mistake(at, f"a routine must be written as {EXAMPLE}")
            is_pure, at = bool(mark["pure"]), header.end()
        elif mark[0] == "{":
            braces.append(mark.start())
        elif not braces:
            raise mistake(at, "this brace closes nothing")
        else:
            opened = braces.pop()
            if header and not braces:
                parts = header["results"] or "", header["parameters"], text[opened + 1 : at - 1]
                results, parameters, body = (it.replace(_PURE, "") for it in parts)
                yield RoutineText(header["name"], is_pure, (results, parameters, body))
                header = None
    if braces:
        raise mistake(braces[-1], "this brace is not closed")
