"""A user's kernel's parameters: read from its annotations, and matched with a launch's arguments."""

from __future__ import annotations

import inspect
import numbers
import operator
import struct
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.block import BlockPlan
from nbkern.plan.dtypes import DType, float32, float64
from nbkern.plan.toolkit import Array, Declared, Loaded, Output, OutputTiles, Schedule, UserKernel

_CHOICES = "tile.Input, Output, InputTiles, InputImages, OutputTiles or Schedule, or a dtype such as tile.int32"


class KernelSignature:
    def __init__(self, function: types.FunctionType, block: BlockPlan) -> None:
        self.function, self.block, self.name = function, block, function.__name__
        self._python = inspect.signature(function)
        self.parameters = tuple((name, self._declared(it)) for name, it in self._python.parameters.items())
        places = list(enumerate(self.parameters))
        self._arrays = [at for at, (_, it) in places if isinstance(it, Array)]
        self._schedules = [(at, name, length_names(name, it)) for at, (name, it) in places if isinstance(it, Schedule)]
        self._numbers = [(at, name, _converter(name, it)) for at, (name, it) in places if isinstance(it, DType)]
        self.has_schedule = bool(self._schedules)
        if not any(isinstance(it, Output | OutputTiles) for _, it in self.parameters):
            raise TypeError(f"{self.name} writes no array; declare those that it writes as tile.Output or OutputTiles.")
        for name, declared in self.parameters:
            self._check_against_block(name, declared)

    def describe(self) -> UserKernel:
        return UserKernel(self.function, self.block, self.parameters)

    def sort(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arrays, and by name the numbers and the schedules' lengths."""
        if keywords or len(arguments) != len(self.parameters):
            try:
                bound = self._python.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{self.name}({', '.join(self._python.parameters)}): {error}.") from None
            bound.apply_defaults()
            arguments = tuple(bound.arguments.values())
        scalars = {}
        for at, name, convert in self._numbers:  # plain loops, since every launch pays for them
            scalars[name] = convert(arguments[at])
        for at, name, lengths in self._schedules:
            scalars.update(zip(lengths, _shape(name, len(lengths), arguments[at]), strict=True))
        return tuple([arguments[at] for at in self._arrays]), scalars

    def _declared(self, parameter: inspect.Parameter) -> Declared:
        where, annotation = f"{self.name}'s parameter {parameter.name}", parameter.annotation
        if parameter.name == "stream":
            raise TypeError(f"{where} has the name of a launch's own keyword; rename it.")
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            raise TypeError(f"{where} must be an ordinary one: a kernel takes no * or **.")
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, self.function.__globals__)
            except NameError as error:
                raise TypeError(
                    f"{where} is annotated with text in which {error}: remove `from __future__ import annotations`."
                ) from None
        if not isinstance(annotation, Declared):
            found = "no annotation" if annotation is parameter.empty else f"the annotation {annotation!r}"
            raise TypeError(f"{where} has {found}; give it a {_CHOICES}.")
        if isinstance(annotation, DType) and not _is_number_type(annotation):
            raise TypeError(f"{where} is {annotation}; a number is tile.bool_, an integer, float32 or float64.")
        return annotation

    def _check_against_block(self, name: str, declared: Declared) -> None:
        user = self.describe()
        if isinstance(declared, OutputTiles) and declared.writer.staging not in self.block.scratch:
            raise ValueError(f"{name}'s writer belongs to another block; pass one of this kernel's own.")
        if isinstance(declared, Loaded):
            if not user.copies_of(declared):
                raise ValueError(f"{name} is loaded as {declared.tile}, but none of the block's pipelines holds that.")
            if declared.multicast and not any(ring.multicast for ring in self.block.pipelines):
                raise ValueError(f"{name} is multicast, so it needs a TmaPipeline with multicast=True.")
            user.access(declared)  # refuses a tile that the cluster cannot share


def _is_number_type(dtype: DType) -> bool:
    return dtype.kind == "bool" or dtype.is_integer or dtype in (float32, float64)


def length_names(name: str, schedule: Schedule) -> list[str]:
    return [f"{name}[{axis}]" for axis in range(schedule.ndim)]


def _converter(name: str, dtype: DType) -> Callable[[Any], float]:
    pack = struct.Struct(dtype.numpy.char).pack if dtype.kind != "float" else struct.Struct(f"<{dtype.numpy.char}").pack
    by_kind: dict[str, tuple[type, ...]] = {"bool": (bool, np.bool_), "float": (float, int, numbers.Real)}
    kinds = by_kind.get(dtype.kind, (int, numbers.Integral))
    python_type = kinds[0]

    def convert(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError(f"{name} is a {type(value).__name__}; the kernel declares it as a number of type {dtype}.")
        try:
            pack(value)
            return python_type(value)
        except (struct.error, OverflowError):
            raise ValueError(f"{name} is {value!r}, which {dtype} cannot hold.") from None

    return convert


def _shape(name: str, ndim: int, given: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, given)) if isinstance(given, (tuple, list)) else None
    except TypeError:
        shape = None
    if shape is None:
        raise TypeError(f"{name} is a {type(given).__name__}; a schedule takes a tuple of integers, such as out.shape.")
    if len(shape) != ndim or min(shape) < 0 or max(shape) > MAX_LENGTH:
        raise ValueError(f"{name} is {shape}; it is declared to take {ndim} lengths, each from 0 to {MAX_LENGTH:,}.")
    return shape
