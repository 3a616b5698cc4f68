"""Splits PTX text into declarations, functions, scopes and statements."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from nbkern.emulator.faults import UnsupportedPtx
from nbkern.plan.arithmetic import is_power_of_two

_IGNORED = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)|\.section\b[^}]*\}?', re.DOTALL)
_TOKEN = re.compile(
    r"""\s*+(?:(?P<brace>[{}])
             | (?P<label>[\w$%]+)\s*:(?!:)
             | (?P<line>\.(?:loc|file|version|target|address_size)\b[^\n]*)
             | (?P<function>(?:\.\w+\s+){0,4}\.(?:entry|func)\b[^{;]*)[{;]
             | (?P<statement>[^;]*); )""",
    re.VERBOSE,
)
_FUNCTION = re.compile(r"\.(entry|func)\s*+(?:\(([^()]*)\))?\s*+([\w$]+)\s*(?:\(([^()]*)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([^=]+)(?:=(.*))?", re.DOTALL)
_SPACES = ("reg", "param", "shared", "local", "const", "global")

Position = tuple[int, int]  # file number, line


@dataclass(frozen=True)
class Statement:
    text: str
    line: int  # in the PTX
    positions: tuple[Position, ...]  # in the source: the kernel's line first, then those of functions inlined there


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    count: int  # elements; 0 for an array of unknown size
    alignment: int
    initializer: tuple[str, ...]

    @property
    def size(self) -> int:
        return self.count * type_bits(self.type) // 8


@dataclass
class Scope:
    variables: list[Variable] = field(default_factory=list)
    items: list[Statement | Scope | str] = field(default_factory=list)  # a string is a label


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, int]  # .maxntid and its like, multiplied over their axes
    body: Scope


@dataclass
class Source:
    target: str = ""
    functions: dict[str, Function] = field(default_factory=dict)
    scope: Scope = field(default_factory=Scope)


def type_bits(name: str) -> int:
    if name == "pred":
        return 1
    match = re.fullmatch(r"(?:[bsuf]|bf|tf)(8|16|32|64)(x2)?", name)
    if not match:
        raise UnsupportedPtx(f"The emulator does not know the PTX type .{name}.")
    return int(match[1]) * (2 if match[2] else 1)


def parse(ptx: str) -> Source:
    text = _IGNORED.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx).rstrip()
    source, locations = Source(), _Locations()
    scopes, at, line = [source.scope], 0, 1
    while at < len(text):
        token = _TOKEN.match(text, at)
        if not token or not token.lastgroup or (token["brace"] == "}" and len(scopes) == 1):
            raise UnsupportedPtx(f"The PTX cannot be read after line {line}: {text[at : at + 80].strip()!r}")
        kind, content = token.lastgroup, token[token.lastgroup]
        first_line = line + text.count("\n", at, token.start(kind))
        line, at = line + token[0].count("\n"), token.end()
        try:
            if content == "{":
                scopes.append(Scope())
                scopes[-2].items.append(scopes[-1])
            elif content == "}":
                scopes.pop()
            elif kind == "label":
                scopes[-1].items.append(content)
            elif kind == "line":
                _read_line_directive(content, source, locations)
            elif kind == "function":
                if token[0].endswith("{"):
                    function = _function(content)
                    source.functions[function.name] = function
                    scopes.append(function.body)
                    locations.current = ()
            elif content.startswith(".") and not content.startswith(".branchtargets"):
                scopes[-1].variables += [] if content.startswith(".pragma") else _variables(content)
            elif content:
                scopes[-1].items.append(Statement(" ".join(content.split()), first_line, locations.current))
        except ValueError:  # a word or a number is missing
            raise UnsupportedPtx(f"PTX line {first_line} cannot be read: {content[:80].strip()!r}") from None
    if len(scopes) > 1:
        raise UnsupportedPtx("The PTX ends before its last closing brace.")
    return source


class _Locations:
    """Follows .loc directives. `inlined_at` names an earlier .loc, which may itself have been inlined."""

    def __init__(self) -> None:
        self.current: tuple[Position, ...] = ()
        self._chains: dict[tuple[int, ...], tuple[Position, ...]] = {}

    def move(self, directive: str) -> None:
        here, *caller = (tuple(map(int, found)) for found in re.findall(r"\s(\d+)\s+(\d+)\s+(\d+)", directive))
        outer = self._chains.get(caller[0], ((caller[0][0], caller[0][1]),)) if caller else ()
        if here[1]:  # line 0 marks code of no line in particular
            self.current = self._chains[here] = (*outer, (here[0], here[1]))
        elif outer:
            self.current = self._chains[here] = outer


def _read_line_directive(directive: str, source: Source, locations: _Locations) -> None:
    name, value, *_ = directive.replace(",", " ").split()
    if name == ".loc":
        locations.move(directive)
    elif name == ".target":
        source.target = value
    elif name == ".address_size" and value != "64":
        raise UnsupportedPtx("The emulator runs only PTX with 64-bit addresses.")


def _function(header: str) -> Function:
    match = _FUNCTION.search(header)
    if not match:
        raise UnsupportedPtx(f"The PTX has a function header that cannot be read: {header.strip()!r}")
    kind, results, name, parameters, rest = match.groups("")
    directives = {
        key: math.prod(map(int, values.split(",")))
        for key, values in re.findall(r"\.(\w+)\s+(\d+(?:\s*,\s*\d+)*)", rest)
    }
    return Function(name, kind == "entry", _signature(results), _signature(parameters), directives, Scope())


def _signature(text: str) -> list[Variable]:
    # What follows .ptr describes the pointee, not the parameter.
    text = re.sub(r"\.ptr\s*(\.(global|shared|const|local)\s*)?(\.align\s+\d+)?", "", text)
    return [variable for part in text.split(",") if part.strip() for variable in _variables(part.strip())]


def _variables(declaration: str) -> list[Variable]:
    match = _VARIABLE.fullmatch(declaration)
    words = re.findall(r"[\w:]+", match[1]) if match else []
    space = next((word for word in words if word in _SPACES), None)
    if not match or not space or {"v2", "v4"} & set(words):
        raise UnsupportedPtx(f"The emulator does not know the PTX declaration {declaration!r}.")
    element = next(word for word in reversed(words) if word != "align" and not word.isdigit())
    natural = max(type_bits(element) // 8, 1)
    alignment = int([*words, ""][words.index("align") + 1]) if "align" in words else natural
    if not is_power_of_two(alignment) or (element == "pred" and space != "reg"):
        raise UnsupportedPtx(f"The PTX declaration {declaration[:80]!r} has no valid alignment or size.")
    initializer = tuple(re.findall(r"[^\s,{}]+", match[3] or ""))
    variables = []
    for name in match[2].split(","):
        count = math.prod(int(length or len(initializer)) for length in re.findall(r"\[(\d*)\]", name))
        variables.append(Variable(name.split("[")[0].strip(), space, element, count, alignment, initializer))
    return variables
