"""Links hand-written PTX routines into kernels, inline. `load_ptx` gives their syntax."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llvmlite import ir

from nbkern import sources
from nbkern.compiler import ptx_text
from nbkern.compiler.promotion import LLVM, fits
from nbkern.compiler.tracing import trace
from nbkern.compiler.values import Value, convert, widened
from nbkern.errors import CompileError
from nbkern.plan import dtypes
from nbkern.plan.dtypes import DType, bool_, int32

_REGISTER_TYPES = {d.ptx: d for d in dtypes.BY_NAME.values() if d in LLVM and d.bits != 8} | {"pred": bool_}
_REGISTER_TYPES |= {f"b{bits}": dtypes.BY_NAME[f"int{bits}"] for bits in (16, 32, 64)}
_DECLARATION = re.compile(r"\s*\.reg\s+\.(\w+)\s+([A-Za-z_]\w*)(?:<(\d+)>)?\s*")
_FIELD = re.compile(r"\$\{(\w+)\}")
_NAME = re.compile(r"(?<![\w.%:$])([A-Za-z_]\w*)(\.\.\.|(?![\w.:$]))")
_DESTINATION = re.compile(r"(?:^|;|(?<!:):(?!:))[\s{}]*+(?:@!?\w++\s++)?([a-z](?:[\w.]|::)*+)\s++(\{[^{};]*+\}|[\w|]+)")
_LAST_RETURN = re.compile(r"(?:@!?\w++\s++)?\bret(?:\.uni)?\s*+;\s*+$")
_COLLECTIVE = re.compile(r"\.sync\b|\.aligned\b|\bbar(rier)?\.")  # threads must reach these together
_WRITES_NO_REGISTER = ("bar.", "barrier.", "bra", "nanosleep", "pmevent")
_MOST_REGISTERS = 255  # of a thread


@dataclass(frozen=True)
class _Declared:
    name: str
    dtype: DType
    count: int | None  # None for a single register

    @property
    def registers(self) -> list[str]:
        return [self.name] if self.count is None else [f"{self.name}{index}" for index in range(self.count)]

    @property
    def carrier(self) -> DType:
        return int32 if self.dtype == bool_ else self.dtype  # NVVM has no constraint for a predicate

    @property
    def constraint(self) -> str:
        return ({32: "f", 64: "d"} if self.dtype.kind == "float" else {16: "h", 32: "r", 64: "l"})[self.carrier.bits]


@dataclass(frozen=True)
class _Instance:
    """A routine with its fields filled in, as LLVM's inline assembly."""

    parameters: list[_Declared]
    results: list[_Declared]
    text: str
    constraints: str


def _declarations(text: str) -> list[_Declared]:
    found = []
    for item in filter(str.strip, text.split(",")):
        match = _DECLARATION.fullmatch(item)
        if match is None or match[1] not in _REGISTER_TYPES:
            raise ValueError(
                f"{item.strip()!r} is not `.reg .type name` with a type among {', '.join(_REGISTER_TYPES)}"
            )
        found.append(_Declared(match[2], _REGISTER_TYPES[match[1]], None if match[3] is None else int(match[3])))
        if (found[-1].count or 0) > _MOST_REGISTERS:
            raise ValueError(f"{match[2]} has {match[3]} registers, and a thread has {_MOST_REGISTERS}")
    return found


def _check_names(results: list[_Declared], parameters: list[_Declared]) -> None:
    """LLVM would end the process over an operand that is tied to an input, or to one of another kind."""
    kinds: list[dict[str, tuple[str, bool]]] = [{}, {}]
    for known, declarations in zip(kinds, (results, parameters), strict=True):
        for declared, name in ((it, name) for it in declarations for name in it.registers):
            if name in known:
                raise ValueError(f"it declares {name} twice")
            known[name] = declared.constraint, declared.dtype == bool_
            if known[name] != kinds[0].get(name, known[name]):
                raise ValueError(f"{name} is updated in place, so it needs one type as a result and as a parameter")


@dataclass(frozen=True)
class Routine:
    title: str  # its file and name
    pure: bool
    template: tuple[str, str, str] = field(repr=False)  # results, parameters and body

    @property
    def fields(self) -> list[str]:
        return sorted(set(_FIELD.findall(" ".join(self.template))))

    def __call__(self, *arguments: Any, **fields: Any) -> Any:
        try:
            instance = self._instantiate(tuple((name, self._spell(name, x)) for name, x in sorted(fields.items())))
            values = self._operands(instance.parameters, arguments)
        except (TypeError, ValueError, OverflowError) as error:
            raise type(error)(f"{self.title}: {error}") from None
        state = trace()
        state.log.append(instance.text)
        returned = [LLVM[result.carrier] for result in instance.results for _ in result.registers]
        kind = ir.LiteralStructType(returned) if len(returned) > 1 else returned[0] if returned else ir.VoidType()
        prototype = ir.FunctionType(kind, [value.type for value in values])
        call = state.builder.asm(prototype, instance.text, instance.constraints, values, side_effect=not self.pure)
        if self.pure:
            call.attributes.add("readnone")
        if _COLLECTIVE.search(instance.text):
            call.attributes.add("convergent")
        call.attributes.add("nounwind")
        count = len(returned)
        outputs = iter([call] if count == 1 else [state.builder.extract_value(call, i) for i in range(count)])
        results = []
        for result in instance.results:
            registers = tuple(convert(Value(result.carrier, next(outputs)), result.dtype) for _ in result.registers)
            results.append(registers[0] if result.count is None else registers)
        return tuple(results) if len(results) > 1 else results[0] if results else None

    @staticmethod
    def _spell(name: str, value: Any) -> str:
        if isinstance(value, DType):
            return value.ptx
        if not isinstance(value, int | str):
            raise TypeError(f"field {name} must be known at compile time (a dtype, integer or string), not {value!r}")
        return value if isinstance(value, str) else str(int(value))

    @functools.lru_cache(1024)  # noqa: B019 - routines live as long as their modules
    def _instantiate(self, fields: tuple[tuple[str, str], ...]) -> _Instance:
        wanted, given = self.fields, dict(fields)
        if wanted != list(given):
            raise TypeError(f"its fields are {wanted}, but got {list(given)}")
        filled = (_FIELD.sub(lambda match: given[match[1]], part) for part in self.template)
        result_text, parameter_text, body = (it.replace("$", "$$") for it in filled)  # to LLVM, one marks an operand
        results, parameters = _declarations(result_text), _declarations(parameter_text)
        _check_names(results, parameters)
        body = _LAST_RETURN.sub("", body).rstrip()
        if re.search(r"\bret\b", body):
            raise ValueError("it is linked inline, so `ret` can only come last")

        operands: dict[str, str] = {}  # a register's name -> how the body's text reaches it
        numbers: dict[str, int] = {}
        constraints: list[str] = []
        before: list[str] = []
        after: list[str] = []
        # One instruction reads before it writes. Among several, a result must not share a parameter's register.
        output = "=&" if body.count(";") > 1 else "="
        for declared, is_result in [(r, True) for r in results] + [(p, False) for p in parameters]:
            for name in declared.registers:
                number = len(constraints)
                tied = numbers.setdefault(name, number) != number
                constraints.append(str(numbers[name]) if tied else output * is_result + declared.constraint)
                operands.setdefault(name, name if declared.dtype == bool_ else f"${number}")
                if declared.dtype == bool_:
                    before += [] if tied else [f".reg .pred {name};"]
                    (after if is_result else before).append(
                        f"selp.b32 ${number}, 1, 0, {name};" if is_result else f"setp.ne.b32 {name}, ${number}, 0;"
                    )
        lists = {d.name: ", ".join(d.registers) for d in results + parameters if d.count is not None}
        body = _NAME.sub(lambda match: lists.get(match[1], match[0]) if match[2] else match[0], body)
        read_only = set(operands) - {name for result in results for name in result.registers}
        for opcode, destination in _DESTINATION.findall(body):
            written = read_only.intersection(re.findall(r"\w+", destination))
            if written and not opcode.startswith(_WRITES_NO_REGISTER):
                raise ValueError(f"it writes its parameter {min(written)}: list that among the results too")
        body = _NAME.sub(lambda match: operands.get(match[0], match[0]), body)
        lines = [*before, *filter(None, map(str.strip, body.splitlines())), *after]
        comment = "// " + re.sub(r"[^\w.: -]", "?", self.title, flags=re.ASCII)  # ptxas refuses all but ASCII
        text = "\n\t".join([f"{{ {comment}", *lines, "}"]) if lines else f"{comment}\n"
        return _Instance(parameters, results, text, ",".join(constraints + ["~{memory}"] * (not self.pure)))

    @staticmethod
    def _operands(parameters: list[_Declared], arguments: tuple[Any, ...]) -> list[ir.Value]:
        if len(arguments) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            raise TypeError(f"takes {len(parameters)} arguments ({names}), but got {len(arguments)}")
        values = []
        for parameter, argument in zip(parameters, arguments, strict=True):
            try:
                if parameter.count is not None and not (
                    isinstance(argument, tuple) and len(argument) == parameter.count
                ):
                    got = f"{len(argument)}" if isinstance(argument, tuple) else repr(argument)
                    raise TypeError(f"needs a tuple of {parameter.count} registers, but got {got}")
                values += [_register(x, parameter) for x in ((argument,) if parameter.count is None else argument)]
            except (TypeError, OverflowError) as error:
                raise type(error)(f"argument {parameter.name}: {error}") from None
        return values


def _register(x: Any, parameter: _Declared) -> ir.Value:
    dtype = parameter.dtype
    if dtype.is_integer:  # a register's bits have no sign
        twin = dtypes.BY_NAME[f"{'uint' if dtype.kind == 'int' else 'int'}{dtype.bits}"]
        if x.dtype == twin if isinstance(x, Value) else isinstance(x, int) and fits(x, twin):
            dtype = twin
    return convert(Value(dtype, widened(x, dtype)), parameter.carrier).llvm


@dataclass(frozen=True)
class PtxFile:
    """The routines of one file, as attributes. It has no public attribute of its own, which could hide one."""

    _name: str
    _text: str = field(repr=False)

    def __getattr__(self, name: str) -> Routine:
        if name.startswith("_"):
            raise AttributeError(name)
        routines = routines_of(self)
        if name not in routines:
            raise AttributeError(f"{self._name} has no routine {name}; it has {', '.join(routines)}")
        return routines[name]


@functools.lru_cache(256)
def routines_of(file: PtxFile) -> dict[str, Routine]:
    routines = {}
    for name, pure, parts in ptx_text.routines_in(file._text, file._name):
        if name in routines:
            raise CompileError(f"{file._name} has two routines named {name}.")
        routines[name] = Routine(f"{file._name}: {name}", pure, parts)
    return routines


def _read(path: Path) -> PtxFile:
    return PtxFile(path.name, ptx_text.read(path))


def load_ptx(path: str | Path) -> PtxFile:
    """Reads a file of your own PTX routines, and gives them as attributes that a kernel can call.

    Call it at module level, where the file's text becomes part of the cache's key. Each routine is linked inline. An
    argument is never narrowed unless you `convert` it. In the file:

    - A routine is `.func (.reg .f32 y) name(.reg .f32 x) { ... }`. `.func` and the last brace each start a line, and
      `ret` can only come last.
    - `${field}` is filled from a keyword of the call: a constant integer, string or dtype.
    - `.reg .b32 words<4>` is a tuple. The body names its members `words0`, `words1`, or all of them `words...`.
    - A parameter that is also a result is updated in place. Other parameters are read-only.
    - `// pure` on the line before a routine lets the compiler merge, move and drop its calls.
    """
    if not routines_of(file := _read(Path(path))):
        raise CompileError(f"{path} has no routine: write each as {ptx_text.EXAMPLE}.")
    for routine in routines_of(file).values():
        if not routine.fields:  # one with fields is checked when a call fills them
            try:
                routine._instantiate(())
            except ValueError as error:
                raise CompileError(f"{routine.title}: {error}") from None
    return file


def bind(family: str) -> PtxFile:
    """One of the package's own files in ptx/."""
    return _read(sources.ptx_folder() / f"{family}.ptx")
